//! What the packages say of themselves.

use std::process::Command;

use spdx::{Expression, ParseMode};

use crate::support::repository;

/// The values of a tag of the spec file.
fn tags(name: &str) -> Vec<String> {
    let spec = std::fs::read_to_string(repository("pcie-agent.spec")).unwrap();
    spec.lines()
        .filter_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim().to_owned()))
        .collect()
}

#[test]
fn the_spec_has_the_workspaces_version_and_the_rust_that_it_needs() {
    assert_eq!(tags("Version"), [env!("CARGO_PKG_VERSION")]);
    assert!(tags("BuildRequires").contains(&format!("rust >= {}", env!("CARGO_PKG_RUST_VERSION"))));
}

#[test]
fn every_shipped_crate_can_be_used_under_the_licences_that_the_spec_names() {
    let shipped = ["pcie-agent", "pcie-shim", "agentctl", "pcie-dra", "pcie-cluster", "kubectl-pcie"];
    let mut tree = Command::new(env!("CARGO"));
    tree.args(["tree", "--frozen", "--edges=normal", "--prefix=none", "--format={p}|{l}|"])
        .current_dir(repository(""));
    let output = tree.args(shipped.map(|name| format!("--package={name}"))).output().unwrap();
    let crates = String::from_utf8(output.stdout).unwrap();
    assert!(crates.lines().count() > 100, "{}", String::from_utf8_lossy(&output.stderr));
    let licence = tags("License").remove(0);
    let allowed = Vec::from_iter(licence.split(" AND "));
    let is_refused = |line: &&str| {
        let own = Expression::parse_mode(line.split('|').nth(1).unwrap(), ParseMode::LAX);
        !own.is_ok_and(|own| own.evaluate(|needed| allowed.contains(&&*needed.to_string())))
    };
    assert_eq!(Vec::from_iter(crates.lines().filter(|line| !line.is_empty()).filter(is_refused)), [""; 0]);
}
