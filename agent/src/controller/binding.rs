//! Moves whole IOMMU groups to VFIO, and back.
//!
//! ```text
//!        a rule wants it              undo record stored            no unit has it
//! host ─────────────────▶ SavingUndo ──────────────────▶ Binding ─▶ bound ────────▶ GivingBack ─▶ host
//!   ├─▶ Waiting (a passing open, a probe, a hold-off)       │                            │
//!   └─▶ Refused (the host uses it)                          ├─ error, undone ─▶ Failed   ▼ error
//!                                                           └─ the undo fails ─────▶ Quarantined
//! ```
//!
//! "host" and "bound" are what the inventory shows, and need no state here. While a job or a worker is at it, it is `Busy`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use pcie_vfio::{Address, Function};

use super::Context;
use super::hold_off::HoldOffs;
use super::jobs::Attempt;
use super::pf::Pfs;
use crate::desired::Verdict;
use crate::device::{Objection, Readiness, Restore, check_take, is_on_its_driver};
use crate::job::{Job, JobKind, JobOutput, JobResult, leaves_it_bound};
use crate::model::*;

/// A process that has had a disk open for this long is using it, and no longer just probing it.
const LASTING_OPEN: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum BindingState {
    Waiting(Wait),
    Refused(Refusal),
    SavingUndo,
    Binding,
    GivingBack,
    Failed { error: JobError, retries: bool },
    Quarantined(String),
    Busy,
}

#[derive(Clone, Default)]
struct Conditions {
    busy: bool,
    quarantine: Option<String>,
    objection: Option<Objection>,
    attempt: Attempt,
    holding_off: bool,
    undo_saved: bool,
    to_host: bool,
}

impl BindingState {
    /// `refusal` words a use that a job has found.
    fn of(now: Conditions, refusal: impl FnOnce(Address, HostUse) -> Refusal) -> Self {
        match now {
            Conditions { busy: true, .. } => Self::Busy,
            Conditions { quarantine: Some(why), .. } => Self::Quarantined(why),
            Conditions { objection: Some(Objection::Refused(refusal)), .. } => Self::Refused(*refusal),
            Conditions { objection: Some(Objection::Unidentified(at)), .. } => {
                Self::Waiting(Wait::Serial(at))
            }
            Conditions { attempt: Attempt::Refused(JobError::InUse(at, used)), to_host: false, .. } => {
                Self::Refused(refusal(at, used))
            }
            Conditions { attempt: Attempt::Delayed(error) | Attempt::Refused(error), .. } => {
                Self::Waiting(Wait::EndOfUse(error))
            }
            Conditions { attempt: Attempt::Failed { error, retries }, .. } => Self::Failed { error, retries },
            Conditions { to_host: true, .. } => Self::GivingBack,
            Conditions { holding_off: true, .. } => Self::Waiting(Wait::AfterUnbind),
            Conditions { undo_saved: false, .. } => Self::SavingUndo,
            _ => Self::Binding,
        }
    }

    /// Shows it in `status`, unless a job does.
    fn report(self, cx: &mut Context<'_>, step: Step, rule: Option<&Origin>) {
        let subject = step.subject;
        match self {
            Self::Waiting(wait) => cx.wait(step, wait),
            Self::Refused(refusal) => cx.problem(Issue::Refused(refusal).at(subject).of(rule)),
            Self::Failed { error, retries } => {
                cx.problem(Issue::Failed { step: step.into(), error, retries }.at(subject).of(rule))
            }
            Self::Quarantined(why) => cx.problem(Issue::Quarantined(why).at(subject)),
            Self::SavingUndo | Self::Binding | Self::GivingBack | Self::Busy => {}
        }
    }
}

#[derive(Clone, Default)]
pub(crate) struct Bindings {
    /// The units that were ready at the last pass.
    ready: BTreeSet<UnitId>,
    /// The functions that this pass has refused to take.
    refused: BTreeSet<Address>,
    hold_offs: HoldOffs,
    /// The units for which the kernel has been asked to find the host driver, since they were last ready.
    reprobed: BTreeSet<UnitId>,
    /// Drives that were taken with data on them, until the next `apply`.
    notices: BTreeMap<Address, Problem>,
}

impl Bindings {
    pub(crate) fn begin_round(&mut self, cx: &mut Context<'_>) {
        self.refused.clear();
        self.hold_offs.retain(|address| cx.desired.unit_of.contains_key(address));
        self.ready.retain(|id| cx.records.units.contains_key(id));
        cx.out.status.problems.extend(self.notices.values().cloned());
    }

    pub(crate) fn on_apply(&mut self) {
        self.hold_offs.expire_all();
        self.notices.clear();
        self.reprobed.clear();
    }

    /// Whether a rule is going to have it on VFIO.
    pub(crate) fn is_bound_for_vfio(&self, cx: &Context<'_>, address: Address) -> bool {
        let Some((rule, Verdict::Wanted(id))) = cx.desired.named.get(&address) else { return false };
        let on_vfio = rule.assignment.kind().is_on_vfio();
        on_vfio && cx.desired.units[id].refusal.is_none() && !self.refused.contains(&address)
    }

    /// Has whatever of these functions the agent has moved go back to the host.
    pub(super) fn refuse(&mut self, functions: &[Arc<Function>]) {
        self.refused.extend(functions.iter().map(|function| function.address));
    }

    /// Follows the binding of a unit that exists, and repairs it if the unit is `needed`.
    pub(crate) fn step_unit(
        &mut self,
        cx: &mut Context<'_>,
        id: UnitId,
        readiness: Readiness,
        needed: bool,
    ) -> Readiness {
        let (unit, ready) = (cx.records.units[&id].clone(), readiness == Readiness::Ready);
        let was_ready = if ready { !self.ready.insert(id) } else { self.ready.remove(&id) };
        let unbound = matches!(readiness, Readiness::Unbound(_));
        if ready {
            settle_moves(cx, unit.addresses());
        }
        if ready && !was_ready {
            self.hold_offs.end(unit.primary());
            self.reprobed.remove(&id);
            // A serial may have come to light since.
            let functions = cx.records.fingerprints(unit.addresses());
            cx.records.units.edit(id, |unit| unit.functions = functions);
        } else if unbound || !cx.inventory.has(unit.primary()) {
            // Whatever a reset or `prepare` has set up has gone with the binding.
            cx.records.units.edit(id, UnitRecord::forget_preparation);
        }
        let Readiness::Unbound(why) = readiness else { return readiness };
        // Kata moves a VF to VFIO by itself, and just after a start the agent may not know that it has been given out.
        if was_ready || !unit.assignment.kind().is_on_vfio() {
            self.hold_offs.begin(unit.primary(), cx.now);
        }
        match (needed, unit.assignment.kind().is_on_vfio()) {
            (true, true) => self.take_again(cx, id, &unit, why),
            (true, false) => self.reprobe(cx, id, unit.primary(), why),
            (false, _) => Readiness::Broken(why),
        }
    }

    /// An undo record is all that it takes: `restore_unwanted` gives back whatever has one and is not for VFIO.
    fn reprobe(&mut self, cx: &mut Context<'_>, id: UnitId, address: Address, why: Reason) -> Readiness {
        let waits = self.hold_offs.holds(cx, address) || cx.busy([address]).is_some();
        if !waits && self.reprobed.insert(id) {
            // With autoprobe off, the kernel binds only a driver that is named.
            let pf = cx.inventory.functions[&address].vf.and_then(|vf| cx.inventory.pf(vf.parent));
            cx.records.functions.edit(address, |record| {
                let driver =
                    record.bound_to.clone().filter(|it| !it.is_vfio() && pf.is_some_and(|pf| !pf.autoprobe));
                record.original = Some(OriginalBinding { driver, driver_override: None, reprobe: true });
            });
        }
        if waits { Readiness::Repairing(why) } else { Readiness::Broken(why) }
    }

    fn take_again(&mut self, cx: &mut Context<'_>, id: UnitId, unit: &UnitRecord, why: Reason) -> Readiness {
        let desired = cx.desired.units.get(&id).filter(|it| it.rule.assignment.is_like(&unit.assignment));
        if let Some(refusal) = desired.and_then(|desired| desired.refusal.clone()) {
            return Readiness::Broken(Reason::CannotTake(why.into(), refusal));
        }
        // An unbind of an open device drops the driver link at once, and then holds the device's lock
        // until it is closed. Any op would hang behind it.
        let functions = cx.inventory.present(unit.addresses());
        if functions.iter().any(|it| it.driver.is_none() && it.enabled > cx.host().idle_count(it)) {
            let fresh = cx.check_usage(id, unit, Moment::default(), Depth::Processes);
            if let Some(usage) = cx.usage.last(id).filter(|usage| usage.open) {
                let holders = Some(cx.holders(id)).filter(|holders| !holders.is_empty());
                let blocked = Reason::UnbindBlocked(holders.unwrap_or_else(|| Holder::openers(usage)));
                cx.problem(Issue::Stuck(blocked.clone(), None).at(id));
                return Readiness::Broken(blocked);
            } else if fresh.is_none() {
                return Readiness::Repairing(why);
            }
        }
        // `health` reports the quarantine of a unit.
        if cx.busy(unit.addresses()).is_none() && cx.host().quarantine_reason(unit.addresses()).is_some() {
            return Readiness::Broken(why);
        }
        Readiness::Broken(
            match self.take(cx, id, &functions, &cx.settings(unit), desired.map(|it| &it.rule.origin)) {
                BindingState::Refused(refusal) => Reason::CannotTake(why.into(), refusal.into()),
                BindingState::Failed { error, retries: true } => {
                    return Readiness::Repairing(Reason::TakeFailed(why.into(), error.into()));
                }
                BindingState::Failed { error, .. } => Reason::TakeFailed(why.into(), error.into()),
                _ => return Readiness::Repairing(why),
            },
        )
    }

    /// Works towards having all of these functions on VFIO.
    pub(super) fn take(
        &mut self,
        cx: &mut Context<'_>,
        id: UnitId,
        functions: &[Arc<Function>],
        settings: &PoolSettings,
        rule: Option<&Origin>,
    ) -> BindingState {
        let addresses = Vec::from_iter(functions.iter().map(|function| function.address));
        let moving = || functions.iter().filter(|function| !is_on_its_driver(function, settings));
        let step =
            Step::new(id, StepKind::Take(moving().map(|it| (it.address, it.driver.clone())).collect()));
        let given_out = |at| {
            cx.given_out(at, Moment::default()).filter(|_| !cx.desired.unit_of.contains_key(&at)).cloned()
        };
        let permit = check_take(cx.host(), functions, settings, given_out);
        // A VF that the agent has just made has never had a driver or an override.
        let known = |it: &Function| {
            cx.host().undo_plan(it).is_some() || (it.driver.is_none() && cx.host().is_new_vf(it))
        };
        let unknown = Vec::from_iter(moving().filter(|it| !known(it)).map(|it| it.address));
        let conditions = Conditions {
            objection: permit.as_ref().err().cloned(),
            holding_off: self.hold_offs.holds(cx, addresses[0]),
            undo_saved: unknown.is_empty(),
            ..conditions(cx, &step, &addresses)
        };
        let state = BindingState::of(conditions, |at, used| cx.host().in_use(addresses[0], at, used));
        if let BindingState::Refused(_) = state {
            self.refuse(functions);
        }
        let (BindingState::SavingUndo | BindingState::Binding, Ok(permit)) = (&state, permit) else {
            state.clone().report(cx, step, rule);
            return state;
        };
        let idle = permit.idle().to_vec();
        let kind = if state == BindingState::SavingUndo {
            self.note_contents(cx, &unknown);
            JobKind::ReadOverrides(unknown)
        } else {
            for (address, _) in permit.moves() {
                cx.records.functions.edit(*address, |record| {
                    record.original.get_or_insert(OriginalBinding { reprobe: true, ..Default::default() });
                    record.moving = true;
                });
            }
            // Those that an earlier agent moved before it died go back too.
            let undo = functions.iter().filter(|function| cx.records.functions[&function.address].moving);
            JobKind::Take(permit, undo.filter_map(|it| cx.host().undo_plan(it)).collect())
        };
        cx.start(Job { idle, ..Job::new(step, kind, addresses) });
        state
    }

    /// The last line of defence for a drive whose use has left no trace.
    fn note_contents(&mut self, cx: &Context<'_>, addresses: &[Address]) {
        for address in addresses {
            let info = cx.inventory.driver_info.get(address).filter(|info| !info.contents.is_empty());
            self.notices.extend(info.map(|it| (*address, Issue::HasData(it.contents.clone()).at(*address))));
        }
    }

    /// Gives back what no rule wants on VFIO, and what was half moved when its take was refused.
    pub(crate) fn restore_unwanted(&self, cx: &mut Context<'_>, pfs: &Pfs) {
        let moving =
            |address: &&Address| cx.records.functions.get(address).is_some_and(|record| record.moving);
        let unwanted = cx.desired.to_restore.iter().filter(|address| {
            let contested = matches!(cx.desired.named.get(address), Some((_, Verdict::Contested)));
            let vf_is_going = cx.inventory.functions[address]
                .vf
                .is_some_and(|vf| matches!(pfs.draining(vf.parent), Some(Removal::Resize(_))));
            !self.is_bound_for_vfio(cx, **address) && (moving(address) || !(contested || vf_is_going))
        });
        let unwanted = BTreeSet::from_iter(unwanted.chain(self.refused.iter().filter(moving)).copied());
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for function in cx.inventory.present(unwanted) {
            groups.entry(function.group.ok_or(function.address)).or_default().push(function);
        }
        groups.values().for_each(|group| give_back(cx, group));
    }
}

fn conditions(cx: &mut Context<'_>, step: &Step, addresses: &[Address]) -> Conditions {
    let busy = cx.busy(addresses.iter().copied()).is_some();
    let quarantine = cx.host().quarantine_reason(addresses.iter().copied());
    Conditions { busy, quarantine, attempt: cx.attempt(step), ..Conditions::default() }
}

fn give_back(cx: &mut Context<'_>, functions: &[Arc<Function>]) {
    let addresses = Vec::from_iter(functions.iter().map(|function| function.address));
    let restores = Vec::from_iter(functions.iter().filter_map(|function| cx.host().undo_plan(function)));
    if restores.is_empty() {
        return;
    }
    let moves = restores.iter().map(|restore| (restore.address, restore.original.driver.clone())).collect();
    let step = Step::new(addresses[0], StepKind::GiveBack(moves));
    let conditions = Conditions { to_host: true, ..conditions(cx, &step, &addresses) };
    let state = BindingState::of(conditions, |at, used| cx.host().in_use(addresses[0], at, used));
    if state != BindingState::GivingBack {
        return state.report(cx, step, None);
    }
    set_moving(cx, &addresses, true);
    // One that is on a host driver stays there, so whoever uses it is not disturbed.
    let unbinding = functions.iter().filter(|function| function.on_vfio() || function.driver.is_none());
    let idle = cx.host().expect_idle(unbinding.map(|function| function.address));
    cx.start(Job { idle, ..Job::new(step, JobKind::GiveBack(restores), addresses) });
}

fn set_moving(cx: &mut Context<'_>, addresses: &[Address], moving: bool) {
    addresses.iter().for_each(|address| cx.records.functions.edit(*address, |record| record.moving = moving));
}

/// Notes that a move to VFIO has ended, now that the inventory shows it.
pub(super) fn settle_moves(cx: &mut Context<'_>, addresses: impl Iterator<Item = Address> + Clone) {
    for address in addresses.clone() {
        if cx.records.functions[&address].moving && cx.busy(addresses.clone()).is_none() {
            let leaked =
                Some((cx.boot(), cx.inventory.functions[&address].enabled)).filter(|(_, count)| *count > 0);
            cx.records.functions.edit(address, |record| (record.moving, record.leaked) = (false, leaked));
        }
    }
}

pub(crate) fn on_job_finished(cx: &mut Context<'_>, job: &Job, result: &JobResult) {
    match (&job.kind, result) {
        (JobKind::ReadOverrides(addresses), Ok(JobOutput::Overrides(overrides))) => {
            for (address, driver_override) in addresses.iter().zip(overrides.clone()) {
                let seen = job.idle.iter().find(|idle| idle.function.address == *address);
                let driver = seen.and_then(|idle| idle.function.driver.clone());
                let original = OriginalBinding { driver, driver_override, reprobe: false };
                cx.records.functions.edit(*address, |record| record.original = Some(original));
            }
        }
        (JobKind::Rebind(restore), _) if leaves_it_bound(result) => {
            cx.records.functions.edit(restore.address, |record| {
                (record.original, record.moving) = (None, false);
                record.configured.iter_mut().for_each(|it| it.needs_rebind &= result.is_err());
            });
        }
        (JobKind::GiveBack(restores), Ok(_)) => {
            for Restore { address, .. } in restores {
                cx.records
                    .functions
                    .edit(*address, |it| (it.original, it.moving, it.leaked) = (None, false, None));
            }
        }
        // Nothing has moved, and the holder's open must not be taken for a count left behind.
        (JobKind::GiveBack(_), Err(JobError::InUse(..))) => {
            let on_vfio = job.idle.iter().filter(|idle| idle.function.on_vfio());
            set_moving(cx, &job.touches, on_vfio.count() < job.touches.len());
        }
        (JobKind::GiveBack(_), Err(error @ JobError::Failed(_))) => {
            cx.quarantine(job.touches[0], Quarantine::GiveBackFailed(error))
        }
        (JobKind::Take(_, undo), Err(JobError::Failed(_))) => {
            set_moving(cx, &Vec::from_iter(undo.iter().map(|it| it.address)), false)
        }
        (_, Err(error @ JobError::UndoFailed { .. })) => {
            cx.quarantine(job.touches[0], Quarantine::Failed(error))
        }
        (_, Err(JobError::InUse(address, used))) => {
            let lasting =
                cx.jobs.failing_since(&job.step).is_some_and(|since| cx.now.since(since) >= LASTING_OPEN);
            let held = (lasting && used.may_pass() && !used.is_probe())
                || matches!(used, HostUse::Claimed { by: Some(_), .. });
            let is_disk = cx.inventory.functions.get(address).is_some_and(|it| it.class.is_storage());
            if used.lasts() || (held && is_disk) {
                cx.records.functions.edit(*address, |record| record.used = Some(used.to_string()));
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn transitions() {
        let address = "0000:01:00.0".parse().unwrap();
        let (in_use, error) = (JobError::InUse(address, HostUse::Mapped), JobError::Failed(Cause::NotStored));
        let saved = || Conditions { undo_saved: true, ..Conditions::default() };
        let refused =
            || Conditions { objection: Some(Objection::Refused(Refusal::NoIommu.into())), ..saved() };
        let after = |attempt| Conditions { attempt, ..saved() };
        let table = [
            (Conditions::default(), BindingState::SavingUndo),
            (saved(), BindingState::Binding),
            (Conditions { busy: true, ..refused() }, BindingState::Busy),
            (refused(), BindingState::Refused(Refusal::NoIommu)),
            (Conditions { quarantine: Some("q".into()), ..refused() }, BindingState::Quarantined("q".into())),
            (
                Conditions { objection: Some(Objection::Unidentified(address)), ..saved() },
                BindingState::Waiting(Wait::Serial(address)),
            ),
            (Conditions { holding_off: true, ..saved() }, BindingState::Waiting(Wait::AfterUnbind)),
            (after(Attempt::Delayed(in_use.clone())), BindingState::Waiting(Wait::EndOfUse(in_use.clone()))),
            (after(Attempt::Refused(in_use.clone())), BindingState::Refused(Refusal::Bridge)),
            (
                after(Attempt::Failed { error: error.clone(), retries: false }),
                BindingState::Failed { error, retries: false },
            ),
            (Conditions { to_host: true, ..saved() }, BindingState::GivingBack),
            (
                Conditions { to_host: true, ..after(Attempt::Refused(in_use.clone())) },
                BindingState::Waiting(Wait::EndOfUse(in_use)),
            ),
        ];
        for (row, (conditions, state)) in table.into_iter().enumerate() {
            assert_eq!(BindingState::of(conditions, |_, _| Refusal::Bridge), state, "row {row}");
        }
    }
}
