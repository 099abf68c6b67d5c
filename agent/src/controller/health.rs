//! Whether a unit is listed healthy, and the one word for its state.
//!
//! ```text
//! Pending ◀─▶ Free ─▶ Leased ─▶ Releasing ─▶ (Erasing ─▶) Free         (Bound is Free for a [[bind]] rule)
//!              ├─▶ Open, while a process outside a lease has it
//!              └─▶ Cordoned, Withdrawing
//! from any state: Quarantined, Stuck, Missing
//! ```

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use pcie_vfio::Address;

use super::lease::Leases;
use super::{Context, UnitState, UnitStatus};
use crate::device::{Grant, Readiness, owed_erase};
use crate::model::*;

/// The kernel does not say when a device has got over an error. This long without one counts as that.
const QUIET_AFTER_ERROR: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, Copy, Default)]
struct Conditions {
    missing: bool,
    stuck: bool,
    quarantined: bool,
    /// Whether its tenant still has it.
    lease: Option<bool>,
    /// It may hold the data of a tenant that has no lease.
    erasing: bool,
    open: bool,
    draining: bool,
    cordoned: bool,
    ready: bool,
    in_pool: bool,
}

fn state_of(now: Conditions) -> UnitState {
    match now {
        Conditions { missing: true, .. } => UnitState::Missing,
        Conditions { stuck: true, .. } => UnitState::Stuck,
        Conditions { quarantined: true, .. } => UnitState::Quarantined,
        Conditions { erasing: true, .. } => UnitState::Erasing,
        Conditions { lease: Some(true), .. } => UnitState::Leased,
        Conditions { lease: Some(false), .. } => UnitState::Releasing,
        Conditions { open: true, .. } => UnitState::Open,
        Conditions { draining: true, .. } => UnitState::Withdrawing,
        Conditions { cordoned: true, .. } => UnitState::Cordoned,
        Conditions { ready: false, .. } => UnitState::Pending,
        Conditions { in_pool: true, .. } => UnitState::Free,
        _ => UnitState::Bound,
    }
}

#[derive(Clone, Default)]
pub(crate) struct Health {
    /// Each function's count of uncorrectable errors, and when it last rose.
    errors: BTreeMap<Address, (u64, Option<Moment>)>,
    /// The units whose generated files cannot be written.
    unwritten: BTreeMap<UnitId, Reason>,
    unhealthy: BTreeSet<UnitId>,
}

impl Health {
    /// For a new `cx.health`.
    pub(crate) fn on_sample(&mut self, cx: &mut Context<'_>) {
        self.errors.retain(|address, _| cx.health.functions.contains_key(address));
        for (address, health) in &cx.health.functions {
            let (count, rose) = self.errors.entry(*address).or_default();
            if std::mem::replace(count, health.errors) < health.errors {
                *rose = Some(cx.now);
                cx.desired.unit_of.get(address).inspect(|id| cx.mark_used(**id));
            }
        }
    }

    pub(crate) fn on_unwritten(&mut self, units: BTreeMap<UnitId, Reason>) {
        self.unwritten = units;
    }

    pub(crate) fn retain(&mut self, exists: impl Fn(&UnitId) -> bool) {
        self.unhealthy.retain(exists);
    }

    /// What a container gets for a unit that is ready, or why it can get nothing.
    pub(super) fn grant(&self, cx: &Context<'_>, id: UnitId, unit: &UnitRecord) -> Result<Grant, Reason> {
        let grant = Grant::of(cx.inventory, unit, &cx.settings(unit))?;
        self.unwritten.get(&id).cloned().map_or(Ok(grant), Err)
    }

    pub(crate) fn step(
        &mut self,
        cx: &mut Context<'_>,
        id: UnitId,
        unit: &UnitRecord,
        readiness: Readiness,
        removal: Option<Removal>,
        leases: &Leases,
    ) {
        let settings = cx.settings(unit);
        let grant = readiness.fault().cloned().map_or_else(|| Grant::of(cx.inventory, unit, &settings), Err);
        let fault = grant.as_ref().err().cloned().or_else(|| self.hardware_fault(cx, unit));
        let fault = fault.or_else(|| self.unwritten.get(&id).cloned());
        let overdue = cx.lock_at(unit.primary()).filter(|lock| lock.deadline <= cx.now);
        let stuck = overdue.map(|lock| Reason::Stuck(lock.what.clone()));
        let (quarantine, opener) =
            (cx.host().quarantine_reason(unit.addresses()), opener(cx, id, unit, leases));
        let cordoned = unit.addresses().any(|address| cx.records.node.cordons.contains(&address));
        if cordoned
            && removal.is_none()
            && let holders @ [_, ..] = &cx.holders(id)[..]
        {
            cx.wait(Step::new(id, StepKind::Cordon), Wait::Holders(holders.into()));
        }
        cx.out.status.problems.extend(quarantine.clone().map(|why| Issue::Quarantined(why).at(id)));
        if let Some(why) = fault.clone().filter(|_| removal.is_none() || unit.lease.is_some()) {
            let explained =
                cx.out.status.problems.last().is_some_and(|problem| problem.subject == Some(id.into()));
            if readiness.is_lost() {
                cx.problem(Issue::Changed(why, cx.holders(id)).at(id));
            } else if !explained && cx.jobs.at(unit.primary()).is_none() {
                cx.problem(Issue::Unhealthy(why, cx.holders(id)).at(id));
            }
        }
        let (in_pool, owed) = (unit.assignment.pool().is_some(), owed_erase(cx.host(), &unit.functions[0]));
        let lease = unit.stage().map(|stage| stage.is_held() && leases.dropped(id).is_none());
        let erasing =
            owed.is_some_and(|owed| unit.lease.as_ref().is_none_or(|it| !owed.is_held_by(&it.tenant)));
        let not_erased = (erasing || (owed.is_some() && lease == Some(false))).then_some(Reason::NotErased);
        let state = state_of(Conditions {
            missing: readiness.is_lost() || !cx.inventory.has(unit.primary()),
            stuck: stuck.is_some(),
            quarantined: quarantine.is_some(),
            lease,
            erasing,
            open: opener.is_some(),
            draining: removal.is_some(),
            cordoned,
            ready: readiness == Readiness::Ready,
            in_pool,
        });
        let foreign =
            unit.lease.as_ref().filter(|it| !unit.assignment.is_pool(&it.resource, it.tenant.serve()));
        let unhealthy = (stuck.or(quarantine.map(Reason::Quarantined)).or(fault).or(not_erased))
            .or(removal.map(|why| Reason::Draining((unit.assignment.clone(), why).into())))
            .or(cordoned.then_some(Reason::Cordoned))
            .or(foreign.map(|lease| Reason::OtherPlugin(lease.tenant.clone().into(), lease.resource.clone())))
            // A process that has it open is what a `[[bind]]` rule is for.
            .or(opener.filter(|_| in_pool));
        cx.out.events.extend(match &unhealthy {
            Some(why) => self.unhealthy.insert(id).then(|| Event::Unhealthy(id, why.clone())),
            None => self.unhealthy.remove(&id).then_some(Event::Healthy(id)),
        });
        cx.out
            .status
            .units
            .insert(id, UnitStatus { state, readiness, unhealthy, grant: grant.ok().map(Into::into) });
    }

    /// What is wrong with hardware that is there and bound.
    fn hardware_fault(&self, cx: &mut Context<'_>, unit: &UnitRecord) -> Option<Reason> {
        let settings = cx.settings(unit);
        let primary = &cx.inventory.functions[&unit.primary()];
        let parent = primary.parent();
        let (own, port) = (unit.addresses().chain(parent), parent.unwrap_or(primary.address));
        let dead =
            own.clone().find(|address| cx.health.functions.get(address).is_some_and(|health| health.dead));
        // An error may be counted at the other end of the link.
        let errors =
            own.chain(primary.bridges.last().copied()).filter_map(|at| Some((self.errors.get(&at)?.1?, at)));
        let erred = errors.max().filter(|(rose, _)| cx.waits_until(*rose + QUIET_AFTER_ERROR));
        let unresettable = cx.host().lacks_reset(unit).filter(|_| settings.reset == ResetPolicy::Required);
        (dead.map(Reason::Dead).or(erred.map(|(_, address)| Reason::PcieError(address))))
            .or((settings.require_carrier && cx.health.no_carrier.contains(&port))
                .then_some(Reason::NoCarrier(port)))
            .or(unresettable.map(Reason::NoReset))
    }
}

/// Who has it outside a lease, as a reason.
fn opener(cx: &Context<'_>, id: UnitId, unit: &UnitRecord, leases: &Leases) -> Option<Reason> {
    let others = Vec::from_iter(cx.usage.other_openers(id).iter().map(|it| Holder::Process(it.0.clone())));
    // Between Allocate and the lease, a CNI plugin moves the interface.
    let out_of_sight = unit.assignment.kind().lends_interface()
        && cx.inventory.uses_of(unit.primary()).contains(&HostUse::OutOfSight);
    match cx.usage.last(id) {
        _ if !others.is_empty() => Some(Reason::Open(others)),
        _ if unit.lease.is_some() => None,
        _ if out_of_sight && leases.allocation(id).is_none() => Some(Reason::InterfaceMissing),
        Some(usage) => usage.open.then(|| Reason::Open(Holder::openers(usage))),
        None => cx.host().looks_open(unit.addresses()).then(|| Reason::Open(vec![Holder::Unnamed])),
    }
}

/// Shows the workers that an earlier agent has left, and those that are past their deadline.
pub(crate) fn report_workers(cx: &mut Context<'_>) {
    for (address, WorkerLock { what, deadline, hook, holders, .. }) in cx.health.locks.clone() {
        if cx.waits_until(deadline) {
            let kind = if hook { StepKind::EarlierHook(what) } else { StepKind::EarlierOp(what) };
            cx.out.status.steps.push(Step::new(address, kind));
            continue;
        }
        let near = [&address].into_iter().chain(cx.inventory.pf(address).into_iter().flat_map(|pf| &pf.vfs));
        let held = list(near.filter_map(|at| cx.desired.unit_of.get(at)).flat_map(|id| cx.holders(*id)));
        let holders = Some(held).filter(|held| !held.is_empty()).or(holders);
        cx.problem(Issue::Stuck(Reason::Stuck(what), holders).at(address));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn transitions() {
        let bound = Conditions { ready: true, ..Conditions::default() };
        let free = Conditions { in_pool: true, ..bound };
        let leased = Conditions { lease: Some(true), open: true, draining: true, cordoned: true, ..free };
        for (conditions, state) in [
            (bound, UnitState::Bound),
            (free, UnitState::Free),
            (Conditions { ready: false, ..free }, UnitState::Pending),
            (Conditions { cordoned: true, ready: false, ..free }, UnitState::Cordoned),
            (leased, UnitState::Leased),
            (Conditions { lease: Some(false), ..leased }, UnitState::Releasing),
            (Conditions { lease: None, ..leased }, UnitState::Open),
            (Conditions { lease: None, open: false, ..leased }, UnitState::Withdrawing),
            (Conditions { erasing: true, ..leased }, UnitState::Erasing),
            (Conditions { quarantined: true, erasing: true, ..leased }, UnitState::Quarantined),
            (Conditions { stuck: true, quarantined: true, ..leased }, UnitState::Stuck),
            (Conditions { missing: true, stuck: true, ..leased }, UnitState::Missing),
        ] {
            assert_eq!(state_of(conditions), state, "{conditions:?}");
        }
    }
}
