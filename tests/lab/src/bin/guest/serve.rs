//! Runs one command for each connection. Under emulation this is many times quicker than SSH.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::thread;

use anyhow::{Context, Result};
use pcie_lab::{COMMAND_PORT, Reply, Request};

pub(crate) fn serve() -> Result<()> {
    let listener = TcpListener::bind(("0.0.0.0", COMMAND_PORT))?;
    loop {
        let (stream, _) = listener.accept()?;
        thread::spawn(move || answer(stream).inspect_err(|error| eprintln!("{error:#}")));
    }
}

fn answer(mut stream: TcpStream) -> Result<()> {
    let mut line = String::new();
    BufReader::new(&stream).read_line(&mut line)?;
    let reply = run(&serde_json::from_str(&line)?).unwrap_or_else(|error| Reply {
        code: Some(127),
        stdout: String::new(),
        stderr: format!("{error:#}"),
    });
    Ok(stream.write_all(&serde_json::to_vec(&reply)?)?)
}

fn run(request: &Request) -> Result<Reply> {
    let (program, args) = request.argv.split_first().context("empty command")?;
    let mut child = Command::new(program)
        .args(args)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    child.stdin.take().context("no stdin")?.write_all(request.stdin.as_bytes())?;
    let output = child.wait_with_output()?;
    Ok(Reply {
        code: output.status.code(),
        stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
        stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
    })
}
