//! Stores each batch, and only then lets it have any effect.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use super::batch::{Batch, Purpose};
use super::owner::Input;
use crate::apply::{Files, Lanes};
use crate::gate::Gate;
use crate::model::{EventKind, ProblemKind};
use crate::plan::{Denial, Fault, Work};
use crate::store::{self, Store};

/// A burst of work leaves free pages behind, which are given back once it is over.
const QUIET: Duration = Duration::from_millis(500);

pub(super) struct Publisher {
    pub(super) store: Store,
    pub(super) files: Files,
    pub(super) lanes: Lanes,
    pub(super) gate: Arc<Gate>,
    pub(super) owner: Sender<Input>,
}

impl Publisher {
    pub(super) fn run(mut self, batches: &Receiver<Batch>) {
        let mut trim = None;
        loop {
            let wait = self
                .store
                .due()
                .into_iter()
                .chain(trim)
                .min()
                .map_or(Duration::MAX, |due| due.saturating_duration_since(Instant::now()));
            match batches.recv_timeout(wait) {
                Ok(mut batch) => {
                    batches.try_iter().for_each(|later| batch.add(later));
                    self.publish(batch);
                    trim = trim.or(Some(Instant::now() + QUIET));
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            if self.store.due().is_some_and(|due| due <= Instant::now()) {
                self.store.tend();
                self.gate.set_troubles("store", self.store.problems().collect());
            }
            if trim.take_if(|at| *at <= Instant::now()).is_some() {
                store::free_garbage();
                pcie_vfio::trim_heap();
            }
        }
    }

    fn publish(&mut self, batch: Batch) {
        let wanted = |purpose| batch.answers.iter().any(|(waiter, _)| waiter.purpose == purpose);
        let stored = self.store.commit(batch.changes);
        if wanted(Purpose::Apply) {
            self.store.acknowledge();
            self.files.distrust();
        }
        if wanted(Purpose::Stop) || !batch.snapshots.is_empty() {
            self.store.tend();
        }
        self.gate.set_troubles("store", self.store.problems().collect());

        let offer = batch
            .published
            .as_ref()
            .map_or_else(|| self.gate.published.borrow().offer.clone(), |it| it.offer.clone());
        let unwritten = offer.and_then(|offer| self.files.sync(&offer).err());
        self.gate.set_troubles("files", unwritten.iter().map(|error| error.problem()).collect());
        if let Some(published) = batch.published {
            drop(self.gate.published.send_replace(published));
        }
        if !batch.events.is_empty() {
            let _nobody_watches = self.gate.events.send(batch.events.as_slice().into());
        }
        for (waiter, answer) in batch.answers {
            let danger = unwritten
                .as_ref()
                .filter(|error| error.endangers_containers && waiter.purpose == Purpose::Container);
            let _ = waiter.reply.send(
                danger.map_or(answer, |error| Err(Denial::Failed(pcie_agent_api::service::chain(error)))),
            );
        }
        batch.snapshots.into_iter().for_each(|(reply, snapshot)| drop(reply.send(snapshot)));
        for order in batch.orders {
            if stored || !matches!(order.work, Work::Take { .. } | Work::SetVfs { .. }) {
                self.lanes.start(order);
            } else {
                let _ = self.owner.send(Input::Finished(
                    order.id,
                    Err(Fault::Failed("its undo record cannot be stored".into())),
                ));
            }
        }
        for event in batch.events {
            match event.kind {
                EventKind::Failed | EventKind::Quarantined | EventKind::Unhealthy => {
                    tracing::warn!("{}", event.message)
                }
                _ => tracing::info!("{}", event.message),
            }
        }
        // The others have had an event of their own.
        let untold =
            |kind| !matches!(kind, ProblemKind::Unhealthy | ProblemKind::Quarantined | ProblemKind::Failed);
        batch.new_problems.iter().filter(|problem| untold(problem.kind)).for_each(|problem| {
            match &problem.rule {
                // Normal in a fleet, and for a pool whose VFs are about to be made.
                Some(rule) if problem.kind == ProblemKind::NoMatch => tracing::info!("{rule}: {problem}"),
                Some(rule) if problem.kind != ProblemKind::Config => tracing::warn!("{rule}: {problem}"),
                _ => tracing::warn!("{problem}"),
            }
        });
    }
}
