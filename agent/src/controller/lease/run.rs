//! Runs the lease rules for a unit, and carries their verdicts into records and jobs.

use std::time::Duration;

use itertools::Itertools;

use super::ledger::{Leases, note_failure, note_step};
use super::rules::{Ending, Next, Situation};
use crate::controller::Context;
use crate::controller::jobs::Attempt;
use crate::device::{Obstacle, Readiness, ResetPlan};
use crate::job::{Hook, Job, JobKind, JobResult, leaves_it_bound};
use crate::model::*;

/// How long the end of a lease may be held up before that is a problem.
const CLEANUP_PATIENCE: Duration = Duration::from_secs(60);
/// A VF keeps its settings while its PF is being drained, and the drain may be waiting for this very claim.
const VF_SETTINGS_PATIENCE: Duration = Duration::from_secs(10);

/// How far a unit is with one request.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Progress {
    Granted,
    Waiting(Wait),
    Refused(Reason),
}

/// What other controllers hold against a tenant's start on a unit.
type Obstacles<'a> = &'a dyn Fn(&Context<'_>, &UnitRecord, &Tenant) -> Option<Obstacle>;

/// Returns how far each container is that waits for the unit.
pub(crate) fn step(
    leases: &mut Leases,
    cx: &mut Context<'_>,
    id: UnitId,
    readiness: &Readiness,
    obstacles: Obstacles<'_>,
) -> Vec<(Ticket, Progress)> {
    let unit = cx.records.units[&id].clone();
    leases.follow_reports(cx, id, &unit);
    quarantine_if_release_owed(cx, &unit, readiness);
    let ours = |it: &&StartRequest| it.ids.contains(&id) && it.is_for(&unit.assignment);
    let (requests, mut progress) = (Vec::from_iter(cx.requests.iter().rev().filter(ours)), Vec::new());
    if requests.is_empty() {
        run(leases, cx, id, readiness, obstacles, None);
    }
    for request in &requests {
        // The kubelet goes on waiting for a pod that it has dropped, and that pod's request must not
        // pass for a sign that the next one is gone.
        let latest = &requests[0].tenant;
        let own = match unit.is_one_device_to_kubelet(latest) && latest.uid != request.tenant.uid {
            true => Some(Progress::Refused(Reason::Reallocated(latest.clone().into()))),
            false => run(leases, cx, id, readiness, obstacles, Some(request)),
        };
        progress.extend(own.map(|own| (request.ticket, own)));
    }
    quarantine_if_release_owed(cx, &unit, readiness);
    if let (Readiness::Lost(why), Some(lease), None) = (readiness, &unit.lease, &cx.records.units[&id].lease)
    {
        leases.note_lost(id, lease.tenant.clone(), why.clone());
    }
    progress
}

fn quarantine_if_release_owed(cx: &mut Context<'_>, unit: &UnitRecord, readiness: &Readiness) {
    let owed = cx.host().owed_release(unit.primary()).filter(|_| !readiness.is_lost());
    if let Some(owed) = owed.filter(|_| cx.host().quarantine_reason([unit.primary()]).is_none()) {
        let tenant = cx.records.node.owed_releases[owed].tenant.clone();
        cx.quarantine(unit.primary(), Quarantine::ReleaseOwed(tenant));
    }
}

/// Goes on until the rules come to rest. Each turn that does not return moves the lease one stage on.
fn run(
    leases: &mut Leases,
    cx: &mut Context<'_>,
    id: UnitId,
    readiness: &Readiness,
    obstacles: Obstacles<'_>,
    request: Option<&StartRequest>,
) -> Option<Progress> {
    loop {
        let (unit, changed, dropped) =
            (cx.records.units[&id].clone(), leases.changed(id), leases.dropped(id));
        let by_id = || cx.reports.all().filter(|it| it.began > changed).find_map(|it| it.holders(id).first());
        let by_function = || unit.addresses().skip(1).find_map(|address| cx.given_out(address, changed));
        let reported = unit.lease.is_none().then(|| by_id().or_else(by_function)).flatten();
        let undisturbed = request.is_none() && reported.is_none() && dropped.is_none();
        if undisturbed && unit.stage().is_none_or(Stage::is_held) {
            return None;
        } else if let Some(work) = cx.busy(unit.addresses()) {
            return Some(Progress::Waiting(work));
        }
        let asked = request.map(|request| request.at).unwrap_or_default();
        let since = |depth| {
            if depth == Depth::Quick { asked } else { asked.max(changed).max(dropped.unwrap_or_default()) }
        };
        let [quick, full] =
            [Depth::Quick, Depth::Pods].map(|depth| Some(cx.usage.fresh(id, since(depth), depth, cx.now)?.0));
        let (settings, kind) = (cx.settings(&unit), unit.assignment.kind());
        let functions = cx.inventory.present(unit.addresses());
        let on_vfio = functions.iter().find(|function| function.on_vfio());
        let situation = Situation {
            boot: &cx.inventory.boot,
            unit: &unit,
            settings: &settings,
            readiness,
            quarantine: cx.host().quarantine_reason(unit.addresses()),
            reset: kind.reset_plan(cx.host(), &functions, settings.reset),
            lacks_reset: cx.host().lacks_reset(&unit).filter(|_| settings.reset == ResetPolicy::Required),
            moved_to_vfio: on_vfio.filter(|_| !kind.has_vfio_nodes()).and_then(|it| it.driver.clone()),
            request: request.map(|request| &request.tenant),
            obstacle: request.and_then(|request| obstacles(cx, &unit, &request.tenant)),
            reported,
            dropped: dropped.is_some(),
            quick_check: quick.as_deref(),
            full_check: full.as_deref(),
        };
        let (wait, depth) = match (situation.next(), request) {
            (Next::Refuse(why), _) => return Some(Progress::Refused(why)),
            (Next::Grant, Some(request)) => {
                leases.grant(cx, id, request, quick.and_then(|usage| usage.namespace.clone()));
                return Some(Progress::Granted);
            }
            (Next::Check(depth), _) => (None, Some(depth)),
            (Next::Wait(wait, depth), _) => (Some(wait), depth),
            (Next::Reset, _) => match cx.attempt(&Step::new(id, StepKind::Reset)) {
                Attempt::Due => {
                    start_reset(cx, id, situation.reset, None);
                    continue;
                }
                Attempt::Delayed(error) | Attempt::Refused(error) | Attempt::Failed { error, .. } => {
                    (Some(Wait::ResetRetry(error)), None)
                }
            },
            (Next::Rest | Next::Grant, _) => return None,
            (Next::Start, Some(request)) if awaits_vf_settings(cx, &unit, request) => {
                (Some(Wait::VfSettings), None)
            }
            (change, _) => {
                apply(leases, cx, id, change, request);
                continue;
            }
        };
        depth.and_then(|depth| cx.check_usage(id, &unit, since(depth), depth));
        let wait = leases.wait_for(id, wait);
        if let Some(lease) =
            unit.lease.as_ref().filter(|lease| request.is_none_or(|it| it.tenant.uid != lease.tenant.uid))
        {
            cx.out.status.wants_reports.extend(request.map(|_| lease.tenant.serve()));
            if !cx.waits_until(dropped.unwrap_or(changed) + CLEANUP_PATIENCE)
                && (dropped.is_some() || !lease.stage.is_held())
            {
                let problem = Issue::CannotClean(lease.tenant.clone(), wait.clone()).at(id);
                note_failure(cx, id, LeaseStep::Delayed, &problem.reason());
                cx.problem(problem);
            }
            cx.wait(Step::new(id, StepKind::Release(lease.tenant.clone())), wait.clone());
        }
        return Some(Progress::Waiting(wait));
    }
}

/// A claim's CNI plugin runs only after the answer, so what the last holder has left in a VF can be undone first.
fn awaits_vf_settings(cx: &mut Context<'_>, unit: &UnitRecord, request: &StartRequest) -> bool {
    let configured = cx.records.functions.get(&unit.primary()).and_then(|record| record.configured.as_ref());
    request.tenant.serve() == Serve::Dra
        && configured.is_some_and(|configured| configured.stale)
        && cx.waits_until(request.at + VF_SETTINGS_PATIENCE)
}

fn apply(
    leases: &mut Leases,
    cx: &mut Context<'_>,
    id: UnitId,
    change: Next<'_>,
    request: Option<&StartRequest>,
) {
    let unit = &cx.records.units[&id].clone();
    match (change, request, &unit.lease) {
        (Next::Reserve(holding @ Holding { resource, tenant }), ..) => {
            // A claim says for itself when it starts.
            let adopted = tenant.claim.is_none()
                && (unit.inherited || !unit.assignment.is_pool(resource, tenant.serve()));
            let stage = if adopted { Stage::Preparing } else { Stage::Reserved };
            leases.begin(cx, id, holding.clone(), stage, adopted);
        }
        (Next::Start, Some(StartRequest { pool, tenant, .. }), None) => {
            // A container can restart before the first report.
            let adopted = unit.inherited && cx.usage.found_with(id) == Some(&tenant.uid);
            let holding = Holding { resource: pool.to_string(), tenant: tenant.clone() };
            leases.begin(cx, id, holding, Stage::Preparing, adopted);
        }
        (Next::Start, Some(request), Some(_)) => {
            cx.records.edit_lease(id, |lease| lease.resource = request.pool.to_string());
            leases.enter(cx, id, Stage::Preparing);
        }
        (Next::Enter(stage), ..) => leases.enter(cx, id, stage),
        (Next::Hook(hook), _, Some(lease)) => start_hook(cx, id, unit, &lease.tenant, hook),
        (Next::End(Ending::HookMissed), ..) => leases.end_unreleased(cx, id, &Quarantine::ReleaseMissed),
        (Next::End(Ending::Dirty), ..) if unit.reset_state != ResetState::Failed => {
            leases.end(cx, id, ResetState::Used(cx.boot()))
        }
        (Next::End(_), ..) => leases.end(cx, id, unit.reset_state.clone()),
        (other, ..) => unreachable!("{other:?} is no change of a lease"),
    }
}

fn start_hook(cx: &mut Context<'_>, id: UnitId, unit: &UnitRecord, tenant: &Tenant, kind: HookKind) {
    let settings = cx.settings(unit);
    let variables = [
        ("PCIE_POOL", list(unit.pool())),
        ("PCIE_DEVICE", id.to_string()),
        ("PCIE_ADDRESSES", unit.addresses().join(",")),
        ("PCIE_POD_UID", list(tenant.pods.last().map(|pod| &pod.uid))),
    ];
    let argv = if kind == HookKind::Prepare { &settings.prepare } else { &settings.release }.clone();
    let variables = variables.map(|(name, value)| (name.into(), value)).into();
    let hook = JobKind::Hook(kind, Hook { argv, variables, timeout: settings.hook_timeout });
    cx.start(Job::new(Step::new(id, StepKind::Hook(kind, tenant.clone())), hook, unit.addresses()));
}

pub(crate) fn start_reset(cx: &mut Context<'_>, id: UnitId, plan: ResetPlan, ticket: Option<Ticket>) {
    let unit = cx.records.units[&id].clone();
    let kind = match plan {
        ResetPlan::None => JobKind::Reset(Vec::new()),
        ResetPlan::Functions(addresses) => JobKind::Reset(addresses),
        ResetPlan::Unbound(address) => JobKind::ResetUnbound(cx.prepare_rebind(address)),
        ResetPlan::Bus(functions) => JobKind::ResetBus(functions),
        ResetPlan::Remake(slice) => JobKind::RemakeSlice(slice),
    };
    let job = Job::new(Step::new(id, StepKind::Reset), kind, unit.addresses());
    cx.start(Job { idle: cx.host().expect_idle(unit.addresses()), ticket, ..job });
}

/// For a reset or a hook. Returns the error for the containers that wait for the unit, if they must not start.
pub(crate) fn on_job_finished(
    leases: &mut Leases,
    cx: &mut Context<'_>,
    job: &Job,
    result: &JobResult,
) -> Option<(UnitId, RequestError)> {
    let (address, boot) = (job.touches[0], cx.boot());
    if matches!(job.kind, JobKind::ResetUnbound(_)) && leaves_it_bound(result) {
        cx.records.functions.edit(address, |record| (record.original, record.moving) = (None, false));
    }
    let (id, unit) = cx.unit_at(address)?;
    let step = match job.kind {
        JobKind::Hook(HookKind::Prepare, _) => LeaseStep::Prepare,
        JobKind::Hook(HookKind::Release, _) => LeaseStep::Release,
        _ => LeaseStep::Reset,
    };
    if result.is_ok() {
        cx.records.edit_lease(id, |lease| note_step(lease, step));
    }
    let reset_state = match (step, result) {
        (LeaseStep::Prepare, Err(error)) if error.is_unstored() => {
            return Some((id, RequestError::NotStored));
        }
        (_, Err(JobError::Stuck(_))) => None,
        (_, Err(error)) if error.is_harmless() => None,
        (_, Err(error)) if error.forbids_bus_reset() => {
            cx.records.functions.edit(address, |record| record.no_bus_reset = Some(boot));
            None
        }
        (LeaseStep::Reset, Ok(_)) => Some(ResetState::Clean(boot)),
        (LeaseStep::Reset, Err(error)) => {
            cx.quarantine(address, Quarantine::Failed(error));
            note_failure(cx, id, LeaseStep::ResetFailed, error);
            Some(ResetState::Failed)
        }
        (LeaseStep::Prepare, Err(error)) => {
            return Some((id, RequestError::PrepareFailed(id, error.clone().into())));
        }
        (LeaseStep::Prepare, Ok(_)) => {
            if unit.stage().is_some_and(Stage::is_held) {
                leases.enter(cx, id, Stage::Active(boot));
            }
            None
        }
        // The `release` hook.
        (_, Ok(_)) => {
            leases.enter(cx, id, Stage::ResetDue);
            None
        }
        (_, Err(error)) => {
            cx.quarantine(address, Quarantine::ReleaseFailed(error));
            leases.end_unreleased(cx, id, &Quarantine::ReleaseFailed(error));
            None
        }
    }?;
    match unit.stage().is_some_and(Stage::is_cleaning) {
        true => leases.end(cx, id, reset_state),
        false => cx.records.units.edit(id, |unit| unit.reset_state = reset_state),
    }
    None
}
