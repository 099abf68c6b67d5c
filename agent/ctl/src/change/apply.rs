//! `apply` and `give-back`, and following the agent's progress.

use std::time::{Duration, Instant};

use pcie_agent_api::{ApplyRequest, Event, PlanRequest, Progress, Step};
use pcie_term::{Line, Terminal, Tone, counted};
use tonic::Streaming;

use super::report::Report;
use super::summary::{self, Detail};
use crate::agent::{self, Agent, Next, PATIENCE};
use crate::cli::{Global, Wait};
use crate::error::{Error, Exit, Result};
use crate::source::{self, Source};

const TICK: Duration = Duration::from_secs(1);

pub(crate) fn apply(global: &Global, term: &mut Terminal<'_>, wait: &Wait, give_back: bool) -> Result<Exit> {
    let report = if wait.dry_run {
        Report::of_plan(Source::open(global)?.plan(PlanRequest { give_back, ..PlanRequest::default() })?)
    } else {
        let agent = source::agent(global)?.answering(wait.timeout)?;
        Run::start(&agent, give_back)?.follow(term, wait, |_| true)?
    };
    Ok(report.print(term))
}

/// A request that the agent has accepted.
pub(super) struct Run<'a> {
    agent: &'a Agent,
    stream: Streaming<Progress>,
    first: Progress,
    began: Instant,
}

impl<'a> Run<'a> {
    pub(super) fn start(agent: &'a Agent, give_back: bool) -> Result<Self> {
        let began = Instant::now();
        let mut stream = agent.ask(async |client| client.apply(ApplyRequest { give_back }).await)?;
        match agent.next(&mut stream, PATIENCE)? {
            Next::Message(first) => Ok(Self { agent, stream, first, began }),
            Next::Silence => Err(agent::silent(PATIENCE)),
            Next::End => Err(cut_short()),
        }
    }

    /// Prints events until the steps that `concerns` picks are done or the time is up.
    pub(super) fn follow(
        mut self,
        term: &mut Terminal<'_>,
        wait: &Wait,
        concerns: impl Fn(&Step) -> bool,
    ) -> Result<Report> {
        let detail = if wait.verbose { Detail::Full } else { Detail::Summary };
        let (timeout, mut report) = (wait.timeout, Report { detail, ..Report::default() });
        let (mut announced, mut printed) = (Vec::new(), 0);
        let (mut next, mut has_failed) = (Ok(Next::Message(self.first)), false);
        loop {
            match next {
                Ok(Next::Message(mut progress)) => {
                    has_failed =
                        progress.events.iter().any(|it| ["failed", "quarantined"].contains(&&*it.kind));
                    report.events.append(&mut progress.events);
                    report.pending = progress.pending.into_iter().filter(&concerns).collect();
                    report.problems = progress.problems;
                    report.running = progress.running;
                    report.changed = progress.changed;
                }
                Ok(Next::Silence) => {}
                Ok(Next::End) | Err(_) => {
                    print(term, &report.events[printed..], detail);
                    return Err(next.err().unwrap_or_else(cut_short));
                }
            }
            let left = timeout.saturating_sub(self.began.elapsed());
            // A PF's VFs come one by one, and get their one line when the agent pauses.
            let shows = wait.verbose || has_failed || left.is_zero() || !report.running;
            if shows {
                print(term, &report.events[printed..], detail);
                printed = report.events.len();
            }
            if left.is_zero() || (!report.running && report.pending.iter().all(|step| step.waits_for_boot)) {
                return Ok(report);
            }
            if shows {
                announce(term, &report.pending, &mut announced, detail);
            }
            let doing = if report.running { "working" } else { "waiting" };
            let done = counted(report.events.iter().filter(|event| event.done.is_some()).count(), "step");
            let (spent, limit) = (self.began.elapsed().as_secs(), timeout.as_secs());
            term.tick(&format!("{doing}: {done} done, {spent} of {limit} s (Ctrl-C stops only the waiting)"));
            next = self.agent.next(&mut self.stream, left.min(TICK));
        }
    }
}

fn print(term: &mut Terminal<'_>, events: &[Event], detail: Detail) {
    if !term.is_json() {
        term.lines(summary::events(events, detail));
        term.flush();
    }
}

/// Says once whom each step waits for.
fn announce(term: &mut Terminal<'_>, pending: &[Step], announced: &mut Vec<Step>, detail: Detail) {
    let new = Vec::from_iter(
        pending.iter().filter(|step| step.waiting_for.is_some() && !announced.contains(step)).cloned(),
    );
    term.aside(
        summary::steps(new.iter(), detail)
            .into_iter()
            .map(|step| Line::toned(Tone::Warn, "pending: ").then(step)),
    );
    announced.extend(new);
}

fn cut_short() -> Error {
    Error::new(Exit::NoAgent, "the agent stopped before it was done")
        .help("see `systemctl status pcie-agent`; once it runs, it finishes what it began")
}
