//! What a change did, or would do, and the exit code that follows from it.

use pcie_agent_api::{Event, Plan, Problem, Step};
use pcie_term::{Line, Terminal, Tone, counted, parts};
use serde::Serialize;

use super::summary::{self, Detail};
use crate::error::Exit;

#[derive(Default, Serialize)]
pub(super) struct Report {
    /// In a dry run: whether it would change anything.
    pub(super) changed: bool,
    pub(super) dry_run: bool,
    /// The agent was still at work when the time was up.
    pub(super) running: bool,
    /// In a dry run: every step.
    pub(super) pending: Vec<Step>,
    pub(super) problems: Vec<Problem>,
    pub(super) events: Vec<Event>,
    #[serde(skip)]
    pub(super) detail: Detail,
}

pub(super) fn is_refusal(problem: &Problem) -> bool {
    matches!(problem.kind.as_str(), "refused" | "conflict" | "host")
}

impl Report {
    pub(super) fn of_plan(plan: Plan) -> Self {
        let changed = !plan.steps.is_empty();
        Self { changed, dry_run: true, pending: plan.steps, problems: plan.problems, ..Self::default() }
    }

    pub(super) fn exit(&self) -> Exit {
        let any = |kinds: &[&str]| self.problems.iter().any(|problem| kinds.contains(&problem.kind.as_str()));
        if any(&["config"]) {
            Exit::Usage
        } else if any(&["failed", "stuck", "quarantined"]) {
            Exit::Failed
        } else if self.problems.iter().any(is_refusal) {
            Exit::Refused
        } else if !self.dry_run && (self.running || !self.pending.is_empty()) {
            Exit::Waiting
        } else {
            Exit::Done
        }
    }

    /// Events are printed as they come, not here.
    pub(super) fn print(&self, term: &mut Terminal<'_>) -> Exit {
        term.report(self, |term| {
            term.line(self.verdict());
            term.lines(
                summary::steps(self.pending.iter(), self.detail)
                    .into_iter()
                    .map(|step| Line::from("  ").then(step)),
            );
            term.aside(self.problems.iter().flat_map(parts::problem));
        });
        self.exit()
    }

    fn verdict(&self) -> Line {
        let steps = counted(self.pending.len(), "step");
        match (self.dry_run, self.pending.is_empty()) {
            (true, false) => format!("Dry run, {steps}:").into(),
            (true, true) if self.changed => "Dry run: only the rule would change.".into(),
            (true, true) => "Dry run: nothing would change.".into(),
            (false, false) => {
                Line::toned(Tone::Warn, format!("{steps} left, which the agent runs by itself:"))
            }
            _ if self.running => {
                Line::toned(Tone::Warn, "The agent is still at work: see `agentctl status`.")
            }
            _ => match (self.exit(), self.changed) {
                (Exit::Done, true) => Line::toned(Tone::Good, "Done."),
                (Exit::Done, false) if self.problems.is_empty() => "Nothing to do.".into(),
                (_, true) => Line::toned(Tone::Warn, "Applied, with problems."),
                (_, false) => Line::toned(Tone::Warn, "Nothing changed."),
            },
        }
    }
}
