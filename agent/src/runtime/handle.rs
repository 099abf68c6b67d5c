//! How the other threads reach the reconciler, and what they can know without asking it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::Sender;

use parking_lot::Mutex;
use tokio::sync::{broadcast, oneshot, watch};

use super::heartbeats::Heartbeats;
use super::messages::{Command, Input, Published};
use crate::model::{Moment, Occurrence, PendingAllocation, Problem, UnitId};
use crate::offer::{PoolOffer, UnitOffer};
use crate::view::Snapshot;

pub(crate) struct ReconcilerHandle {
    inputs: Sender<Input>,
    /// Each unit's last allocation, and whether the reconciler has yet to see it.
    allocations: Mutex<BTreeMap<UnitId, (PendingAllocation, bool)>>,
    /// Of the store, the generated files and the like, by their source.
    problems: Mutex<BTreeMap<&'static str, Vec<Problem>>>,
    pub(crate) heartbeats: Heartbeats,
    pub(crate) published: watch::Sender<Published>,
    /// A reader that falls behind loses events, and holds up nobody.
    pub(crate) events: broadcast::Sender<Arc<[Occurrence]>>,
}

impl ReconcilerHandle {
    pub(super) fn new(inputs: Sender<Input>) -> Self {
        let (allocations, problems, heartbeats, published) = Default::default();
        Self { inputs, allocations, problems, heartbeats, published, events: broadcast::Sender::new(256) }
    }

    /// The reconciler ends only with the process.
    pub(super) fn input(&self, input: Input) {
        let _ = self.inputs.send(input);
    }

    pub(crate) fn send(&self, command: Command) {
        self.input(Input::Command(command));
    }

    /// None if the reconciler has gone.
    pub(crate) async fn ask<T>(&self, command: impl FnOnce(oneshot::Sender<T>) -> Command) -> Option<T> {
        let (reply, answer) = oneshot::channel();
        self.send(command(reply));
        answer.await.ok()
    }

    pub(crate) async fn snapshot(&self, stored: bool) -> Option<Snapshot> {
        let snapshot = self.ask(|reply| Command::Snapshot(stored, reply)).await?;
        Some(Snapshot { problems: self.problems.lock().values().flatten().cloned().collect(), ..snapshot })
    }

    /// All that Allocate does to the state. The reconciler sees it at its next pass.
    pub(crate) fn allocate(&self, pool: &PoolOffer, ids: &[UnitId], at: Moment) {
        let units = || ids.iter().filter_map(|id| pool.unit(*id));
        let own = Vec::from_iter(ids.iter().map(|id| pool.unit(*id).map_or(*id, UnitOffer::unit)));
        let allocation = PendingAllocation { at, together: if own.len() > 1 { own } else { Vec::new() } };
        self.allocations.lock().extend(units().map(|offer| (offer.unit(), (allocation.clone(), true))));
        if units().any(|unit| unit.together != allocation.together) {
            self.send(Command::Allocated);
        }
    }

    pub(super) fn new_allocations(&self) -> Vec<(UnitId, PendingAllocation)> {
        let mut all = self.allocations.lock();
        all.iter_mut()
            .filter_map(|(id, (allocation, new))| std::mem::take(new).then(|| (*id, allocation.clone())))
            .collect()
    }

    pub(super) fn allocated_since(&self, id: UnitId, since: Moment) -> bool {
        self.allocations.lock().get(&id).is_some_and(|(allocation, new)| *new || allocation.at >= since)
    }

    /// Replaces the problems of one source, and logs those that are new.
    pub(crate) fn set_problems(&self, source: &'static str, problems: impl IntoIterator<Item = Problem>) {
        let problems = Vec::from_iter(problems);
        let before = self.problems.lock().insert(source, problems.clone()).unwrap_or_default();
        problems.iter().filter(|it| !before.contains(it)).for_each(|problem| tracing::error!("{problem}"));
    }
}
