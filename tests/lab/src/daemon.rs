//! The lab's processes on the host, each known by a pid file so that a later command can find it.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::waitpid;
use nix::unistd::Pid;

use crate::wait;

pub(crate) fn start(directory: &Path, name: &str, command: &mut Command) -> Result<()> {
    let log = File::create(directory.join(format!("{name}.log")))?;
    let child = command
        .current_dir(directory)
        .stdin(Stdio::null())
        .stdout(log.try_clone()?)
        .stderr(log)
        .spawn()
        .with_context(|| format!("cannot start {name}; `make deps` installs what the lab needs"))?;
    Ok(fs::write(directory.join(format!("{name}.pid")), child.id().to_string())?)
}

/// A pid is believed only while its process works in the lab's directory, since pids are reused.
pub(crate) fn find(directory: &Path, name: &str) -> Option<Pid> {
    let pid = fs::read_to_string(directory.join(format!("{name}.pid"))).ok()?.parse().ok()?;
    (fs::read_link(format!("/proc/{pid}/cwd")).ok()? == directory).then(|| Pid::from_raw(pid))
}

pub(crate) fn stop(directory: &Path, name: &str) -> Result<()> {
    let Some(pid) = find(directory, name) else { return Ok(()) };
    kill(pid, Signal::SIGKILL)?;
    if waitpid(pid, None).is_ok() {
        return Ok(());
    }
    // An earlier command started it. Its files are closed once its last thread but the first has gone.
    wait::until(|| {
        let threads = fs::read_dir(format!("/proc/{pid}/task")).map_or(0, Iterator::count);
        ensure!(threads <= 1 && find(directory, name).is_none(), "{name} has not ended");
        Ok(())
    })
}

/// Runs a command on the host to its end, and returns what it printed.
pub(crate) fn output(command: &mut Command, stdin: &str) -> Result<String> {
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .with_context(|| format!("cannot run {command:?}; `make deps` installs what the lab needs"))?;
    child.stdin.take().context("no stdin")?.write_all(stdin.as_bytes())?;
    let output = child.wait_with_output()?;
    ensure!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8(output.stdout)?.trim_end().to_owned())
}
