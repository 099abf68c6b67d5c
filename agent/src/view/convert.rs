//! The small types, in the protocol's terms.

use std::time::{Duration, UNIX_EPOCH};

use pcie_agent_api as api;
use tonic::{Code, Status};

use crate::model::*;

pub(super) fn time(seconds: u64) -> String {
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(seconds.min(253_402_300_799)))
        .to_string()
}

pub(super) fn texts(items: impl IntoIterator<Item = impl ToString>) -> Vec<String> {
    items.into_iter().map(|item| item.to_string()).collect()
}

pub(super) fn origin(origin: &Origin) -> api::Origin {
    api::Origin { file: origin.file.display().to_string(), line: origin.line }
}

pub(super) fn problem(problem: &Problem) -> api::Problem {
    let key = if let Issue::Refused(refusal) = &problem.issue { refusal.override_key() } else { None };
    api::Problem {
        kind: problem.kind().to_string(),
        address: problem.subject.map(|subject| subject.to_string()),
        rule: problem.rule.as_ref().map(origin),
        summary: problem.summary(),
        reason: problem.reason(),
        help: problem.help(),
        override_key: key.map(String::from),
    }
}

pub(super) fn step(step: &Step) -> api::Step {
    api::Step {
        action: step.action().to_string(),
        address: step.subject.to_string(),
        summary: step.to_string(),
        waiting_for: step.waiting_for.as_ref().map(Wait::to_string),
        pool: step.pool().map(PoolName::to_string),
        reason: step.removal().map(Removal::to_string),
        waits_for_boot: step.waiting_for == Some(Wait::NextBoot),
        percent: if let StepKind::Erase(_, Some(progress)) = step.kind {
            Some(progress.percent.into())
        } else {
            None
        },
    }
}

pub(crate) fn event(Occurrence { at, event, parent }: &Occurrence) -> api::Event {
    let done = if let Event::Done(step) = event { Some(step) } else { None };
    api::Event {
        time: time(*at),
        kind: event.kind(),
        address: event.subject().map(|subject| subject.to_string()),
        message: event.to_string(),
        done: done.map(Step::to_string),
        pool: done.and_then(Step::pool).map(PoolName::to_string),
        reason: done.and_then(Step::removal).map(Removal::to_string),
        parent: parent.map(|parent| parent.to_string()),
    }
}

pub(crate) fn outcome(outcome: Outcome, pending: Vec<api::Step>) -> api::Outcome {
    let bar = |bar: pcie_vfio::Bar| api::Bar { index: bar.index, size: bar.size, mapped: bar.mapped };
    let function = |function: pcie_vfio::ProbedFunction| api::ProbedFunction {
        address: function.address.to_string(),
        can_reset: function.can_reset,
        bars: function.bars.into_iter().map(bar).collect(),
    };
    let summary = outcome.to_string();
    let (changed, probe) = match outcome {
        Outcome::Probed(_, group, probe) => {
            let functions = probe.functions.into_iter().map(function).collect();
            (false, Some(api::Probe { iommu_group: group.0, dma_bytes: probe.dma_bytes, functions }))
        }
        Outcome::Accepted | Outcome::CanProbe(_) | Outcome::Set { changed: false, .. } => (false, None),
        Outcome::PfCordoned { changed, .. } => (changed, None),
        Outcome::SetPool { changed, .. } => (changed > 0, None),
        _ => (true, None),
    };
    api::Outcome { changed, pending, summary, probe }
}

impl From<RequestError> for Status {
    fn from(error: RequestError) -> Self {
        use RequestError::*;
        let code = match error {
            Config(_) | BadAddress(_) | Ambiguous(..) => Code::InvalidArgument,
            NoSuchDevice(..) => Code::NotFound,
            QuarantinedAgain(..) | JobFailed(_) | PrepareFailed(..) | NotStored => Code::Aborted,
            _ => Code::FailedPrecondition,
        };
        Self::new(code, cut(error, 1000))
    }
}

impl From<ConfigError> for Status {
    fn from(error: ConfigError) -> Self {
        RequestError::Config(error.into()).into()
    }
}
