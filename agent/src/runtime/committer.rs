//! Stores each batch, and only then lets it have any effect.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::handle::ReconcilerHandle;
use super::messages::{Batch, Input, Purpose};
use crate::job::Job;
use crate::model::{Cause, JobError, Moment, Occurrence, ProblemKind, Reason, RequestError, UnitId};
use crate::offer::Offer;
use crate::publish::Files;
use crate::store::{self, Store};

/// How often the generated files are compared with what was written.
const VERIFY_FILES: Duration = Duration::from_secs(5);

pub(super) struct Committer {
    store: Store,
    files: Files,
    handle: Arc<ReconcilerHandle>,
    unwritten: BTreeMap<UnitId, Reason>,
    next_sync: Option<Moment>,
    next_verify: Moment,
}

impl Committer {
    pub(super) fn new(store: Store, files: Files, handle: Arc<ReconcilerHandle>, now: Moment) -> Self {
        let (unwritten, next_verify) = (BTreeMap::new(), now + VERIFY_FILES);
        let committer = Self { store, files, handle, unwritten, next_sync: None, next_verify };
        // A status may be asked for before the first commit.
        committer.show_store_problems();
        committer
    }

    fn show_store_problems(&self) {
        self.handle.set_problems("store", self.store.problems());
    }

    pub(super) fn due(&self) -> Moment {
        self.next_sync.map_or(self.next_verify, |sync| sync.min(self.next_verify))
    }

    /// Commits the batch, and does what is due. Returns the jobs that may start now.
    pub(super) fn run(&mut self, batch: Option<Batch>, now: Moment) -> Vec<Arc<Job>> {
        let jobs = batch.map(|batch| self.commit(batch)).unwrap_or_default();
        if self.next_sync.take_if(|due| *due <= now).is_some() {
            self.store.sync();
            self.show_store_problems();
        }
        self.next_sync = self.store.sync_within().map(|delay| self.next_sync.unwrap_or(now + delay));
        if self.next_verify <= now {
            self.next_verify = now + VERIFY_FILES;
            self.files.verify(None);
            self.sync_files(None);
            store::free_garbage();
        }
        jobs
    }

    fn sync_files(&mut self, offer: Option<Arc<Offer>>) {
        let Some(offer) = offer.or_else(|| self.handle.published.borrow().offer.clone()) else { return };
        self.files.sync(&offer);
        self.handle.set_problems("files", self.files.problems());
        if self.files.sandbox_is_stale() {
            tracing::warn!(
                "a folder of generated files was removed; restarting to have it made writable again"
            );
            let _ = nix::sys::signal::raise(nix::sys::signal::Signal::SIGTERM);
        }
        if std::mem::replace(&mut self.unwritten, self.files.unusable()) != self.unwritten {
            self.handle.input(Input::Unwritten(self.unwritten.clone()));
        }
    }

    fn commit(&mut self, batch: Batch) -> Vec<Arc<Job>> {
        // If its lease were lost, a holder would get a reset at its next restart and no `release` at its end.
        let needs_copy = batch.starts_a_holder();
        let stored = self.store.commit(batch.changes) && (!needs_copy || self.store.catch_up());
        for (_, purpose, _) in &batch.answers {
            match purpose {
                Purpose::Container(units) => self.files.verify(Some(units)),
                Purpose::Apply => {
                    self.store.acknowledge();
                    self.files.verify(None);
                }
                Purpose::Stop => self.store.sync(),
                Purpose::Other => {}
            }
        }
        if !batch.snapshots.is_empty() {
            self.store.sync();
        }
        self.show_store_problems();
        self.sync_files(batch.published.as_ref().and_then(|published| published.offer.clone()));
        batch.published.map(|published| self.handle.published.send_replace(published));
        if !batch.events.is_empty() {
            let _nobody_watches = self.handle.events.send(batch.events.as_slice().into());
        }
        for (reply, purpose, answer) in batch.answers {
            let unwritten = |id: &UnitId| Some(RequestError::Unusable(*id, self.unwritten.get(id)?.clone()));
            let obstacle = match purpose {
                _ if !stored && purpose != Purpose::Stop => Some(RequestError::NotStored),
                Purpose::Container(units) => units.iter().find_map(unwritten),
                _ => None,
            };
            let _ = reply.send(answer.and_then(|outcome| obstacle.map_or(Ok(outcome), Err)));
        }
        batch.snapshots.into_iter().for_each(|(reply, snapshot)| drop(reply.send(snapshot)));
        for Occurrence { event, .. } in batch.events {
            if event.is_warning() { tracing::warn!("{event}") } else { tracing::info!("{event}") }
        }
        for problem in batch.new_problems {
            match (problem.kind(), &problem.rule) {
                // These have had an event of their own.
                (ProblemKind::Unhealthy | ProblemKind::Quarantined | ProblemKind::Failed, _) => {}
                // Normal in a fleet, and for a pool whose VFs are about to be made.
                (ProblemKind::NoMatch, Some(rule)) => tracing::info!("{rule}: {problem}"),
                (ProblemKind::Config, _) | (_, None) => tracing::warn!("{problem}"),
                (_, Some(rule)) => tracing::warn!("{rule}: {problem}"),
            }
        }
        let (refused, jobs): (Vec<_>, _) =
            batch.jobs.into_iter().partition(|job| !stored && job.kind.needs_record());
        for job in refused {
            self.handle.input(Input::Finished(job, Err(JobError::Failed(Cause::NotStored))));
        }
        jobs
    }
}
