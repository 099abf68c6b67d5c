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

fn cargo(arguments: &[&str]) -> String {
    let mut cargo = Command::new(env!("CARGO"));
    let output = cargo.args(arguments).arg("--frozen").current_dir(repository("")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn the_spec_has_the_workspaces_version() {
    assert_eq!(tags("Version"), [env!("CARGO_PKG_VERSION")]);
}

#[test]
fn the_spec_and_the_readme_ask_for_the_latest_rust_that_any_crate_needs() {
    let metadata = cargo(&["metadata", "--format-version=1", "--filter-platform=host-tuple"]);
    let metadata: serde_json::Value = serde_json::from_str(&metadata).unwrap();
    let needs = metadata["packages"].as_array().unwrap().iter().filter_map(|it| it["rust_version"].as_str());
    let minor = needs.filter_map(|version| version.split('.').nth(1)?.parse::<u32>().ok()).max().unwrap();
    for tool in ["cargo", "rust"] {
        assert!(tags("BuildRequires").contains(&format!("{tool} >= 1.{minor}")), "{tool} 1.{minor}");
    }
    assert!(std::fs::read_to_string(repository("README.md")).unwrap().contains(&format!("Rust 1.{minor} ")));
}

#[test]
fn a_package_has_the_notices_of_its_own_crates() {
    let output = Command::new(repository("packaging/licences.sh")).arg("pcie-agent").output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(text.starts_with(&std::fs::read_to_string(repository("LICENSE")).unwrap()));
    for part in ["== sled-0.34.7: ", "== yaml-rust2-", "Copyright (c) Tokio Contributors"] {
        assert!(text.contains(part), "{part}");
    }
    assert!(!text.contains("== kube-") && !text.contains("== pcie-"));
}

#[test]
fn every_shipped_crate_can_be_used_under_the_licences_that_the_spec_names() {
    let shipped = ["pcie-agent", "pcie-shim", "agentctl", "pcie-dra", "pcie-cluster", "kubectl-pcie"];
    let mut tree = vec!["tree", "--edges=normal", "--prefix=none", "--format={p}|{l}|"];
    tree.extend(shipped.iter().flat_map(|name| ["--package", name]));
    let crates = cargo(&tree);
    assert!(crates.lines().count() > 100, "{crates}");
    let licence = tags("License").remove(0);
    let allowed = Vec::from_iter(licence.split(" AND "));
    let is_refused = |line: &&str| {
        let own = Expression::parse_mode(line.split('|').nth(1).unwrap(), ParseMode::LAX);
        !own.is_ok_and(|own| own.evaluate(|needed| allowed.contains(&&*needed.to_string())))
    };
    assert_eq!(Vec::from_iter(crates.lines().filter(|line| !line.is_empty()).filter(is_refused)), [""; 0]);
}
