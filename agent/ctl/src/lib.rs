//! The command line of pcie-agent.
//!
//! `cli` parses, `source` asks the agent or reads the host, and the other modules
//! are the commands. All output goes through `pcie_term`.

mod agent;
mod capture;
mod change;
mod cli;
mod doctor;
mod error;
mod import;
mod input;
mod man;
mod source;
mod validate;
mod view;

use std::ffi::OsString;
use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use pcie_agent_api::Action;
use pcie_term::{Screen, Terminal};

use crate::cli::{Cli, Command};
use crate::error::{Error, Exit, Result};

#[doc(hidden)]
pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let (mut out, mut err) = (BufWriter::new(io::stdout()), io::stderr());
    let screens = [Screen::of(&io::stdout()), Screen::of(&io::stderr())];
    ExitCode::from(execute(&cli, Terminal::new(&mut out, &mut err, screens, cli.global.output)))
}

/// Runs one command line, `argv[0]` included, as if its output were piped.
#[doc(hidden)]
pub fn run(
    args: impl IntoIterator<Item = impl Into<OsString> + Clone>,
    out: &mut dyn Write,
    err: &mut dyn Write,
) -> u8 {
    match Cli::try_parse_from(args) {
        Ok(cli) => execute(&cli, Terminal::new(out, err, [Screen::Pipe; 2], cli.global.output)),
        Err(error) => {
            let (written, exit) = match error.use_stderr() {
                true => (write!(err, "{error}"), Exit::Usage),
                false => (write!(out, "{error}"), Exit::Done),
            };
            written.map_or(Exit::Failed, |()| exit) as u8
        }
    }
}

/// The command line, for the tests that hold it to its releases.
#[doc(hidden)]
pub fn command() -> clap::Command {
    Cli::command()
}

fn execute(cli: &Cli, mut term: Terminal<'_>) -> u8 {
    let unwritten = |error: io::Error| Error::new(Exit::Failed, error.to_string());
    let result = dispatch(cli, &mut term).and_then(|exit| term.finish().map(|()| exit).map_err(unwritten));
    result.unwrap_or_else(|error| {
        term.error(&error.message, error.help.as_deref());
        error.exit
    }) as u8
}

fn dispatch(cli: &Cli, term: &mut Terminal<'_>) -> Result<Exit> {
    let global = &cli.global;
    match &cli.command {
        Command::Status => view::status(global, term),
        Command::List(filter) => view::list(global, term, filter),
        Command::Tree => view::tree(global, term),
        Command::Show { device } => view::show(global, term, device),
        Command::Who { subject } => view::who(global, term, subject.as_deref().unwrap_or_default()),
        Command::History { subject } => view::history(global, term, subject.as_deref().unwrap_or_default()),
        Command::Plan { file, drop_in } => view::plan(global, term, file.as_deref(), drop_in.as_deref()),
        Command::Check => Ok(view::check(global, term)),
        Command::Watch => view::watch(global, term),
        Command::Metrics => view::metrics(global, term),
        Command::Apply(wait) => change::apply(global, term, wait, false),
        Command::GiveBack(wait) => change::apply(global, term, wait, true),
        Command::Bind(bind) => change::bind(global, term, bind),
        Command::Unbind { device, wait } => change::unbind(global, term, device, wait),
        Command::Vfs(vfs) => change::vfs(global, term, vfs),
        Command::Cordon(target) => change::act(global, term, Action::Cordon, target),
        Command::Uncordon { target, skip: false } => change::act(global, term, Action::Uncordon, target),
        Command::Uncordon { target, skip: true } => change::act(global, term, Action::UncordonSkip, target),
        Command::Reset(target) => change::act(global, term, Action::Reset, target),
        Command::Probe(target) => change::act(global, term, Action::Probe, target),
        Command::Forget(target) => change::act(global, term, Action::Forget, target),
        Command::Validate { files } => Ok(validate::run(term, files)),
        Command::Capture { file } => capture::run(global, term, file),
        Command::Doctor => doctor::run(global, term),
        Command::Import(import) => import::run(global, term, import),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(*shell, &mut Cli::command(), "agentctl", &mut script);
            let script = String::from_utf8_lossy(&script);
            let json = serde_json::json!({ "shell": shell.to_string(), "script": script });
            term.report(&json, |term| term.verbatim(&script));
            Ok(Exit::Done)
        }
        Command::Man { dir } => man::write(dir),
    }
}
