//! The real program on a terminal, a closed pipe and a full disk.

use std::fs::File;
use std::io::Read;
use std::process::{Command, Stdio};

use crate::support::Host;

fn list(host: &Host) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_agentctl"));
    command.args(["list", "--root"]).arg(host.0.path("")).env_remove("NO_COLOR").env("TERM", "xterm");
    command
}

fn on_a_terminal(mut command: Command) -> String {
    let terminal = nix::pty::openpty(None, None).unwrap();
    let mut child = command.stdout(terminal.slave).spawn().unwrap();
    drop(command);
    let mut screen = Vec::new();
    // A terminal reports its end as an error.
    File::from(terminal.master).read_to_end(&mut screen).unwrap_err();
    assert!(child.wait().unwrap().success());
    String::from_utf8(screen).unwrap()
}

#[test]
fn colour_is_for_terminals_without_no_color() {
    let host = Host::typical();
    assert!(on_a_terminal(list(&host)).contains("\x1b[1mADDRESS"));
    let mut declined = list(&host);
    declined.env("NO_COLOR", "1");
    let piped = String::from_utf8(list(&host).output().unwrap().stdout).unwrap();
    assert!(piped.starts_with("ADDRESS") && !piped.contains('\x1b'));
    assert_eq!(on_a_terminal(declined).replace('\r', ""), piped);
}

#[test]
fn a_closed_pipe_is_quiet_but_a_full_disk_is_not() {
    let host = Host::typical();
    let (_, closed) = std::io::pipe().unwrap();
    let output = list(&host).stdout(closed).stderr(Stdio::piped()).output().unwrap();
    assert_eq!((output.status.code(), output.stderr), (Some(0), vec![]));
    let output = list(&host).stdout(File::options().write(true).open("/dev/full").unwrap()).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8(output.stderr).unwrap().contains("No space left"));
}
