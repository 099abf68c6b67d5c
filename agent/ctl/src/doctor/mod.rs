//! `doctor`: is the host set up for passthrough, and if not, what fixes it.

mod config;
mod devices;
mod early;
mod files;
mod finding;
mod kernel;
mod kubelet;
mod rivals;
mod runtime;

use itertools::Itertools;
use pcie_agent_api::verdict::is_fault;
use pcie_term::{Line, Table, Terminal, Tone, counted};

use self::files::Files;
use self::finding::{Check, Finding, Host, Level};
use crate::capture;
use crate::cli::Global;
use crate::error::{Error, Exit, Result};
use crate::source::Source;

pub(crate) fn run(global: &Global, term: &mut Terminal<'_>) -> Result<Exit> {
    let (source, absence) = Source::any(global)?;
    let files = Files::new(global.root.as_deref());
    let host = Host { files, devices: source.devices("")?, status: source.status()? };
    let checks = [
        kernel::check,
        devices::check,
        early::check,
        runtime::check,
        kubelet::check,
        rivals::check,
        config::check,
    ];
    let mut findings: Vec<Finding> = checks.iter().flat_map(|check| check(&host)).collect();
    findings.extend(agent(&host, &source, absence));
    if host.files.exists(capture::DOCTOR) && global.root.is_some() {
        let saved = global.root().join(capture::DOCTOR);
        term.note(&format!(
            "a capture lacks the files of the runtime and the kubelet; the node's own findings are in {}",
            saved.display()
        ));
    }
    let count = |level| findings.iter().filter(|finding| finding.level == level).count();
    term.report(&findings, |term| {
        term.lines(table(&findings).lines());
        term.line("");
        let (failures, warnings) = (count(Level::Fail), count(Level::Warn));
        term.line(format!("{}, {}.", counted(failures, "failure"), counted(warnings, "warning")));
    });
    Ok(if count(Level::Fail) > 0 { Exit::Failed } else { Exit::Done })
}

/// Of what the agent works with.
pub(crate) fn versions(global: &Global) -> Vec<(&'static str, Option<String>)> {
    let files = Files::new(global.root.as_deref());
    let release = files.read("/etc/os-release").unwrap_or_default();
    let system = release
        .lines()
        .find_map(|line| line.strip_prefix("PRETTY_NAME="))
        .map(|name| name.trim_matches('"').into());
    let programs = ["kubelet", "k3s", "containerd", "crio"].into_iter();
    let programs = programs.filter_map(|program| Some((program, Some(files.version_text(program)?))));
    [("system", system), ("kernel", files.read("/proc/sys/kernel/osrelease"))]
        .into_iter()
        .chain(programs)
        .collect()
}

fn agent(host: &Host, source: &Source, absence: Option<Error>) -> Vec<Finding> {
    let check = Check("agent");
    let mut findings = Vec::from_iter(match (source, absence) {
        (_, Some(absence)) => Some(check.warn(absence.message, absence.help.unwrap_or_default())),
        (Source::Live(_), None) => Some(check.ok(format!("version {} is running", host.status.version))),
        (Source::Offline(_), None) => None,
    });
    let unregistered =
        host.status.pools.iter().filter(|it| !it.registered && matches!(source, Source::Live(_)));
    for (why, pools) in &unregistered.sorted_by_key(|pool| pool.reason()).chunk_by(|pool| pool.reason()) {
        let summary = format!("the kubelet does not have {}: {why}", pools.map(|pool| &pool.name).join(", "));
        findings.push(check.warn(
            summary,
            "start the kubelet, and `systemctl enable --now pcie-shim`, or pcie-dra for a DRA pool",
        ));
    }
    for problem in host.status.problems.iter().filter(|problem| is_fault(problem)) {
        let level = if problem.kind == "config" { Level::Fail } else { Level::Warn };
        let help = if problem.help.is_empty() { "`agentctl plan` says more" } else { &problem.help };
        let summary = [&problem.summary, &problem.reason].map(|text| text.trim_end()).join("\n");
        findings.push(check.found(level, summary.trim_end(), help));
    }
    findings
}

fn table(findings: &[Finding]) -> Table<3> {
    let mut table = Table::headless();
    for finding in findings {
        let level = match finding.level {
            Level::Ok => Line::toned(Tone::Good, "ok"),
            Level::Info => Line::toned(Tone::Dim, "info"),
            Level::Warn => Line::toned(Tone::Warn, "warn"),
            Level::Fail => Line::toned(Tone::Bad, "FAIL"),
        };
        let mut lines = finding.summary.lines().map(Line::from);
        table.row([level, finding.check.into(), lines.next().unwrap_or_default()]);
        for line in lines.chain(finding.help.iter().map(|help| Line::toned(Tone::Bold, "help: ").then(help)))
        {
            table.row([Line::default(), Line::default(), line]);
        }
    }
    table
}
