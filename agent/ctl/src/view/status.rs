//! `status` and `metrics`.

use std::collections::BTreeSet;

use pcie_agent_api::{Empty, Status};
use pcie_term::{Line, Terminal, Tone, counted, parts, tables};

use crate::cli::Global;
use crate::error::{Exit, Result};
use crate::source::{self, Source};

pub(crate) fn status(global: &Global, term: &mut Terminal<'_>) -> Result<Exit> {
    let status = Source::open(global)?.status()?;
    term.report(&status, |term| print(term, &status));
    Ok(Exit::Done)
}

pub(crate) fn metrics(global: &Global, term: &mut Terminal<'_>) -> Result<Exit> {
    let metrics = source::agent(global)?.ask(async |client| client.get_metrics(Empty {}).await)?;
    term.report(&metrics, |term| term.lines(metrics.text.lines().map(Line::from)));
    Ok(Exit::Done)
}

fn print(term: &mut Terminal<'_>, status: &Status) {
    if status.given_back {
        let left = BTreeSet::from_iter(status.pending.iter().map(|step| &step.address)).len();
        let state = match left {
            0 => "Devices are given back".into(),
            _ => format!("Giving back is not finished, with {} to go", counted(left, "device")),
        };
        term.line(Line::toned(
            Tone::Warn,
            format!("{state}: the config is not in force until `agentctl apply`."),
        ));
    }
    for file in &status.unapplied {
        term.line(Line::toned(
            Tone::Warn,
            format!("{file} has changes that are not in force: see `agentctl plan`."),
        ));
    }
    if !status.pools.is_empty() {
        term.lines(tables::pools(&status.pools).lines());
    } else if !status.given_back {
        term.line("No pools. `agentctl list` shows the devices; a [[pool]] rule in the config offers them.");
    }
    for pool in status.pools.iter().filter(|pool| pool.cordoned > 0) {
        let (name, units) = (&pool.name, counted(pool.cordoned as usize, "cordoned unit"));
        term.line(Line::toned(Tone::Warn, format!("{name} has {units}, until `agentctl uncordon {name}`.")));
    }
    if status.bound > 0 {
        term.line("");
        term.line(format!("{} on VFIO outside any pool.", counted(status.bound as usize, "unit")));
    }
    if !status.pending.is_empty() {
        term.lines([Line::default(), Line::toned(Tone::Bold, "Pending:")]);
        term.lines(parts::steps(&status.pending));
    }
    for problem in &status.problems {
        term.line("");
        term.lines(parts::problem(problem));
    }
}
