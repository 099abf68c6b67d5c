//! What an operator asks of one device. A cordon is done at once; the rest may have to wait.
//!
//! ```text
//! reset, probe, forget:    CheckingUsage ── closed ──▶ Idle ─▶ a job, or the answer
//!                                └── open, or not ready ──▶ Refused
//! uncordon after a failed `release`:    Cleaning ── the hook and the reset have run ──▶ the answer
//! ```

use std::time::Duration;

use itertools::Itertools;
use pcie_vfio::Address;

use super::lease::{Leases, start_reset};
use super::membership::Membership;
use super::{Context, erase, identity};
use crate::device::{Readiness, ResetPlan, holds_data, owed_erase};
use crate::job::{Job, JobKind, JobOutput, JobResult};
use crate::model::*;

/// How long `uncordon` waits for the hook that it runs again.
const CLEANING_PATIENCE: Duration = Duration::from_secs(60);

#[derive(Debug, PartialEq)]
enum OpState {
    CheckingUsage,
    Cleaning,
    Refused(RequestError),
    Idle,
}

impl OpState {
    /// `usage` is from after the command, if there is such a check yet.
    fn of(
        op: AdminOp,
        id: UnitId,
        stage: Option<&Stage>,
        readiness: &Readiness,
        usage: Option<&Usage>,
    ) -> Self {
        let not_idle = |why| Self::Refused(RequestError::NotIdle(id.into(), why));
        match (usage, readiness.fault().filter(|_| op != AdminOp::Forget)) {
            _ if op == AdminOp::Uncordon && stage.is_none_or(Stage::is_held) => Self::Idle,
            _ if op == AdminOp::Uncordon => Self::Cleaning,
            (None, _) if !readiness.is_lost() => Self::CheckingUsage,
            (Some(usage), _) if usage.open && !(op == AdminOp::Forget && is_only_counted(usage)) => {
                not_idle(Reason::Open(Holder::openers(usage)))
            }
            (Some(usage), _) if usage.netdev != NetdevPlace::Host => not_idle(Reason::InterfaceAway),
            (_, Some(why)) => Self::Refused(RequestError::NotReady(id, why.clone())),
            (_, None) => Self::Idle,
        }
    }
}

/// With `forget`, the operator vouches that this is a count that a host driver left, and no mapping.
fn is_only_counted(usage: &Usage) -> bool {
    usage.open && Holder::openers(usage) == [Holder::Mapping]
}

#[derive(Debug, Clone, Copy)]
struct PendingAdminOp {
    ticket: Ticket,
    at: Moment,
    op: AdminOp,
    address: Address,
}

#[derive(Clone, Default)]
pub(crate) struct Admin(Vec<PendingAdminOp>);

/// The other controllers that a command changes.
pub(crate) struct Others<'a> {
    pub(crate) leases: &'a mut Leases,
    pub(crate) membership: &'a mut Membership,
}

impl Admin {
    /// Returns the answer, unless that is left to later passes. Without a ticket nobody waits for those, and
    /// the answer goes by what is known now.
    pub(crate) fn on_command(
        &mut self,
        cx: &mut Context<'_>,
        others: &mut Others<'_>,
        op: AdminOp,
        address: Address,
        ticket: Option<Ticket>,
    ) -> Result<Option<Outcome>, RequestError> {
        let (later, outcome) = match (op, cx.unit_at(address)) {
            (AdminOp::Cordon, _) => {
                let changed = cx.records.node.cordons.insert(address);
                let outcome = set(cx, address, AdminState::Cordoned, changed);
                let mut vfs = cx.inventory.pf(address).into_iter().flat_map(|pf| &pf.vfs);
                let has_units = vfs.any(|vf| cx.desired.unit_of.contains_key(vf));
                return Ok(Some(if has_units {
                    Outcome::PfCordoned { pf: address, changed }
                } else {
                    outcome
                }));
            }
            (AdminOp::Uncordon | AdminOp::UncordonSkip, _) => {
                uncordon(cx, others.leases, address, op == AdminOp::UncordonSkip)?
            }
            (AdminOp::Forget, None) => return Ok(Some(forget(cx, others, address))),
            (_, None) => return Err(RequestError::NoUnit(address)),
            (_, Some((id, unit))) => {
                admit(cx, others.leases, op, id)?;
                match op {
                    _ if ticket.is_some() => (Some(op), Outcome::Accepted),
                    _ if cx.host().looks_open(unit.addresses()) => {
                        return Err(RequestError::NotIdle(id.into(), Reason::Open(vec![Holder::Unnamed])));
                    }
                    AdminOp::Forget => (None, forget(cx, others, address)),
                    AdminOp::Reset => (None, Outcome::CanReset(id)),
                    _ => (None, Outcome::CanProbe(id)),
                }
            }
        };
        let pending =
            later.zip(ticket).map(|(op, ticket)| PendingAdminOp { ticket, at: cx.now, op, address });
        self.0.extend(pending);
        Ok(pending.is_none().then_some(outcome))
    }

    /// After the units, whose status it reads.
    pub(crate) fn step(&mut self, cx: &mut Context<'_>, others: &mut Others<'_>) {
        for pending in std::mem::take(&mut self.0) {
            if let Some(answer) = self.step_op(cx, others, pending).transpose() {
                cx.out.answers.push((pending.ticket, answer));
            }
        }
    }

    fn step_op(
        &mut self,
        cx: &mut Context<'_>,
        others: &mut Others<'_>,
        pending: PendingAdminOp,
    ) -> Result<Option<Outcome>, RequestError> {
        let PendingAdminOp { ticket, at, op, address } = pending;
        let in_service =
            Outcome::Set { subject: address.into(), state: AdminState::InService, changed: true };
        let Some((id, unit)) = cx.unit_at(address) else {
            return (op == AdminOp::Uncordon)
                .then_some(Some(in_service))
                .ok_or(RequestError::NoUnit(address));
        };
        let readiness = cx.out.status.units[&id].readiness.clone();
        let usage = match (op, cx.host().quarantine_reason(unit.addresses()), cx.lock_at(unit.primary())) {
            (AdminOp::Uncordon, Some(why), _) => return Err(RequestError::QuarantinedAgain(id, why)),
            (AdminOp::Uncordon, ..) => None,
            (.., Some(lock)) => {
                return Err(RequestError::NotIdle(id.into(), Reason::Stuck(lock.what.clone())));
            }
            _ => {
                admit(cx, others.leases, op, id)?;
                if cx.busy(unit.addresses()).is_some() {
                    self.0.push(pending);
                    return Ok(None);
                }
                (!readiness.is_lost()).then(|| cx.check_usage(id, &unit, at, Depth::Processes)).flatten()
            }
        };
        let functions = cx.inventory.present(unit.addresses());
        match (OpState::of(op, id, unit.stage(), &readiness, usage.as_deref()), op) {
            (OpState::Refused(error), _) => return Err(error),
            (OpState::Cleaning, _) if !cx.waits_until(at + CLEANING_PATIENCE) => {
                return Ok(Some(Outcome::StillCleaning(id)));
            }
            (OpState::Cleaning | OpState::CheckingUsage, _) => self.0.push(pending),
            (OpState::Idle, AdminOp::Uncordon) => return Ok(Some(in_service)),
            (OpState::Idle, AdminOp::Forget) => {
                for function in functions.iter().filter(|_| usage.as_deref().is_some_and(is_only_counted)) {
                    let leaked = Some((cx.boot(), function.enabled));
                    cx.records.functions.edit(function.address, |record| record.leaked = leaked);
                }
                return Ok(Some(forget(cx, others, address)));
            }
            (OpState::Idle, AdminOp::Probe) => {
                let mut groups = Vec::new();
                for (group, members) in &functions.iter().chunk_by(|it| it.group.filter(|_| !it.no_iommu)) {
                    let group = group.ok_or(RequestError::NothingToProbe(id))?;
                    groups.push((group, members.map(|function| function.address).collect()));
                }
                let job = Job::new(Step::new(id, StepKind::Probe), JobKind::Probe(groups), unit.addresses());
                cx.start(Job { ticket: Some(ticket), ..job });
            }
            (OpState::Idle, _) => start_reset(cx, id, cx.host().best_reset(&unit), Some(ticket)),
        }
        Ok(None)
    }
}

/// Sets or lifts the cordon of each unit. A quarantine is left for `uncordon` of that one device.
pub(crate) fn on_pool_command(
    cx: &mut Context<'_>,
    op: AdminOp,
    pool: PoolName,
    units: &[UnitId],
) -> Result<Outcome, RequestError> {
    let state = match op {
        AdminOp::Cordon => AdminState::Cordoned,
        AdminOp::Uncordon => AdminState::InService,
        _ => return Err(RequestError::NotForPool(pool)),
    };
    let mut changed = 0;
    for id in units {
        let (unit, cordons) = (cx.records.units[id].clone(), &mut cx.records.node.cordons);
        let is_new = match state {
            AdminState::Cordoned => cordons.insert(unit.primary()),
            _ => unit.addresses().filter(|address| cordons.remove(address)).count() > 0,
        };
        set(cx, unit.primary(), state, is_new);
        changed += usize::from(is_new);
    }
    Ok(Outcome::SetPool { pool, state, changed, total: units.len() })
}

/// What can be refused without an in-use check.
fn admit(cx: &Context<'_>, leases: &Leases, op: AdminOp, id: UnitId) -> Result<(), RequestError> {
    let unit = &cx.records.units[&id];
    let resettable = || !cx.inventory.has(unit.primary()) || cx.host().best_reset(unit) != ResetPlan::None;
    Err(match (op, &unit.lease) {
        _ if erase::is_running(cx, unit.primary()) => RequestError::Erasing(id.into()),
        (AdminOp::Forget, _) => return Ok(()),
        (_, Some(lease)) => RequestError::NotIdle(id.into(), Reason::Leased(lease.tenant.clone().into())),
        _ if leases.allocation(id).is_some() => RequestError::NotIdle(id.into(), Reason::Allocated),
        (AdminOp::Probe, _) if !unit.assignment.kind().has_vfio_nodes() => RequestError::CannotProbe(id),
        (AdminOp::Reset, _) if !resettable() => RequestError::CannotReset(id),
        _ => return Ok(()),
    })
}

fn set(cx: &mut Context<'_>, address: Address, state: AdminState, changed: bool) -> Outcome {
    cx.out.events.extend(changed.then_some(Event::Admin(address.into(), state)));
    Outcome::Set { subject: address.into(), state, changed }
}

/// Runs again what had failed, or with `skip` gives it up. Returns what is left to later passes.
fn uncordon(
    cx: &mut Context<'_>,
    leases: &mut Leases,
    address: Address,
    skip: bool,
) -> Result<(Option<AdminOp>, Outcome), RequestError> {
    let unit = cx.unit_at(address);
    let members = match (&unit, cx.inventory.functions.get(&address)) {
        (Some((_, unit)), _) => Vec::from_iter(unit.addresses()),
        (None, Some(function)) => cx.inventory.group_of(function).map(|member| member.address).collect(),
        (None, None) => vec![address],
    };
    let primary = unit.as_ref().map_or(address, |(_, unit)| unit.primary());
    let (owed, lease) =
        (cx.host().owed_release(primary), unit.as_ref().and_then(|(_, unit)| unit.lease.as_ref()));
    if owed.is_some() && !skip {
        if let Some(lease) = lease.filter(|lease| lease.stage != Stage::Reserved) {
            return Err(RequestError::NotIdle(primary.into(), Reason::Leased(lease.tenant.clone().into())));
        } else if unit.as_ref().is_none_or(|(_, unit)| cx.settings(unit).release.is_empty()) {
            return Err(RequestError::ReleaseOwed(primary));
        }
    }
    // One word from an operator settles one thing, and the erase comes last.
    let reset_has_failed = unit.as_ref().is_some_and(|(_, unit)| unit.reset_state == ResetState::Failed);
    let erase_was_owed = owed.is_none() && !reset_has_failed && erase::on_uncordon(cx, primary, skip)?;
    let (mut changed, mut later) = (owed.is_some() || erase_was_owed, None);
    for member in members {
        changed |= cx.records.node.cordons.remove(&member);
        cx.jobs.clear_failures(Some(member.into()));
        cx.records.functions.edit(member, |record| {
            let quarantined = record.quarantine.take().is_some();
            changed |= quarantined;
            if skip && quarantined && unit.is_none() {
                (record.original, record.moving) = (None, false);
            }
        });
    }
    let entry =
        unit.as_ref().map_or(HistoryEntry::at([primary], cx.wall), |it| HistoryEntry::of(&it.1, cx.wall));
    match (owed.map(|at| cx.records.node.owed_releases.remove(at)), &unit, &entry.resource) {
        (Some(owed), ..) if skip => {
            cx.records.add_history(entry.clone().noting(Some(&owed.tenant), LeaseStep::ReleaseSkipped))
        }
        (Some(owed), Some((id, _)), Some(pool)) => {
            leases.begin(
                cx,
                *id,
                Holding { resource: pool.clone(), tenant: owed.tenant },
                Stage::Unprepared,
                false,
            );
            later = Some(AdminOp::Uncordon);
        }
        _ => {}
    }
    if let Some((id, _)) = unit.as_ref().filter(|(_, unit)| unit.reset_state == ResetState::Failed) {
        if skip {
            cx.records.add_history(entry.noting(lease.map(|lease| &lease.tenant), LeaseStep::ResetSkipped));
            let clean = ResetState::Clean(cx.boot());
            cx.records.units.edit(*id, |unit| unit.reset_state = clean);
        } else if admit(cx, leases, AdminOp::Reset, *id).is_ok() {
            later = later.or(Some(AdminOp::Reset));
        }
    }
    let outcome = set(cx, address, AdminState::InService, changed);
    let is_due = |unit: &UnitRecord| {
        owed_erase(cx.host(), &unit.functions[0]).is_some_and(|it| it.stage == EraseStage::Due)
    };
    Ok((later, unit.filter(|(_, unit)| is_due(unit)).map_or(outcome, |(id, _)| Outcome::StillCleaning(id))))
}

fn forget(cx: &mut Context<'_>, others: &mut Others<'_>, address: Address) -> Outcome {
    let unit = cx.unit_at(address);
    let members = unit.as_ref().map_or(vec![address], |(_, unit)| unit.addresses().collect());
    let remembered = |records: &Records| (records.node.clone(), records.functions.get(&address).cloned());
    let before = remembered(cx.records);
    if let Some((id, unit)) = &unit {
        if unit.stage().is_some_and(Stage::owes_release) && !cx.settings(unit).release.is_empty() {
            others.leases.end_unreleased(cx, *id, &Quarantine::Forgotten);
        }
        others.leases.end(cx, *id, ResetState::Used(cx.boot()));
        erase::on_forget(cx, unit);
        let is_there =
            |it: &FunctionRecord| cx.inventory.has(address) && it.fingerprint.matches(&unit.functions[0]);
        let unerased =
            holds_data(cx.host(), unit) && cx.records.functions.get(&address).is_some_and(|it| is_there(it));
        // A unit stays while a `release` hook is owed, or its pool's hook would be lost. A drive stays off the host.
        if cx.host().owed_release(unit.primary()).is_none() && !unerased {
            others.membership.remove(cx, *id);
        }
    }
    members.into_iter().for_each(|member| identity::forget(cx.inventory, cx.records, member));
    identity::remember_functions(cx.inventory, cx.records);
    set(cx, address, AdminState::Forgotten, unit.is_some() || before != remembered(cx.records))
}

/// For the command that waits for this job.
pub(crate) fn answer(job: &Job, result: JobResult) -> Answer {
    let subject = job.step.subject;
    match (result, &job.kind) {
        (Ok(JobOutput::Probed(probe)), JobKind::Probe(groups)) => {
            Ok(Outcome::Probed(subject, groups[0].0, probe))
        }
        (Ok(_), _) => Ok(Outcome::Reset(subject)),
        (Err(why), _) if why.is_refusal() => {
            Err(RequestError::JobRefused(job.step.clone().into(), why.into()))
        }
        (Err(why), _) => Err(RequestError::JobFailed(why.into())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn transitions() {
        let id: UnitId = "u".parse().unwrap();
        let (closed, counted) = (Usage::default(), Usage { open: true, ..Usage::default() });
        let hidden = Usage { unknown: Some("x".into()), ..counted.clone() };
        let away = Usage { netdev: NetdevPlace::Elsewhere, ..Usage::default() };
        let (ready, lost) = (Readiness::Ready, Readiness::Lost(Reason::HasVfs));
        let not_idle = |why| OpState::Refused(RequestError::NotIdle(id.into(), why));
        for (op, stage, readiness, usage, state) in [
            (AdminOp::Reset, None, &ready, None, OpState::CheckingUsage),
            (AdminOp::Reset, None, &ready, Some(&closed), OpState::Idle),
            (AdminOp::Reset, None, &ready, Some(&counted), not_idle(Reason::Open(vec![Holder::Mapping]))),
            (AdminOp::Probe, None, &lost, None, OpState::Refused(RequestError::NotReady(id, Reason::HasVfs))),
            (AdminOp::Forget, None, &lost, None, OpState::Idle),
            (AdminOp::Forget, None, &ready, Some(&counted), OpState::Idle),
            (
                AdminOp::Forget,
                None,
                &ready,
                Some(&hidden),
                not_idle(Reason::Open(vec![Holder::Hidden("x".into())])),
            ),
            (AdminOp::Forget, None, &ready, Some(&away), not_idle(Reason::InterfaceAway)),
            (AdminOp::Uncordon, Some(&Stage::ResetDue), &ready, None, OpState::Cleaning),
            (AdminOp::Uncordon, Some(&Stage::Preparing), &ready, None, OpState::Idle),
            (AdminOp::Uncordon, None, &ready, None, OpState::Idle),
        ] {
            assert_eq!(OpState::of(op, id, stage, readiness, usage), state, "{op:?} {stage:?} {usage:?}");
        }
    }
}
