//! What the inventory and the records say of a function, taken together.

use std::sync::Arc;

use pcie_vfio::{Address, Function, LinkType};

use super::{ResetPlan, function_of};
use crate::model::*;

#[derive(Clone, Copy)]
pub(crate) struct Host<'a> {
    pub(crate) inventory: &'a Inventory,
    pub(crate) records: &'a Records,
}

/// A function that must be as it was seen, and unused.
#[derive(Debug, Clone)]
pub(crate) struct ExpectedIdle {
    pub(crate) function: Arc<Function>,
    /// The `enable` count at which it is closed.
    pub(crate) count: u32,
    /// Its use by the host does not count.
    pub(crate) forced: bool,
}

/// How to put a function back as it was found.
#[derive(Debug, Clone)]
pub(crate) struct Restore {
    pub(crate) address: Address,
    pub(crate) original: OriginalBinding,
    /// Its driver will only bind while the override names it.
    pub(crate) pin: bool,
}

impl<'a> Host<'a> {
    /// The `enable` count at which a function on VFIO is closed.
    pub(crate) fn idle_count(self, function: &Function) -> u32 {
        let leaked = self.records.functions.get(&function.address).and_then(|record| record.leaked.as_ref());
        leaked.filter(|(boot, _)| *boot == self.inventory.boot).map_or(0, |(_, count)| *count)
    }

    /// Of a VF or a mediated device.
    pub(crate) fn parent_of(self, subject: Subject) -> Option<Subject> {
        let function = self.inventory.functions.get(&function_of(subject.id())?)?;
        function.parent().map(Subject::from).or_else(|| Some((&function.slice.as_ref()?.parent).into()))
    }

    pub(crate) fn expect_idle(self, addresses: impl IntoIterator<Item = Address>) -> Vec<ExpectedIdle> {
        let idle =
            |function: Arc<_>| ExpectedIdle { count: self.idle_count(&function), function, forced: false };
        self.inventory.present(addresses).into_iter().map(idle).collect()
    }

    /// Going by the last scan.
    pub(crate) fn looks_open(self, mut addresses: impl Iterator<Item = Address>) -> bool {
        let open = |it: &Arc<Function>| it.enabled > 0 && it.on_vfio() && it.enabled > self.idle_count(it);
        addresses.any(|address| self.inventory.functions.get(&address).is_some_and(open))
    }

    /// Whether it is a VF that the agent has just made, and that has had neither a driver nor settings.
    pub(crate) fn is_new_vf(self, function: &Function) -> bool {
        function.vf.and_then(|vf| self.records.pfs.get(&vf.parent)).is_some_and(|pf| pf.autoprobe.is_some())
    }

    /// A VF that has never had an interface has its PF's, and InfiniBand without IPoIB shows only in the class.
    pub(crate) fn link_type(self, function: &Function) -> Option<LinkType> {
        let seen = |address| self.records.functions.get(&address)?.link_type;
        (seen(function.address).or_else(|| seen(function.vf?.parent)))
            .or(function.class.is_infiniband().then_some(LinkType::Infiniband))
    }

    /// Whether the host uses it, or did.
    pub(crate) fn is_used(self, function: &Function) -> bool {
        !self.inventory.uses_of(function.address).is_empty() || self.past_use(function).is_some()
    }

    /// None without an undo record.
    pub(crate) fn undo_plan(self, function: &Function) -> Option<Restore> {
        let original = self.records.functions.get(&function.address)?.original.clone()?;
        let pin = function.vf.and_then(|vf| self.inventory.pf(vf.parent)).is_some_and(|pf| !pf.autoprobe)
            || (original.driver_override.is_some() && original.driver_override != original.driver);
        Some(Restore { address: function.address, original, pin })
    }

    /// The stored words of a quarantine at any of these functions.
    pub(crate) fn quarantine_reason(self, addresses: impl IntoIterator<Item = Address>) -> Option<String> {
        addresses.into_iter().find_map(|address| self.records.functions.get(&address)?.quarantine.clone())
    }

    /// Where in `owed_releases` the hardware is that is at this address now.
    pub(crate) fn owed_release(self, address: Address) -> Option<usize> {
        let record = self.records.functions.get(&address).filter(|_| self.inventory.has(address))?;
        self.records.node.owed_releases.iter().position(|owed| owed.fingerprint.is(&record.fingerprint))
    }

    /// The fullest reset that the unit can have.
    pub(crate) fn best_reset(self, unit: &UnitRecord) -> ResetPlan {
        unit.assignment.kind().reset_plan(
            self,
            &self.inventory.present(unit.addresses()),
            ResetPolicy::Required,
        )
    }

    /// A function of the unit that no reset reaches.
    pub(crate) fn lacks_reset(self, unit: &UnitRecord) -> Option<Address> {
        let lacks_own = |it: &Arc<Function>| !it.can_reset || it.slice.is_some();
        let address =
            unit.addresses().find(|address| self.inventory.functions.get(address).is_some_and(lacks_own))?;
        (!matches!(self.best_reset(unit), ResetPlan::Bus(_) | ResetPlan::Remake(_))).then_some(address)
    }

    pub(crate) fn is_forced(self, address: Address) -> bool {
        let both = self.records.node.forced.get(&address).zip(self.records.functions.get(&address));
        both.is_some_and(|(first, record)| first.matches(&record.fingerprint))
    }

    /// How the host uses it or did. Nothing that `force` skips, if it is forced.
    pub(crate) fn use_of(self, function: &Function, unbinding: bool) -> Option<HostUse> {
        let forced = self.is_forced(function.address);
        let uses = self.inventory.uses_of(function.address).iter();
        let counts = |used: &&HostUse| {
            (unbinding || !used.only_matters_to_unbind()) && (!forced || used.blocks_unbind())
        };
        let live = uses.filter(counts).min_by_key(|used| !used.blocks_unbind());
        live.cloned().or_else(|| self.past_use(function).filter(|_| !forced))
    }

    pub(crate) fn past_use(self, function: &Function) -> Option<HostUse> {
        let (node, record) = (&self.records.node, self.records.functions.get(&function.address)?);
        let moved = |(was, _): &&(Fingerprint, String)| was.could_be(&record.fingerprint);
        let displaced = || {
            node.displaced.iter().find(moved).map(|(was, used)| HostUse::Displaced(was.address, used.clone()))
        };
        // VFs do not outlive a boot, so what the host does with them shows without a record.
        let at_risk = (function.class.is_network() || function.class.is_storage()) && function.vf.is_none();
        let lost = (node.memory_lost && at_risk).then_some(HostUse::RecordsLost);
        record.used.clone().map(HostUse::Remembered).or_else(displaced).or(lost)
    }

    /// The refusal of `primary` because of how the function at `address` is used.
    pub(crate) fn in_use(self, primary: Address, address: Address, used: HostUse) -> Refusal {
        let group =
            self.inventory.functions.get(&address).and_then(|it| it.group).filter(|_| address != primary);
        let (is_pf, listed_in_force) =
            (self.inventory.pf(address).is_some(), self.records.node.forced.contains_key(&address));
        Refusal::InUse { address, group, used, is_pf, listed_in_force }
    }
}
