//! Makes a unit of what a rule wants once its hardware is right, and removes one that has been drained.
//!
//! ```text
//!                    the guards pass             on the right driver
//! Refused, Waiting ──────────────────▶ Binding ──────────────────────▶ Ready ─▶ a unit
//! ```
//!
//! A disk or NIC that stays on its host driver is checked for use by a job before it becomes a unit.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use pcie_vfio::{Address, Function};

use super::Context;
use super::binding::{Bindings, settle_moves};
use super::jobs::Attempt;
use super::pf::Pfs;
use crate::config::{Rule, Selector, Test};
use crate::desired::DesiredUnit;
use crate::device::Acquire;
use crate::job::{Job, JobKind};
use crate::model::*;

/// udev loads the module of a new function's driver, which takes a moment.
const DRIVER_LOAD: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, PartialEq)]
enum CandidateState {
    Refused(Refusal),
    Waiting(Wait),
    Binding,
    /// Another controller is giving it its host driver.
    AwaitingHostDriver,
    Ready,
}

impl CandidateState {
    fn of(obstacle: Option<Self>, lacks: Acquire, driver_may_load: bool) -> Self {
        obstacle.unwrap_or(match lacks {
            Acquire::Nothing => Self::Ready,
            Acquire::Vfio => Self::Binding,
            Acquire::Restore => Self::AwaitingHostDriver,
            Acquire::HostDriver if driver_may_load => Self::Waiting(Wait::HostDriver),
            Acquire::HostDriver => Self::Refused(Refusal::NoHostDriver),
            Acquire::Refused(refusal) => Self::Refused(refusal),
        })
    }
}

#[derive(Clone, Default)]
pub(crate) struct Membership {
    /// Units that have been removed, for the reset state of the unit that is formed there next.
    removed: BTreeMap<UnitId, Arc<UnitRecord>>,
    /// When each function that has no driver yet came onto the bus.
    appeared: BTreeMap<Address, Moment>,
    /// The functions on a host driver that a job has just found unused.
    checked: BTreeSet<Address>,
}

impl Membership {
    pub(crate) fn on_new_function(&mut self, address: Address, now: Moment) {
        self.appeared.insert(address, now);
    }

    pub(crate) fn on_checked(&mut self, address: Address) {
        self.checked.insert(address);
    }

    pub(crate) fn remove(&mut self, cx: &mut Context<'_>, id: UnitId) {
        self.removed.extend(cx.records.units.remove(&id).map(|unit| (id, unit)));
    }

    /// Opens are not tracked outside units, so what is known to be clean or unused holds only for this pass.
    pub(crate) fn end_pass(&mut self) {
        self.checked.clear();
        self.removed.retain(|_, unit| matches!(unit.reset_state, ResetState::Used(_)));
    }

    pub(crate) fn step(&mut self, cx: &mut Context<'_>, pfs: &Pfs, bindings: &mut Bindings) {
        self.appeared
            .retain(|address, _| cx.inventory.functions.get(address).is_some_and(|it| it.driver.is_none()));
        let leased = Vec::from_iter(cx.records.units.values().filter(|unit| unit.lease.is_some()).cloned());
        for (id, wanted) in &cx.desired.units {
            let vf = || cx.inventory.functions[&wanted.functions[0]].vf;
            let is_unit = wanted.functions.iter().any(|address| cx.desired.unit_of.contains_key(address));
            if let Some(refusal) = wanted.refusal.clone() {
                cx.problem(wanted.rule.origin.refuses(*id, *refusal));
            } else if !is_unit && vf().is_none_or(|vf| pfs.vfs_are_ready(cx, vf.parent)) {
                self.step_candidate(cx, *id, &leased, bindings);
            }
        }
    }

    fn step_candidate(
        &mut self,
        cx: &mut Context<'_>,
        id: UnitId,
        leased: &[Arc<UnitRecord>],
        bindings: &mut Bindings,
    ) {
        let DesiredUnit { rule, functions, .. } = &cx.desired.units[&id];
        let functions = &cx.inventory.present(functions.iter().copied());
        let addresses = functions.iter().map(|function| function.address);
        let guard =
            functions.iter().find_map(|function| guard_state(cx, functions[0].address, function, rule));
        match guard {
            Some(CandidateState::Refused(_)) => bindings.refuse(functions),
            Some(_) => {}
            None => functions.iter().for_each(|function| {
                cx.records.functions.edit(function.address, |it| {
                    it.bound_to = it.bound_to.take().or(function.driver.clone())
                });
            }),
        }
        let own = &cx.records.functions[&functions[0].address].fingerprint;
        let same_hardware = leased.iter().filter(|unit| unit.functions[0].is(own));
        let mut leases = same_hardware.filter_map(|unit| unit.lease.as_ref());
        let namesake = || {
            let name = rule.assignment.pool().filter(|_| rule.settings.template.is_some())?.0;
            cx.records
                .units
                .iter()
                .find(|(_, unit)| unit.pool() == Some(name))
                .map(|(other, _)| Wait::Name(*other))
        };
        let mut wait = || leases.next().map(|lease| Wait::MovedLease(lease.tenant.clone())).or_else(namesake);
        let obstacle = guard.or_else(|| wait().map(CandidateState::Waiting));
        let may_load =
            self.appeared.get(&functions[0].address).is_some_and(|at| cx.waits_until(*at + DRIVER_LOAD));
        // What is taken to VFIO is checked by the job that takes it.
        let has_users = |it: &Function| !it.on_vfio() && (it.class.is_network() || it.class.is_storage());
        let needs_check = has_users(&functions[0]) && !self.checked.contains(&functions[0].address);
        let step = Step::new(id, StepKind::Offer(rule.assignment.clone()));
        match CandidateState::of(
            obstacle,
            rule.assignment.kind().acquire(cx.host(), functions, &rule.settings),
            may_load,
        ) {
            CandidateState::Refused(refusal) => cx.problem(rule.origin.refuses(id, refusal)),
            CandidateState::Waiting(wait) => cx.wait(step, wait),
            CandidateState::Binding => {
                drop(bindings.take(cx, id, functions, &rule.settings, Some(&rule.origin)))
            }
            CandidateState::Ready if cx.busy(addresses.clone()).is_some() => {}
            CandidateState::Ready if needs_check => check_host_use(cx, step, functions[0].address, rule),
            CandidateState::Ready => {
                settle_moves(cx, addresses.clone());
                self.add(cx, id, rule, cx.records.fingerprints(addresses));
                cx.out.events.push(Event::Done(step));
            }
            CandidateState::AwaitingHostDriver => {}
        }
    }

    fn add(&mut self, cx: &mut Context<'_>, id: UnitId, rule: &Rule, functions: Vec<Fingerprint>) {
        let (assignment, used) = (rule.assignment.clone(), ResetState::Used(cx.boot()));
        let reset_state = match self.removed.remove(&id) {
            Some(old) if old.reset_state == used || old.functions == functions => old.reset_state.clone(),
            _ if cx.records.node.memory_lost => used,
            _ => ResetState::Unknown,
        };
        let (offered, inherited, chowned, lease) = (false, true, false, None);
        let companions = cx.desired.units[&id].companions.clone();
        let unit =
            UnitRecord { assignment, functions, companions, offered, inherited, chowned, reset_state, lease };
        cx.records.units.put(id, unit);
    }
}

/// Looks for the uses that a scan does not see, such as a claim of a disk or a mount in a container.
fn check_host_use(cx: &mut Context<'_>, step: Step, address: Address, rule: &Rule) {
    if let Attempt::Refused(JobError::InUse(_, used)) = cx.attempt(&step) {
        cx.problem(rule.origin.refuses(step.subject, cx.host().in_use(address, address, used)));
    } else if !cx.backs_off(&step) {
        let mut idle = cx.host().expect_idle([address]);
        idle[0].forced = cx.host().is_forced(address);
        cx.start(Job { idle, ..Job::new(step, JobKind::CheckHostUse, [address]) });
    }
}

/// What holds even for hardware that is on the right driver already.
fn guard_state(
    cx: &Context<'_>,
    primary: Address,
    function: &Function,
    rule: &Rule,
) -> Option<CandidateState> {
    let (address, record) = (function.address, &cx.records.functions[&function.address]);
    if function.on_vfio() {
        // An `early` rule has put it there in the belief that it was its twin.
        let used = record.original.as_ref().and_then(|_| cx.host().use_of(function, true))?;
        return Some(CandidateState::Refused(cx.host().in_use(primary, address, used)));
    }
    // A driver shows these some time after it has bound, and on VFIO never.
    let unknown = |test: &&Test| match test {
        Test::Serial(_) => function.class.is_nvme() && record.fingerprint.nvme_serial.is_none(),
        Test::Interface(_) | Test::LinkType(_) | Test::Pkey(_) | Test::Rdma(_) => {
            function.class.is_network() && record.interfaces.is_empty() && !record.rdma
        }
        _ => false,
    };
    let test = rule
        .scope
        .exclude
        .iter()
        .flat_map(Selector::tests)
        .find(unknown)
        .filter(|_| function.vf.is_none())?;
    Some(CandidateState::Waiting(Wait::Exclusion(address, test.to_string())))
}

/// A unit of a `[[bind]]` rule passes as it is to the one that matches it now, and a unit gains companions as it is.
pub(crate) fn follow_rule(cx: &mut Context<'_>, id: UnitId, unit: &UnitRecord) {
    let gains = |wanted: &&DesiredUnit| {
        wanted.companions != unit.companions
            && wanted.rule.assignment == unit.assignment
            && wanted.functions.iter().copied().eq(unit.addresses())
            && unit.companions.iter().all(|companion| wanted.companions.contains(companion))
    };
    if let Some(wanted) = cx.desired.units.get(&id).filter(gains) {
        cx.records.units.edit(id, |unit| unit.companions.clone_from(&wanted.companions));
    }
    let wanted = cx.desired.units.get(&id).map(|wanted| &wanted.rule.assignment);
    if let Some(assignment) = wanted.filter(|it| **it != unit.assignment && it.is_like(&unit.assignment)) {
        // Removed first, so that the desired state is derived anew.
        let unit = cx.records.units.remove(&id).expect("it has just been read");
        cx.records.units.put(id, UnitRecord { assignment: assignment.clone(), ..UnitRecord::clone(&unit) });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use CandidateState::*;

    #[test]
    fn transitions() {
        for (obstacle, lacks, driver_may_load, state) in [
            (None, Acquire::Nothing, false, Ready),
            (Some(Refused(Refusal::Bridge)), Acquire::Nothing, false, Refused(Refusal::Bridge)),
            (Some(Waiting(Wait::Scan)), Acquire::Vfio, false, Waiting(Wait::Scan)),
            (None, Acquire::Vfio, true, Binding),
            (None, Acquire::Restore, true, AwaitingHostDriver),
            (None, Acquire::HostDriver, true, Waiting(Wait::HostDriver)),
            (None, Acquire::HostDriver, false, Refused(Refusal::NoHostDriver)),
            (None, Acquire::Refused(Refusal::NoIommu), true, Refused(Refusal::NoIommu)),
        ] {
            assert_eq!(CandidateState::of(obstacle, lacks, driver_may_load), state);
        }
    }
}
