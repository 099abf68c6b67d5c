//! The real agent on the fake kernel of the test that starts it.

use std::process::ExitCode;
use std::sync::OnceLock;

use pcie_agent::CommitPoint;
use pcie_fake::{Commit, Remote};

static KERNEL: OnceLock<Remote> = OnceLock::new();

fn on_commit(point: CommitPoint) {
    let commit = match point {
        CommitPoint::Before => Commit::Before,
        CommitPoint::Between => Commit::Between,
        CommitPoint::After => Commit::After,
    };
    KERNEL.wait().commit(commit).expect("the test is still running");
}

fn main() -> ExitCode {
    match Remote::from_env() {
        Ok(kernel) => pcie_agent::run(KERNEL.get_or_init(|| kernel).clone(), on_commit),
        Err(error) => {
            eprintln!("fake-agent runs only on a test's fake kernel: {error}");
            ExitCode::FAILURE
        }
    }
}
