//! `plan`.

use std::path::Path;

use pcie_agent_api::PlanRequest;
use pcie_term::{Terminal, counted, parts};

use crate::cli::Global;
use crate::error::{Exit, Result};
use crate::input;
use crate::source::Source;

/// One of the node's own drop-ins stands in for itself, and not for the main file.
fn name_in_conf_d<'a>(global: &Global, file: &'a Path) -> Option<&'a str> {
    let name = file.file_name()?.to_str().filter(|name| name.ends_with(".toml"))?;
    let own = global.config().with_file_name("conf.d").join(name);
    (own.canonicalize().ok()? == file.canonicalize().ok()?).then_some(name)
}

pub(crate) fn plan(
    global: &Global,
    term: &mut Terminal<'_>,
    file: Option<&Path>,
    drop_in: Option<&str>,
) -> Result<Exit> {
    let drop_in = drop_in.or_else(|| name_in_conf_d(global, file?));
    let request = PlanRequest {
        text: file.map(input::read).transpose()?,
        label: file.map(input::label),
        drop_in: drop_in.map(|name| format!("{}.toml", name.strip_suffix(".toml").unwrap_or(name))),
        give_back: false,
    };
    let plan = Source::any_noted(global, term)?.plan(request)?;
    term.report(&plan, |term| {
        match plan.steps.len() {
            0 if plan.problems.is_empty() => term.line("Nothing to do."),
            0 => term.line("No step would run, but note:"),
            steps => term.line(format!("{}:", counted(steps, "step"))),
        }
        term.lines(parts::steps(&plan.steps));
        for problem in &plan.problems {
            term.line("");
            term.lines(parts::problem(problem));
        }
    });
    Ok(if plan.problems.iter().any(|problem| problem.kind == "config") { Exit::Usage } else { Exit::Done })
}
