//! A real kernel and a real kubelet in a QEMU guest, and the scenarios that run there.
//!
//! etcd, the API server, the scheduler and QEMU run in a network namespace of their own. All that the
//! harness knows of them is in `target/lab`, so a later command can join a lab that `up` has left running.

mod accelerator;
mod cluster;
mod credentials;
mod daemon;
mod demo;
mod expect;
mod guest;
mod lab;
mod machine;
mod monitor;
mod pod;
mod product;
mod runner;
mod scenarios;
mod simulated;
mod wait;
mod witness;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::Parser;

use crate::lab::Lab;
use crate::scenarios::Target;

/// Tests the packaged pcie-agent in a virtual machine.
#[derive(Parser)]
enum Command {
    /// Run scenarios, in the lab that is up or else in a new one
    Run {
        /// Only those whose name holds one of these, the long ones included
        filters: Vec<String>,
        /// Run the long scenarios too
        #[arg(long)]
        soak: bool,
    },
    /// Name the scenarios
    List,
    /// Show the product at work
    Demo,
    /// Start a lab and leave it running
    Up,
    /// End the lab that is up
    Down,
    /// Run a shell command in the guest of the lab that is up
    Sh { script: String },
    /// Run kubectl against the lab that is up
    Kubectl {
        #[arg(allow_hyphen_values = true)]
        args: Vec<String>,
    },
}

fn main() -> ExitCode {
    run(Command::parse()).map_or_else(
        |error| {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run(command: Command) -> Result<()> {
    match command {
        Command::Run { filters, soak: true } => return runner::run(&filters, Target::Soak),
        Command::Run { filters, soak: false } => return runner::run(&filters, Target::Test),
        Command::List => runner::list(),
        Command::Demo => return demo::show(&Lab::join_or_start()?),
        Command::Up => Lab::join_or_start()?.leave_running().tidy()?,
        Command::Down => lab::stop(&lab::directory()?)?,
        Command::Sh { script } => {
            let reply = Lab::join()?.try_sh(&script)?;
            print!("{}", reply.stdout);
            eprint!("{}", reply.stderr);
            ensure!(reply.code == Some(0), "the command ended with {:?}", reply.code);
        }
        Command::Kubectl { args } => {
            println!("{}", Lab::join()?.kubectl(&args.iter().map(String::as_str).collect::<Vec<_>>())?);
        }
    }
    Ok(())
}
