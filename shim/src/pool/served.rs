//! What is known of one pool: the agent's offer, and what the kubelet was last sent.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use parking_lot::Mutex;
use pcie_agent_api::{Pool, Registration};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::grace::Grace;
use super::listing::{self, Row, unit};
use crate::checkpoint::{Checkpoint, IdSet};
use crate::kubelet::device_plugin::ListAndWatchResponse;

const KUBELET_RETRIES_WITHIN: std::time::Duration = std::time::Duration::from_secs(60);

fn sorted(mut pool: Pool) -> Arc<Pool> {
    pool.units.sort_unstable_by(|a, b| a.id.cmp(&b.id));
    Arc::new(pool)
}

pub(crate) struct Served {
    pub name: String,
    state: Mutex<State>,
    /// The device list may have to be sent.
    pub(super) relist: Notify,
}

struct State {
    offer: Arc<Pool>,
    /// Present while the kubelet has a stream open.
    listed: Option<Listed>,
    /// Why the last registration failed or ended.
    problem: Option<String>,
    /// Why the shim itself last kept a container from starting, and when.
    refusal: Option<(String, Instant)>,
}

pub(super) struct Listed {
    pub(super) grace: Grace,
    rows: Vec<Row>,
    send_anyway: bool,
}

impl Served {
    pub(crate) fn new(pool: Pool) -> Self {
        let name = pool.name.clone();
        let state = State { offer: sorted(pool), listed: None, problem: None, refusal: None };
        Self { name, state: Mutex::new(state), relist: Notify::new() }
    }

    pub(crate) fn offer(&self) -> Arc<Pool> {
        self.state.lock().offer.clone()
    }

    pub(crate) fn set_offer(&self, pool: Pool) {
        self.state.lock().offer = sorted(pool);
        self.relist.notify_one();
    }

    pub(crate) fn is_registered(&self) -> bool {
        self.state.lock().listed.is_some()
    }

    pub(crate) fn registration(&self, checkpoint: &Checkpoint) -> Registration {
        let state = self.state.lock();
        let refusal =
            state.refusal.iter().find(|(_, at)| at.elapsed() < KUBELET_RETRIES_WITHIN).map(|(why, _)| why);
        let problem = state.problem.as_ref().or(checkpoint.problem.as_ref()).or(refusal).cloned();
        let problem = problem.or_else(|| listing::why_withheld(&state.offer, checkpoint));
        Registration { pool: self.name.clone(), registered: state.listed.is_some(), problem }
    }

    pub(super) fn note_start(&self, refusal: Option<&String>) {
        self.state.lock().refusal = refusal.map(|why| (why.clone(), Instant::now()));
    }

    /// Whether the kubelet has written down another list than the last that it was sent. A rival that
    /// leaves sends an empty one, and newer kubelets then keep this stream open.
    pub(super) fn is_overwritten(&self, checkpoint: &Checkpoint) -> bool {
        let state = self.state.lock();
        let sent = state.listed.iter().flat_map(|listed| &listed.rows).filter(|row| row.healthy);
        checkpoint.healthy.get(&self.name).is_some_and(|known| *known != IdSet::of(sent.map(|row| &*row.id)))
    }

    /// The IDs that the last list called Unhealthy, and that a pod's end would not bring back.
    pub(crate) fn listed_unhealthy(&self) -> HashSet<String> {
        let state = self.state.lock();
        let rows = state.listed.iter().flat_map(|listed| &listed.rows);
        rows.filter(|row| !row.healthy && !row.blocked).map(|row| row.id.clone()).collect()
    }

    /// Whether the grace hides something from the kubelet, so that its end is worth watching for.
    pub(crate) fn grace_matters(&self) -> bool {
        let state = self.state.lock();
        let mut ids = state.listed.iter().flat_map(|listed| listed.grace.ids());
        ids.any(|id| unit(&state.offer, id).is_some_and(|unit| !unit.healthy && !unit.lost))
    }

    /// A List call that began at `began` showed these pods.
    pub(crate) fn saw_pods(&self, uids: &HashSet<&str>, began: Instant) {
        self.update(|listed| listed.grace.saw_pods(uids, began, Instant::now()));
    }

    pub(crate) fn send_list_again(&self) {
        self.update(|listed| !std::mem::replace(&mut listed.send_anyway, true));
    }

    pub(super) fn update(&self, change: impl FnOnce(&mut Listed) -> bool) {
        if self.state.lock().listed.as_mut().is_some_and(change) {
            self.relist.notify_one();
        }
    }

    pub(super) fn stream_opened(&self, checkpoint: &Checkpoint) {
        let grace = Grace::new(&self.name, checkpoint, Instant::now());
        let mut state = self.state.lock();
        state.listed = Some(Listed { grace, rows: Vec::new(), send_anyway: true });
        state.problem = None;
    }

    /// True if the problem is news.
    pub(super) fn stream_closed(&self, problem: &str) -> bool {
        let mut state = self.state.lock();
        state.listed = None;
        state.problem.replace(problem.to_owned()).as_deref() != Some(problem)
    }

    /// The list to send, unless the kubelet has it: each one costs it a synced write.
    pub(super) fn next_list(
        &self,
        blocked: &BTreeSet<String>,
        checkpoint: &Checkpoint,
        agent_gone: bool,
    ) -> Option<ListAndWatchResponse> {
        let State { offer, listed: Some(listed), .. } = &mut *self.state.lock() else { return None };
        listed.grace.keep_holders(&self.name, checkpoint);
        let mut rows = listing::rows(offer, checkpoint, &listed.grace, agent_gone);
        for row in rows.iter_mut().filter(|row| row.healthy && blocked.contains(&row.id)) {
            (row.healthy, row.blocked) = (false, true);
        }
        if !std::mem::take(&mut listed.send_anyway) && rows == listed.rows {
            return None;
        }
        listed.rows = rows;
        Some(ListAndWatchResponse { devices: listed.rows.iter().map(Row::device).collect() })
    }
}
