//! What the driver's tasks share.

use std::sync::Arc;

use k8s_openapi::api::resource::v1::ResourceSlice;
use pcie_agent_api::{Client, Pool, Unit};
use tokio::sync::watch;

use crate::claim::Claim;
use crate::cluster::{Cluster, Mirror};
use crate::metadata::Files;

pub(crate) const NAME: &str = "pcie-agent.io";

#[derive(Clone, Default)]
pub(crate) enum Offer {
    /// Just after the start: whatever is published stays.
    #[default]
    Awaited,
    /// Kept while the agent restarts.
    Known(Arc<[Pool]>),
    /// The agent has been away for longer than a restart takes.
    Lapsed,
}

impl Offer {
    pub(crate) fn pools(&self) -> &[Pool] {
        match self {
            Self::Known(pools) => pools,
            Self::Awaited | Self::Lapsed => &[],
        }
    }

    pub(crate) fn units(&self) -> impl Iterator<Item = (&Pool, &Unit)> {
        self.pools().iter().flat_map(|pool| pool.units.iter().map(move |unit| (pool, unit)))
    }

    pub(crate) fn find(&self, id: &str) -> Option<(&Pool, &Unit)> {
        self.units().find(|(_, unit)| unit.id == id)
    }
}

pub(crate) struct Driver {
    /// Also the name of the node's one DRA pool: a unit keeps its name when it changes pools,
    /// so the scheduler cannot hand it out under two.
    pub node: String,
    pub cluster: Cluster,
    pub files: Files,
    pub agent: watch::Sender<Option<Client>>,
    pub offer: watch::Sender<Offer>,
    pub wants_reports: watch::Sender<bool>,
    pub slices: Mirror<ResourceSlice>,
    pub claims: Mirror<Claim>,
    /// `Ok` once the slices have been brought in line with the offer.
    pub published: watch::Sender<Result<(), String>>,
    /// Why the kubelet turned the driver down.
    pub refusal: watch::Sender<Option<String>>,
}

impl Driver {
    pub(crate) fn new(node: String, cluster: Cluster, files: Files) -> Self {
        Self {
            node,
            cluster,
            files,
            agent: watch::Sender::default(),
            offer: watch::Sender::default(),
            wants_reports: watch::Sender::default(),
            slices: Mirror::new(),
            claims: Mirror::new(),
            published: watch::Sender::new(Err("pcie-dra has not reached the API server yet".to_owned())),
            refusal: watch::Sender::default(),
        }
    }
}

/// Wakes the receivers only if the value is news, and says whether it is.
pub(crate) fn update<T: PartialEq>(cell: &watch::Sender<T>, value: T) -> bool {
    cell.send_if_modified(|old| std::mem::replace(old, value) != *old)
}
