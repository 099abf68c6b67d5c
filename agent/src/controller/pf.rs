//! The number of VFs on each PF.
//!
//! ```text
//!          the count is wrong                 no VF is a unit or in use        the job ends
//! Steady ─────────────────────▶ Draining ────────────────────────▶ Resizing ───────────▶ AutoprobeOff
//!   ▲    │                       ▲                                    │ error                 │
//!   │    ├▶ WaitingForBoot ──────┤ (`resize = "next-boot"`)           ▼                       │
//!   │    ├▶ HoldingOff ──────────┤ (someone else changed it)        Failed ─▶ Draining        │
//!   │    └▶ WaitingForDriver ────┘                                                            │
//!   └──────────────────────── each new VF has its driver, and autoprobe is back ──────────────┘
//! ```
//!
//! The state is worked out anew in each round. Any job at the PF counts as `Resizing`. "next-boot" is the default for
//! a PF that the host uses.
//!
//! While a PF is `Draining`, the planner gives each unit of its VFs `Removal::Resize`. All turn unhealthy at once, a
//! held one keeps its lease, and `drain` says when each can be removed. With the last one gone, `obstacle`
//! finds nothing and the job starts. The VFs are not given back first, since they are about to be destroyed.

use std::collections::{BTreeMap, BTreeSet};

use pcie_vfio::{Address, Pf};

use super::Context;
use super::hold_off::HoldOffs;
use super::jobs::Attempt;
use super::nvme_vfs::NvmeVfs;
use super::pf_link::PfLinks;
use super::vf_users::{held_whole, obstacle};
use crate::device::holds_data;
use crate::job::{Job, JobKind, PfShare};
use crate::model::{
    Fingerprint, Issue, PfRecord, Removal, Resize, SliceRecord, Step, StepKind, UnitRecord, Wait,
};

#[derive(Debug, Clone, Copy, PartialEq)]
enum PfState {
    Steady,
    WaitingForBoot,
    HoldingOff,
    WaitingForDriver,
    Draining,
    Resizing,
    AutoprobeOff,
    Failed { retries: bool },
}

#[derive(Debug, Default)]
struct Conditions {
    busy: bool,
    count_is_wrong: bool,
    autoprobe_is_held: bool,
    needs_boot: bool,
    attempt: Attempt,
    holding_off: bool,
    unbound: bool,
}

impl PfState {
    fn of(now: &Conditions) -> Self {
        match *now {
            Conditions { busy: true, .. } => Self::Resizing,
            Conditions { count_is_wrong: false, autoprobe_is_held: true, .. } => Self::AutoprobeOff,
            Conditions { count_is_wrong: false, .. } => Self::Steady,
            Conditions { needs_boot: true, .. } => Self::WaitingForBoot,
            Conditions { attempt: Attempt::Failed { retries, .. }, .. } => Self::Failed { retries },
            Conditions { holding_off: true, .. } => Self::HoldingOff,
            Conditions { unbound: true, .. } => Self::WaitingForDriver,
            _ => Self::Draining,
        }
    }
}

/// The count that a PF is to have.
#[derive(Clone, Copy)]
enum Target {
    Rule(u16),
    /// No rule names it any more.
    Original(u16),
}

#[derive(Clone, Default)]
pub(crate) struct Pfs {
    /// With the count that each is to have.
    states: BTreeMap<Address, (PfState, u16)>,
    hold_offs: HoldOffs,
    links: PfLinks,
    pub(crate) nvme: NvmeVfs,
}

impl Pfs {
    /// Why its VFs must all become free, if they must.
    pub(crate) fn draining(&self, pf: Address) -> Option<Removal> {
        let resize =
            matches!(self.states.get(&pf), Some((PfState::Draining, _))).then_some(Removal::Resize(pf));
        resize.or(self.links.is_draining(pf).then_some(Removal::Link(pf)))
    }

    /// Whether its VFs may become units: they are all there, and are not about to go or to come online.
    pub(crate) fn vfs_are_ready(&self, cx: &Context<'_>, pf: Address) -> bool {
        let is_resizing = cx.jobs.at(pf).is_some_and(|job| matches!(job.kind, JobKind::SetVfs(..)));
        !is_resizing && self.draining(pf).is_none() && !self.nvme.is_at_work(cx, pf)
    }

    /// How many VFs it is about to have, if the agent is about to make any.
    pub(crate) fn expected_vfs(&self, pf: Address) -> u16 {
        use PfState::*;
        match self.states.get(&pf) {
            Some((HoldingOff | WaitingForDriver | Draining | Resizing | Failed { retries: true }, count)) => {
                *count
            }
            _ => 0,
        }
    }

    pub(crate) fn on_apply(&mut self) {
        self.hold_offs.expire_all();
        self.links.on_apply();
    }

    pub(crate) fn step(&mut self, cx: &mut Context<'_>) {
        // First, since some drivers make no VFs while the interface is down.
        self.links.step(cx);
        self.nvme.step(cx);
        self.states.clear();
        for address in BTreeSet::from_iter(cx.desired.pfs.keys().chain(cx.records.pfs.keys()).copied()) {
            let seen = cx.records.functions.get(&address).map(|record| record.fingerprint.clone());
            let present = cx.inventory.pf(address).zip(seen);
            let keep = |record: &PfRecord| match &present {
                Some((_, seen)) => record.fingerprint.matches(seen),
                None => cx.config.unknown || cx.config.sriov.iter().any(|rule| rule.id == record.rule_id),
            };
            cx.records.pfs.retain(|at, record| *at != address || keep(record));
            if let Some((pf, seen)) = present
                && let Some(target) = target(cx, pf, seen)
            {
                let state = self.step_pf(cx, address, pf, target);
                self.states.insert(address, state);
            }
        }
    }

    fn step_pf(&mut self, cx: &mut Context<'_>, address: Address, pf: &Pf, target: Target) -> (PfState, u16) {
        let (function, actual, boot) = (&cx.inventory.functions[&address], pf.count(), cx.boot());
        let (has_rule, wanted) = match target {
            Target::Rule(count) => (true, count),
            Target::Original(count) => (false, count),
        };
        cx.records.pfs.edit(address, |record| drop(record.autoprobe.take_if(|(at, _)| *at != boot)));
        let record = cx.records.pfs[&address].clone();
        let applied = record.applied.as_ref().map(|(_, count)| *count);
        let applied_now = record.applied.as_ref().is_some_and(|(at, _)| *at == boot);
        let used = cx.host().is_used(function);
        let only_at_boot = Resize::waits_for_boot(record.resize, used);
        // After a reboot, the old count is made again if the new one would drop a leased VF.
        let count_for_leases = applied.filter(|_| {
            actual == 0 && (!only_at_boot || !has_rule) && has_lease_at_or_above(cx, address, wanted)
        });
        let wanted = count_for_leases.unwrap_or(wanted);
        // What a boot has left on a PF without a rule is as it was found.
        let as_found = !has_rule && count_for_leases.is_none() && applied.is_some() && !applied_now;
        let (restores_count, step) =
            (applied == Some(wanted), Step::new(address, StepKind::SetVfs(actual, wanted)));
        let (busy, count_is_wrong) = (cx.busy([address]).is_some(), actual != wanted && !as_found);
        let changed_by_others =
            count_is_wrong && !busy && restores_count && applied_now && record.autoprobe.is_none();
        if changed_by_others && cx.jobs.failing_since(&step).is_none() {
            self.hold_offs.begin(address, cx.now);
        }
        let state = PfState::of(&Conditions {
            busy,
            count_is_wrong,
            autoprobe_is_held: record.autoprobe.is_some(),
            needs_boot: only_at_boot && !restores_count && !cx.records.node.config_from_boot,
            attempt: cx.attempt(&step),
            holding_off: self.hold_offs.holds(cx, address),
            unbound: function.driver.is_none() || (wanted > 0 && self.nvme.is_unread(address)),
        });
        match state {
            PfState::Steady | PfState::AutoprobeOff => {
                self.hold_offs.end(address);
                cx.jobs.clear_failure(&step);
                if has_rule || count_for_leases.is_some() {
                    cx.records.pfs.edit(address, |record| record.applied = Some((boot, actual)));
                } else if state == PfState::Steady {
                    forget(cx, address);
                }
            }
            PfState::WaitingForBoot => cx.wait(step, Wait::NextBoot),
            PfState::HoldingOff => cx.wait(step, Wait::AfterResize),
            PfState::WaitingForDriver => cx.wait(step, Wait::PfDriver(address)),
            PfState::Draining | PfState::Failed { .. } if !cx.backs_off(&step) => {
                match obstacle(cx, pf).or_else(|| held_whole(cx, address).filter(|_| pf.needs_script)) {
                    Some(wait) => cx.wait(step, wait),
                    None => {
                        let kept = self.nvme.secondaries(address).filter(|it| it.pf_keeps_too_much(wanted));
                        let found = record.found_share.or(kept.map(|it| it.kept_by_pf));
                        cx.records.pfs.edit(address, |record| record.found_share = found);
                        let as_found = wanted == 0 || (!has_rule && count_for_leases.is_none());
                        let resources = if as_found { record.found_share } else { kept.map(|_| [0, 0]) };
                        let reset = function.can_reset && !used;
                        resize(
                            cx,
                            step,
                            address,
                            pf,
                            wanted,
                            resources.map(|it| PfShare { resources: it, reset }),
                        )
                    }
                }
            }
            PfState::Draining | PfState::Failed { .. } | PfState::Resizing => {}
        }
        (state, wanted)
    }
}

/// Keeps the PF's record in step with its rule. None if the PF is to be left alone.
fn target(cx: &mut Context<'_>, pf: &Pf, seen: Fingerprint) -> Option<Target> {
    let (address, known) = (seen.address, cx.records.pfs.get(&seen.address).cloned());
    let as_it_was = known.as_ref().and_then(|record| Some(Target::Rule(record.applied.as_ref()?.1)));
    let rules = cx.desired.rules_of_pf(address);
    let issue = match rules {
        [] if cx.desired.unmatched_sriov.contains(&known.as_ref()?.rule_id) => return as_it_was,
        [] => return Some(Target::Original(known?.found_vfs)),
        [rule] if rule.vfs > Some(pf.max_vfs) => Issue::TooManyVfs { wanted: rule.vfs?, max: pf.max_vfs },
        [rule] => {
            let (found_vfs, applied, autoprobe, found_share) = known
                .map_or((pf.count(), None, None, None), |it| {
                    (it.found_vfs, it.applied.clone(), it.autoprobe.clone(), it.found_share)
                });
            let (rule_id, resize) = (rule.id.clone(), rule.resize);
            let record =
                PfRecord { fingerprint: seen, rule_id, resize, found_vfs, applied, autoprobe, found_share };
            cx.records.pfs.put(address, record);
            return Some(Target::Rule(rule.vfs.unwrap_or(pf.max_vfs)));
        }
        _ => Issue::SriovConflict(rules.iter().map(|rule| rule.origin.clone()).collect()),
    };
    cx.problem(issue.at(address).of(Some(&rules[0].origin)));
    as_it_was
}

/// A drive that is yet to be erased counts as leased.
fn has_lease_at_or_above(cx: &Context<'_>, pf: Address, index: u16) -> bool {
    let on_a_vf = |it: &SliceRecord| it.card == pf.into() && it.slice.parent != it.card;
    let is_needed = |unit: &UnitRecord| unit.lease.is_some() || holds_data(cx.host(), unit);
    cx.records.units.values().filter(|unit| is_needed(unit)).any(|unit| match unit.functions[0].vf {
        Some(vf) => vf.parent == pf && vf.index >= index,
        None => cx.records.slices.get(&unit.primary()).is_some_and(|record| on_a_vf(record)),
    })
}

/// VFs that someone else makes at these addresses later are not the agent's to give back.
fn forget(cx: &mut Context<'_>, pf: Address) {
    cx.records.pfs.remove(&pf);
    for (address, record) in cx.records.functions.clone().iter() {
        if record.fingerprint.vf.is_some_and(|vf| vf.parent == pf) && !cx.inventory.has(*address) {
            cx.records.functions.edit(*address, |record| (record.original, record.moving) = (None, false));
        }
    }
}

fn resize(cx: &mut Context<'_>, step: Step, address: Address, pf: &Pf, to: u16, share: Option<PfShare>) {
    let (boot, from) = (cx.boot(), pf.count());
    cx.records.pfs.edit(address, |record| {
        record.autoprobe.get_or_insert((boot.clone(), pf.autoprobe));
        // Whatever count a crash leaves is then known to be the agent's doing.
        record.applied = Some((boot, record.applied.as_ref().map_or(from, |(_, count)| *count)));
    });
    let job = Job::new(step, JobKind::SetVfs(pf.clone(), to, share), [&[address], &pf.vfs[..]].concat());
    cx.start(Job { idle: cx.host().expect_idle(pf.vfs.iter().copied()), ..job });
}

/// Autoprobe stays off until each new VF that is `for_vfio` has its override. Otherwise a host
/// driver, whose module the new VFs make udev load, would get to them first.
pub(crate) fn restore_autoprobe(cx: &mut Context<'_>, for_vfio: impl Fn(&Context<'_>, Address) -> bool) {
    for (address, record) in cx.records.pfs.clone().iter() {
        let (Some((_, autoprobe)), Some(pf)) = (record.autoprobe.clone(), cx.inventory.pf(*address)) else {
            continue;
        };
        if cx.busy(pf.vfs.iter().copied().chain([*address])).is_some() {
            continue;
        }
        let unbound = |vf: &Address| cx.inventory.functions.get(vf).is_some_and(|vf| vf.driver.is_none());
        let for_host = |vf: &Address| autoprobe && unbound(vf) && !for_vfio(cx, *vf);
        let reprobe = Vec::from_iter(pf.vfs.iter().copied().filter(for_host));
        let step = Step::new(*address, StepKind::RestoreAutoprobe);
        if pf.autoprobe == autoprobe && reprobe.is_empty() {
            cx.records.pfs.edit(*address, |record| record.autoprobe = None);
        } else if !cx.backs_off(&step) {
            cx.start(Job::new(step, JobKind::FinishVfs(autoprobe), [*address].into_iter().chain(reprobe)));
        }
    }
}

pub(crate) fn on_job_done(cx: &mut Context<'_>, job: &Job) {
    let boot = cx.boot();
    cx.records.pfs.edit(job.touches[0], |record| match job.kind {
        JobKind::SetVfs(_, to, _) => record.applied = Some((boot, to)),
        _ => record.autoprobe = None,
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Cause, JobError};

    #[test]
    fn transitions() {
        let right = Conditions::default;
        let wrong = || Conditions { count_is_wrong: true, ..right() };
        let failed = |retries| Attempt::Failed { error: JobError::Failed(Cause::NotStored), retries };
        for (conditions, state) in [
            (right(), PfState::Steady),
            (
                Conditions {
                    needs_boot: true,
                    attempt: failed(true),
                    holding_off: true,
                    unbound: true,
                    ..right()
                },
                PfState::Steady,
            ),
            (wrong(), PfState::Draining),
            (Conditions { needs_boot: true, attempt: failed(true), ..wrong() }, PfState::WaitingForBoot),
            (Conditions { holding_off: true, unbound: true, ..wrong() }, PfState::HoldingOff),
            (Conditions { unbound: true, ..wrong() }, PfState::WaitingForDriver),
            (Conditions { busy: true, needs_boot: true, ..wrong() }, PfState::Resizing),
            (Conditions { busy: true, autoprobe_is_held: true, ..right() }, PfState::Resizing),
            (
                Conditions { attempt: failed(false), autoprobe_is_held: true, holding_off: true, ..wrong() },
                PfState::Failed { retries: false },
            ),
            (Conditions { autoprobe_is_held: true, ..wrong() }, PfState::Draining),
            (Conditions { autoprobe_is_held: true, ..right() }, PfState::AutoprobeOff),
        ] {
            assert_eq!(PfState::of(&conditions), state, "{conditions:?}");
        }
    }
}
