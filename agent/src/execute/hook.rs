//! Runs a `prepare` or `release` hook.

use std::io::{self, ErrorKind, Read};
use std::os::fd::AsFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use itertools::Itertools;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use crate::job::Hook;
use crate::model::{HookError, quote_output};

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// The end of its output goes into the pod's events, which the API server cuts at 1 KiB.
const KEPT_OUTPUT: usize = 400;
const POLL: Duration = Duration::from_millis(10);

pub(super) fn run(hook: &Hook) -> Result<(), HookError> {
    let mut output = Vec::new();
    let status = supervise(hook, &mut output).map_err(|error| {
        HookError::NotRun(hook.argv[0].split(char::is_whitespace).take(1).collect(), error.to_string())
    })?;
    // On one line, so that it cannot pass for more lines of the log.
    let output = String::from_utf8_lossy(&output);
    let lines =
        output.split(['\n', '\r']).map(|line| line.trim().replace('\t', " ")).filter(|line| !line.is_empty());
    let output = quote_output(&lines.format(" | ").to_string());
    match status {
        Some(status) if status.success() => Ok(()),
        Some(status) => Err(HookError::Exited(status.into_raw(), output)),
        None => Err(HookError::TimedOut(hook.timeout, output)),
    }
}

/// None if it had to be killed.
fn supervise(hook: &Hook, output: &mut Vec<u8>) -> io::Result<Option<ExitStatus>> {
    let (program, arguments) = hook.argv.split_first().ok_or(ErrorKind::InvalidInput)?;
    let (mut reader, writer) = io::pipe()?;
    // Held open, so that a read waits instead of ending when the hook closes its output.
    let _writer = writer.try_clone()?;
    let mut child = Command::new(program)
        .args(arguments)
        .env_clear()
        .env("PATH", PATH)
        .envs(hook.variables.iter().cloned())
        .stdin(Stdio::null())
        .stdout(writer.try_clone()?)
        .stderr(writer)
        .process_group(0)
        .spawn()?;
    let deadline = Instant::now() + hook.timeout;
    let mut ended = None;
    loop {
        let wait =
            PollTimeout::try_from(if ended.is_some() { Duration::ZERO } else { POLL }).expect("it is short");
        if poll(&mut [PollFd::new(reader.as_fd(), PollFlags::POLLIN)], wait) == Ok(1) {
            let mut buffer = [0; 65536];
            let length = reader.read(&mut buffer)?;
            output.extend(&buffer[..length]);
            output.drain(..output.len().saturating_sub(KEPT_OUTPUT));
        }
        // One more read has been made since it ended, for its last words.
        if ended.is_some() {
            return Ok(ended);
        }
        ended = child.try_wait()?;
        if ended.is_none() && Instant::now() >= deadline {
            killpg(Pid::from_raw(child.id().cast_signed()), Signal::SIGKILL)?;
            // It may be stuck in the kernel. Then so is this worker, and its lock tells the agent.
            return child.wait().map(|_| None);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(script: &str, timeout: Duration) -> Result<(), String> {
        let argv = ["/bin/sh", "-c", script].map(String::from).into();
        run(&Hook { argv, variables: vec![("PCIE_POOL".into(), "a.io/$(b) c".into())], timeout })
            .map_err(|error| error.to_string())
    }

    #[test]
    fn a_hook_gets_its_variables_as_text_and_no_others() {
        let check = r#"[ "$PCIE_POOL" = 'a.io/$(b) c' ] && [ -z "$CARGO_PKG_NAME" ]"#;
        assert_eq!(shell(check, Duration::from_secs(60)), Ok(()));
    }

    #[test]
    fn a_failure_keeps_the_end_of_the_output_on_one_line() {
        let error = shell("seq 100000; echo no clock >&2; exit 3", Duration::from_secs(60)).unwrap_err();
        assert!(
            error.starts_with("failed with exit status: 3: ") && error.ends_with("100000 | no clock»"),
            "{error}"
        );
        assert!(error.len() < 2 * KEPT_OUTPUT);
    }

    #[test]
    fn a_hook_that_hangs_is_killed() {
        assert!(
            shell("sleep 600", Duration::from_millis(20)).unwrap_err().contains("did not end within 20ms")
        );
    }
}
