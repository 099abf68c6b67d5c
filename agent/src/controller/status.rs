//! How things stand after a pass.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::device::{Grant, Readiness};
use crate::model::{Problem, Reason, Records, Serve, Step, UnitId, UnitRecord};

#[derive(Debug, Clone, Default)]
pub(crate) struct NodeStatus {
    pub(crate) steps: Vec<Step>,
    pub(crate) problems: Vec<Problem>,
    pub(crate) units: BTreeMap<UnitId, UnitStatus>,
    pub(crate) wants_reports: BTreeSet<Serve>,
}

impl NodeStatus {
    pub(crate) fn units_in<'a>(
        &'a self,
        records: &'a Records,
    ) -> impl Iterator<Item = (UnitId, &'a UnitRecord, &'a UnitStatus)> {
        self.units.iter().filter_map(|(id, status)| Some((*id, &**records.units.get(id)?, status)))
    }

    /// Whether work that the config asks for goes on without waiting for anyone.
    pub(crate) fn running(&self) -> bool {
        self.steps.iter().any(|step| step.is_from_config() && step.waiting_for.is_none())
    }
}

#[derive(Debug, Clone)]
pub(crate) struct UnitStatus {
    pub(crate) state: UnitState,
    pub(crate) readiness: Readiness,
    pub(crate) unhealthy: Option<Reason>,
    /// None while it has no nodes that are its own.
    pub(crate) grant: Option<Arc<Grant>>,
}

/// The one word that agentctl shows for a unit. `health` has the diagram.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub(crate) enum UnitState {
    Pending,
    Bound,
    Free,
    Leased,
    Open,
    Releasing,
    Erasing,
    Withdrawing,
    Cordoned,
    Quarantined,
    Stuck,
    Missing,
}
