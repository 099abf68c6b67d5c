//! The changes that are made to the record of a lease.

use super::World;
use crate::model::{EventKind, Lease, Stage, Tenant, Tenure, Wear};
use pcie_vfio::Address;
use std::sync::Arc;

impl World {
    pub(super) fn edit_lease(&mut self, id: Address, change: impl FnOnce(&mut Lease)) {
        self.state.units.edit(id, |unit| {
            if let Some(lease) = &mut unit.lease {
                change(lease);
            }
        });
    }

    pub(super) fn begin_lease(&mut self, id: Address, resource: &str, tenant: &Tenant, adopted: bool) {
        let lease = Lease {
            tenant: tenant.clone(),
            resource: resource.into(),
            since: self.wall,
            stage: Stage::Held,
            adopted,
            started: adopted,
            prepared: None,
            together: Vec::new(),
            chores: Vec::new(),
        };
        self.state.units.edit(id, |unit| {
            unit.offered |= unit.home.is_pool(resource, tenant.serve());
            (unit.lease, unit.inherited) = (Some(Box::new(lease)), false);
        });
        let now = self.now;
        let live = self.live(id);
        (live.changed, live.dropped) = (now, None);
        live.strangers.retain(|(process, _)| !process.pod.as_ref().is_some_and(|pod| tenant.has_pod(pod)));
        let how = if adopted { "is found to be held by" } else { "is leased to" };
        self.tell(EventKind::Lease, id, format!("{id} {how} {tenant}"));
    }

    pub(super) fn end_lease(&mut self, id: Address, wear: Wear) {
        let Some(unit) = self.state.units.get(&id).map(Arc::clone) else { return };
        let Some(lease) = &unit.lease else { return };
        self.state.units.edit(id, |unit| (unit.lease, unit.wear) = (None, wear));
        self.state.functions.edit(id, |record| {
            if let Some(settings) = &mut record.configured {
                settings.stale = true;
            }
        });
        let now = self.now;
        let live = self.live(id);
        (live.changed, live.dropped, live.waiting) = (now, None, None);
        // A claim that has been unprepared stays allocated for a moment, and that is no tenure.
        if lease.started || lease.tenant.claim.is_none() {
            self.state.add_history(Tenure {
                resource: Some(lease.resource.clone()),
                addresses: unit.addresses().collect(),
                tenant: Some(lease.tenant.clone()),
                process: None,
                since: lease.since,
                until: self.wall,
                chores: lease.chores.clone(),
            });
        }
        self.tell(EventKind::Released, id, format!("{id} is released from {}", lease.tenant));
    }

    pub(super) fn quarantine(&mut self, address: Address, why: String) {
        self.tell(EventKind::Quarantined, address, format!("{address} is quarantined: {why}"));
        self.state.functions.edit(address, |record| record.quarantine = Some(why));
    }
}
