//! A VF's MAC, VLAN and the like, and those of its interface: as its rule names them, and else as they were before
//! the last holder.
//!
//! ```text
//!          ┌─ a lease ends ──────────────────▶ Dirty ───┐
//! Applied ─┤                                            ├─ written once it is free ─▶ Applied
//!          └─ it is new, or its rule changes ▶ Differs ─┤      │ it has an RDMA device, and a new address
//!                                                       ▼      └─▶ NeedsRebind ─▶ Applied
//!                                the driver refuses: Failed
//! ```
//!
//! While a VF is `Applied` and free, its record follows what is seen of it, so a change by hand stays.

use std::collections::BTreeMap;

use pcie_vfio::{Address, Function, LinkSettings, VfSettings};

use super::Context;
use super::lease::Leases;
use super::pf::Pfs;
use super::vf_rule::{self, Wanted};
use super::vf_users::user;
use crate::device::Readiness;
use crate::job::{Job, JobKind, JobOutput, JobResult, VfChange, VfResult};
use crate::model::{Cause, Configured, JobError, Reason, Step, StepKind, Wait};

#[derive(Debug, Clone, Copy, PartialEq)]
enum VfState {
    Applied,
    /// It is to be put right when nobody has it, and nobody waits for that.
    Dirty,
    Differs,
    NeedsRebind,
    /// One on the wrong VLAN must not be offered.
    Failed,
}

#[derive(Debug, Clone, Copy, Default)]
struct Conditions {
    failed: bool,
    lacks_rule: bool,
    disturbed: bool,
    needs_rebind: bool,
}

impl VfState {
    fn of(now: Conditions) -> Self {
        match now {
            Conditions { failed: true, .. } => Self::Failed,
            Conditions { lacks_rule: true, .. } => Self::Differs,
            Conditions { disturbed: true, .. } => Self::Dirty,
            Conditions { needs_rebind: true, .. } => Self::NeedsRebind,
            _ => Self::Applied,
        }
    }
}

/// Why each VF that is `Failed` is.
#[derive(Clone, Default)]
pub(crate) struct VfConfigs(BTreeMap<Address, JobError>);

impl VfConfigs {
    pub(crate) fn fault(&self, vf: Address) -> Option<Readiness> {
        let error = self.0.get(&vf)?;
        let why = Reason::VfSettings(error.clone().into());
        Some(if error.is_unstored() { Readiness::Repairing(why) } else { Readiness::Broken(why) })
    }

    /// Of a VF that has been made anew.
    pub(crate) fn forget(&mut self, vf: Address) {
        self.0.remove(&vf);
    }

    pub(crate) fn step(&self, cx: &mut Context<'_>, pfs: &Pfs, leases: &Leases) {
        for (pf, vfs) in cx.inventory.functions.values().filter_map(|it| Some((it, &it.pf.as_ref()?.vfs))) {
            let rules = cx.desired.rules_of_pf(pf.address);
            let rule = if let [rule] = rules { Some(&**rule) } else { None };
            rule.inspect(|rule| vf_rule::check(cx, rule, pf.address));
            if pfs.draining(pf.address).is_some() || cx.busy([pf.address]).is_some() {
                continue;
            }
            // Its rule is contested, may be misspelt, or is gone and its VFs are soon to follow.
            let as_it_is = rule.is_none() && (!rules.is_empty() || cx.records.pfs.contains_key(&pf.address));
            let mut changes = Vec::new();
            for function in cx.inventory.present(vfs.iter().copied()) {
                let named = rule.zip(function.vf).map(|(rule, vf)| vf_rule::wanted(cx, rule, pf, vf));
                changes.extend(self.step_vf(
                    cx,
                    &function,
                    (!as_it_is).then(|| named.unwrap_or_default()),
                    leases,
                ));
            }
            let indexes = changes.iter().map(|vf| vf.index).collect();
            let step = Step::new(pf.address, StepKind::ConfigureVfs(pf.address, indexes));
            if !changes.is_empty() && !cx.backs_off(&step) {
                changes.iter().for_each(|change| prepare(cx, change));
                let touches =
                    Vec::from_iter([pf.address].into_iter().chain(changes.iter().map(|vf| vf.address)));
                cx.start(Job::new(step, JobKind::ConfigureVfs(changes), touches));
            }
        }
    }

    /// With no `wanted`, it keeps what its rule last named.
    fn step_vf(
        &self,
        cx: &mut Context<'_>,
        function: &Function,
        wanted: Option<Wanted>,
        leases: &Leases,
    ) -> Option<VfChange> {
        let (address, vf) = (function.address, function.vf?);
        let mut record = current_record(cx, function)?;
        let wanted =
            wanted.unwrap_or_else(|| Wanted { settings: record.settings.clone(), link: record.link.clone() });
        let port = cx.inventory.port(address).map(|port| &port.settings);
        let unit = cx.unit_at(address);
        let pooled =
            unit.as_ref().is_some_and(|(_, unit)| unit.pool().is_some()) && function.class.is_network();
        let for_pods = cx.desired.for_pods.contains(&address);
        let named = !record.settings.is_empty() || !record.link.is_empty() || wanted != Wanted::default();
        if !(named || pooled || for_pods || record.for_pods || record.stale) {
            cx.records.functions.edit(address, |own| own.configured = None);
            return None;
        } else if cx.busy([address]).is_some() {
            return None;
        }
        let failed = self.0.contains_key(&address);
        let new = (record.settings.is_empty() && (record.original.is_empty() || !wanted.settings.is_empty()))
            || (port.is_some()
                && record.link.is_empty()
                && (record.original_link.is_empty() || !wanted.link.is_empty()));
        let user = user(cx, function, leases, new);
        let shown = cx.inventory.vf_settings.get(&address).cloned().unwrap_or_default();
        if user.is_none() && !record.stale {
            follow(&mut record, &shown, port, unit.as_ref().is_some_and(|(_, unit)| unit.lease.is_some()));
        }
        let (settings, link) = target(&record, &wanted);
        let lacks_link = port.is_some_and(|port| !link.lacking_in(port).is_empty());
        let done = Configured {
            link: if port.is_some() { wanted.link } else { record.link.only(&wanted.link) },
            settings: wanted.settings,
            stale: false,
            for_pods,
            ..record.clone()
        };
        let announce = port.is_some() && for_pods != record.for_pods;
        let state = VfState::of(Conditions {
            failed,
            lacks_rule: (done.settings != record.settings && !settings.lacking_in(&shown).is_empty())
                || (done.link != record.link && lacks_link),
            // A new interface, as after an unbind, has the driver's MTU.
            disturbed: record.stale || announce || (for_pods && lacks_link),
            needs_rebind: record.needs_rebind && cx.inventory.has_rdma(address),
        });
        let in_force = record.settings.clone();
        let settled = matches!(state, VfState::Applied | VfState::NeedsRebind);
        let stored = if settled {
            Configured { needs_rebind: state == VfState::NeedsRebind, ..done.clone() }
        } else {
            record
        };
        cx.records.functions.edit(address, |own| own.configured = Some(stored.into()));
        if let (false, Some(Wait::Report(serve))) = (state == VfState::Applied, &user) {
            cx.out.status.wants_reports.insert(*serve);
        }
        match (state, user) {
            (VfState::Applied, _) | (VfState::Dirty, Some(_)) => {}
            (VfState::NeedsRebind, user) => rebind(cx, address, user),
            // No container starts on it meanwhile, and a CNI plugin may have run. So it gets only what its rule adds.
            (VfState::Failed, Some(Wait::Report(_) | Wait::Holders(_)))
                if !cx.host().looks_open([address].into_iter()) =>
            {
                let (settings, link) = (done.settings.lacking_in(&in_force), LinkSettings::default());
                let done = Configured { stale: true, ..done };
                return Some(VfChange {
                    address,
                    unit: None,
                    index: vf.index,
                    settings,
                    link,
                    announce: false,
                    done,
                });
            }
            (_, Some(wait)) => {
                cx.wait(Step::new(address, StepKind::ConfigureVfs(vf.parent, vec![vf.index])), wait)
            }
            (_, None) => {
                let readdressed = VfSettings { mac: settings.mac, guid: settings.guid, ..Default::default() };
                let needs_rebind = done.needs_rebind
                    || (cx.inventory.has_rdma(address) && !readdressed.lacking_in(&shown).is_empty());
                let (unit, done) = (unit.map(|(id, _)| id), Configured { needs_rebind, ..done });
                return Some(VfChange { address, unit, index: vf.index, settings, link, announce, done });
            }
        }
        None
    }

    /// Such a VF must no more be offered than one whose driver has refused.
    pub(crate) fn on_unstored(&mut self, vfs: &[VfChange]) {
        self.0.extend(vfs.iter().map(|vf| (vf.address, JobError::Failed(Cause::NotStored))));
    }

    /// Turns the result for each VF into one for the job.
    pub(crate) fn on_job_done(
        &mut self,
        cx: &mut Context<'_>,
        vfs: &[VfChange],
        results: Vec<VfResult>,
    ) -> JobResult {
        let mut outcome =
            Ok(if results.contains(&VfResult::Written) { JobOutput::Changed } else { JobOutput::Unchanged });
        for (VfChange { address, done, .. }, result) in vfs.iter().zip(results) {
            match result {
                VfResult::Failed(cause) => {
                    self.0.insert(*address, JobError::Failed(cause.clone()));
                    outcome = outcome.and(Err(JobError::Failed(cause)));
                }
                VfResult::Left => {}
                VfResult::Right | VfResult::Written => {
                    cx.records
                        .functions
                        .edit(*address, |record| record.configured = Some(done.clone().into()));
                    self.0.remove(address);
                }
            }
        }
        outcome
    }
}

/// A blank one if the VF has been made since the last was stored.
fn current_record(cx: &Context<'_>, function: &Function) -> Option<Configured> {
    let (boot, incarnation) = (cx.boot(), function.incarnation);
    let known = cx.records.functions.get(&function.address)?.configured.as_deref();
    let known = known.filter(|it| it.boot == boot && it.incarnation == incarnation).cloned();
    Some(known.unwrap_or(Configured { boot, incarnation, ..Configured::default() }))
}

/// Takes what is seen of a VF that nobody has changed for its original settings, apart from what its rule has set.
fn follow(record: &mut Configured, shown: &VfSettings, port: Option<&LinkSettings>, leased: bool) {
    record.original = record.original.only(&record.settings).or(shown).or(&record.original);
    let Some(port) = port else { return };
    // With a lease from before the boot this is the only look at it, and udev may not have named it yet.
    let (name, mac) = (port.name.clone().filter(|_| !leased), port.mac.filter(|_| !leased));
    let seen = LinkSettings { name, mac, up: None, ..port.clone() };
    record.original_link = record.original_link.only(&record.link).or(&seen);
}

/// What is wanted, and the original of whatever else a holder or an earlier rule may have changed.
fn target(record: &Configured, wanted: &Wanted) -> (VfSettings, LinkSettings) {
    if !record.stale {
        let (settings, link) =
            (record.original.only(&record.settings), record.original_link.only(&record.link));
        return (wanted.settings.or(&settings), wanted.link.or(&link));
    }
    // A driver refuses any other address than the one that its PF enforces, and takes up a new one by itself.
    let mac = record.original_link.mac.filter(|_| wanted.settings.mac == record.settings.mac);
    let original_link = LinkSettings {
        mac: mac.map(|own| wanted.settings.mac.unwrap_or(own)),
        ..record.original_link.clone()
    };
    (wanted.settings.or(&record.original), wanted.link.or(&original_link))
}

/// Stores what must be known if the job is cut short.
fn prepare(cx: &mut Context<'_>, change: &VfChange) {
    cx.records.functions.edit(change.address, |record| {
        let Some(own) = &mut record.configured else { return };
        // With no holder since, these two are udev's to change, and a second try must not take them back.
        if !own.stale {
            (own.original_link.name, own.original_link.mac) = (None, None);
        }
        (own.stale, own.needs_rebind) = (true, change.done.needs_rebind);
    });
}

/// An RDMA device reads its address only when its driver binds.
fn rebind(cx: &mut Context<'_>, address: Address, user: Option<Wait>) {
    let step = Step::new(address, StepKind::Rebind);
    if let Some(wait) = user {
        cx.wait(step, wait);
    } else if !cx.backs_off(&step) {
        let job = Job::new(step, JobKind::Rebind(cx.prepare_rebind(address)), [address]);
        cx.start(Job { idle: cx.host().expect_idle([address]), ..job });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn transitions() {
        let right = Conditions::default();
        for (conditions, state) in [
            (right, VfState::Applied),
            (Conditions { disturbed: true, ..right }, VfState::Dirty),
            (Conditions { disturbed: true, lacks_rule: true, ..right }, VfState::Differs),
            (Conditions { disturbed: true, needs_rebind: true, ..right }, VfState::Dirty),
            (Conditions { needs_rebind: true, ..right }, VfState::NeedsRebind),
            (Conditions { failed: true, lacks_rule: true, ..right }, VfState::Failed),
        ] {
            assert_eq!(VfState::of(conditions), state, "{conditions:?}");
        }
    }

    #[test]
    fn the_original_of_a_named_setting_is_kept_until_no_rule_names_it() {
        let set = |vlan, trust| VfSettings { vlan, trust, ..VfSettings::default() };
        let (settings, original) = (set(Some(5), None), set(Some(0), Some(false)));
        let mut record = Configured { settings, original, ..Configured::default() };
        follow(&mut record, &set(Some(5), Some(true)), None, false);
        assert_eq!(target(&record, &Wanted::default()).0, set(Some(0), None));
        record.stale = true;
        let wanted = Wanted { settings: record.settings.clone(), ..Wanted::default() };
        assert_eq!(target(&record, &wanted).0, set(Some(5), Some(true)));
    }
}
