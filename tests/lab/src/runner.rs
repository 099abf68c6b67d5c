//! Runs scenarios one after another on a shared guest, and keeps the evidence of each failure.

use std::fs;
use std::time::Instant;

use anyhow::{Result, ensure};

use crate::lab::Lab;
use crate::scenarios::{self, Scenario, Target};

pub(crate) fn list() {
    for scenario in scenarios::all() {
        println!("{:<6} {}", format!("{:?}", scenario.target).to_lowercase(), scenario.name);
    }
}

pub(crate) fn run(filters: &[String], last: Target) -> Result<()> {
    let named = |scenario: &Scenario| filters.iter().any(|filter| scenario.name.contains(filter));
    let chosen: Vec<_> = scenarios::all()
        .into_iter()
        .filter(|scenario| if filters.is_empty() { scenario.target <= last } else { named(scenario) })
        .collect();
    ensure!(!chosen.is_empty(), "no scenario has such a name; `pcie-lab list` names them");

    let lab = Lab::join_or_start()?;
    let mut failed = Vec::new();
    for scenario in &chosen {
        let mut passed = attempt(&lab, scenario);
        if let Some(fault) = lab.emulator_fault().filter(|_| scenario.guest && !matches!(passed, Ok(true))) {
            println!("THE EMULATOR FAILED ({fault}): running {} once more, on a new guest", scenario.name);
            lab.spoil()?;
            passed = attempt(&lab, scenario);
        }
        failed.extend((!passed?).then_some(scenario.name));
    }
    println!("{} passed, {} failed", chosen.len() - failed.len(), failed.len());
    ensure!(failed.is_empty(), "these failed: {}", failed.join(", "));
    Ok(())
}

/// Whether it has passed. An error is the lab's own.
fn attempt(lab: &Lab, scenario: &Scenario) -> Result<bool> {
    let since = scenario.guest.then(|| lab.tidy().and_then(|()| lab.sh("date +%s"))).transpose()?;
    let start = Instant::now();
    let result = (scenario.run)(lab);
    let verdict = if result.is_ok() { "ok" } else { "FAILED" };
    println!("scenario {} ... {verdict} ({} s)", scenario.name, start.elapsed().as_secs());
    if let Err(error) = &result {
        // A guest whose emulator has failed answers nothing, and each question would take minutes to give up.
        let asked = since.filter(|_| lab.emulator_fault().is_none()).map(|since| evidence(lab, &since));
        let evidence = format!("{error:#}\n{}", asked.unwrap_or_default());
        println!("{evidence}");
        fs::write(lab.directory.with_file_name(format!("{}.log", scenario.name)), evidence)?;
    }
    if !scenario.guest {
        lab.remove_simulated()?;
    }
    Ok(result.is_ok())
}

fn evidence(lab: &Lab, since: &str) -> String {
    let journal = format!("journalctl --no-hostname --output=short-precise --since=@{since}");
    [
        ("status", lab.sh("timeout 20 agentctl status 2>&1 || true")),
        ("journal", lab.sh(&format!("{journal} --lines=120 --unit='pcie-*'"))),
        ("kernel", lab.sh(&format!("{journal} --lines=8 --dmesg"))),
        (
            "kubelet",
            lab.sh(&format!("{journal} --unit=kubelet | grep ': E' | grep -v 'filesystem' | tail -n 5")),
        ),
        ("pods", lab.kubectl(&["get", "pods"])),
    ]
    .map(|(title, text)| format!("--- {title}\n{}\n", text.unwrap_or_else(|error| format!("{error:#}"))))
    .concat()
}
