//! The jobs that run, and when one that has failed is tried again.
//!
//! ```text
//!        ┌── in use, briefly so far ─▶ Delayed ─┐
//! Due ───┼── in use for longer ──────▶ Refused ─┼── the pause ends ──▶ Due
//!        └── error ──────────────────▶ Failed ──┘   (after a third disruptive try: `apply`)
//! ```

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use pcie_nvme::Progress;
use pcie_vfio::Address;

use crate::job::{Job, JobId};
use crate::model::{Action, JobError, Moment, Step, StepKind, Subject};

/// Each try at a take, a resize or a new MTU interrupts something, so they are not repeated for ever.
const DISRUPTIVE_TRIES: u32 = 3;
/// Three minutes' worth, for a driver that is still starting.
const EARLY_TRIES: u32 = 11;
/// How long an open is waited out with no word of a refusal: one by udev or the like, and any other.
const PROBE_PATIENCE: Duration = Duration::from_secs(30);
const OPEN_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) enum Attempt {
    #[default]
    Due,
    Delayed(JobError),
    Refused(JobError),
    Failed {
        error: JobError,
        retries: bool,
    },
}

#[derive(Debug, Clone)]
struct Failure {
    error: JobError,
    /// Since when it has failed with this error.
    since: Moment,
    tries: u32,
    /// None once only `apply` tries again.
    retry: Option<Moment>,
}

#[derive(Clone, Default)]
pub(crate) struct Jobs {
    last_id: u64,
    running: BTreeMap<JobId, Arc<Job>>,
    by_function: BTreeMap<Address, Arc<Job>>,
    progress: BTreeMap<JobId, Progress>,
    failures: BTreeMap<(Subject, Action), Failure>,
}

impl Jobs {
    pub(super) fn start(&mut self, job: Job, now: Moment) -> Arc<Job> {
        self.last_id += 1;
        let job = Arc::new(Job { id: JobId(self.last_id), at: now, ..job });
        self.by_function.extend(job.touches.iter().map(|address| (*address, job.clone())));
        self.running.insert(job.id, job.clone());
        job
    }

    /// Returns the last progress that it has reported.
    pub(crate) fn finish(&mut self, job: &Job) -> Option<Progress> {
        self.running.remove(&job.id);
        job.touches.iter().for_each(|address| drop(self.by_function.remove(address)));
        self.progress.remove(&job.id)
    }

    pub(crate) fn on_progress(&mut self, job: JobId, progress: Progress) {
        self.progress.extend(self.running.contains_key(&job).then_some((job, progress)));
    }

    /// Of those that run.
    pub(crate) fn steps(&self) -> impl Iterator<Item = Step> {
        self.running().map(|job| {
            let mut step = job.step.clone();
            if let StepKind::Erase(_, progress) = &mut step.kind {
                *progress = self.progress.get(&job.id).copied();
            }
            step
        })
    }

    pub(crate) fn running(&self) -> impl Iterator<Item = &Arc<Job>> {
        self.running.values()
    }

    pub(crate) fn at(&self, address: Address) -> Option<&Job> {
        self.by_function.get(&address).map(|job| &**job)
    }

    /// And when that may change by itself.
    pub(super) fn attempt(&self, step: &Step, now: Moment) -> (Attempt, Option<Moment>) {
        let failure = self.failures.get(&(step.subject, step.action()));
        let in_force = failure.filter(|it| it.retry.is_none_or(|at| now < at)).cloned();
        let Some(Failure { error, since, retry, .. }) = in_force else { return (Attempt::Due, None) };
        let patience = match &error {
            JobError::Outdated => Duration::MAX,
            JobError::InUse(_, used) if used.is_probe() => PROBE_PATIENCE,
            JobError::InUse(_, used) if used.may_pass() => OPEN_PATIENCE,
            JobError::InUse(..) => Duration::ZERO,
            _ => return (Attempt::Failed { error, retries: retry.is_some() }, retry),
        };
        (if now.since(since) < patience { Attempt::Delayed(error) } else { Attempt::Refused(error) }, retry)
    }

    /// Since when the step has failed as it did last, if it has.
    pub(super) fn failing_since(&self, step: &Step) -> Option<Moment> {
        self.failures.get(&(step.subject, step.action())).map(|failure| failure.since)
    }

    /// Returns whether the error is a new one.
    pub(crate) fn note_failure(&mut self, step: &Step, error: &JobError, now: Moment) -> bool {
        let (action, harmless) = (step.action(), error.is_harmless());
        let last = self.failures.get(&(step.subject, action));
        let tries = last.filter(|last| last.error.is_harmless() == harmless).map_or(0, |last| last.tries) + 1;
        let same_since = last.filter(|last| last.error == *error).map(|last| last.since);
        let since = same_since.unwrap_or(now);
        let seconds = match error {
            JobError::InUse(_, used) if used.may_pass() && now.since(since) < PROBE_PATIENCE => 1,
            // Whoever refuses a take may hold on for days, and each check searches every process.
            _ => (1 << (tries - 1).min(5)).min(if harmless && action != Action::Take { 5 } else { 30 }),
        };
        let gives_up = error.is_final()
            || (!harmless
                && matches!(action, Action::Take | Action::SetVfs | Action::SetLink)
                && tries >= if error.may_be_early() { EARLY_TRIES } else { DISRUPTIVE_TRIES });
        let retry = (!gives_up).then_some(now + Duration::from_secs(seconds));
        self.failures.insert((step.subject, action), Failure { error: error.clone(), since, tries, retry });
        same_since.is_none()
    }

    pub(crate) fn clear_failure(&mut self, step: &Step) {
        self.failures.remove(&(step.subject, step.action()));
    }

    /// Of one unit or function, or of all.
    pub(crate) fn clear_failures(&mut self, subject: Option<Subject>) {
        self.failures.retain(|(own, _), _| subject.is_some_and(|subject| subject != *own));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Cause, HostUse, Process};

    #[test]
    fn transitions() {
        let address: Address = "0000:01:00.0".parse().unwrap();
        let open = |command: &str| {
            let processes = vec![Process { pid: 1, command: command.into(), pod: None }];
            JobError::InUse(address, HostUse::Open { node: "sda".into(), processes, blocks_unbind: false })
        };
        let (error, unstored) = (
            JobError::Failed(Cause::NoEffect(pcie_vfio::Op::Reset { address })),
            JobError::Failed(Cause::NotStored),
        );
        let display = JobError::InUse(address, HostUse::BootDisplay);
        let failed = |retries| Attempt::Failed { error: error.clone(), retries };
        let (take, other) = (StepKind::Take(Vec::new()), StepKind::RestoreAutoprobe);
        // The seconds at which it failed, the state just after the last, and the second of the next try.
        for (kind, error, failures, state, retry) in [
            (&take, &error, &[][..], Attempt::Due, None),
            (&take, &error, &[0], failed(true), Some(1)),
            (&take, &error, &[0, 1], failed(true), Some(3)),
            (&take, &error, &[0, 1, 3], failed(false), None),
            (
                &take,
                &unstored,
                &[0, 1, 3],
                Attempt::Failed { error: unstored.clone(), retries: true },
                Some(7),
            ),
            (&other, &error, &[0, 1, 3, 7, 15, 31, 61], failed(true), Some(91)),
            (&take, &display, &[0, 1, 3, 7], Attempt::Refused(display.clone()), Some(15)),
            (&other, &display, &[0, 1, 3, 7], Attempt::Refused(display.clone()), Some(12)),
            (&take, &open("dd"), &[0, 1], Attempt::Delayed(open("dd")), Some(2)),
            (&take, &open("dd"), &[0, 1, 2], Attempt::Refused(open("dd")), Some(3)),
            (&take, &open("blkid"), &[0, 29], Attempt::Delayed(open("blkid")), Some(30)),
            (&take, &open("blkid"), &[0, 30], Attempt::Refused(open("blkid")), Some(32)),
        ] {
            let (mut jobs, step) = (Jobs::default(), Step::new(address, kind.clone()));
            let at = |second: u64| Moment(second * 1_000_000_000);
            failures.iter().for_each(|second| _ = jobs.note_failure(&step, error, at(*second)));
            let last = at(failures.last().copied().unwrap_or(0));
            assert_eq!(jobs.attempt(&step, last), (state, retry.map(at)), "{error} {failures:?}");
            assert!(retry.is_none_or(|retry| jobs.attempt(&step, at(retry)).0 == Attempt::Due));
        }
    }
}
