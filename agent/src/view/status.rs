//! Pools, pending work and problems.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use pcie_agent_api as api;

use super::Snapshot;
use super::convert::{problem, step, texts};
use crate::config::unapplied;
use crate::controller::UnitState;
use crate::desired::find_function;
use crate::model::*;
use crate::planner::Node;

pub(crate) fn status(snapshot: &Snapshot, config: &Path) -> api::Status {
    let records = &snapshot.node().records;
    let bound = records.units.values().filter(|unit| unit.assignment.pool().is_none()).count();
    api::Status {
        version: env!("CARGO_PKG_VERSION").into(),
        pools: pools(snapshot),
        pending: snapshot.status.steps.iter().map(step).collect(),
        problems: problems(snapshot),
        bound: bound.try_into().unwrap_or(u32::MAX),
        given_back: records.node.given_back,
        config: config.display().to_string(),
        unapplied: texts(
            unapplied(config, &snapshot.node().config.sources).iter().map(|path| path.display()),
        ),
    }
}

fn pools(snapshot: &Snapshot) -> Vec<api::PoolStatus> {
    let (node, mut pools) = (snapshot.node(), BTreeMap::new());
    for assignment in node.desired.rules.keys().chain(node.desired.settings.keys()) {
        assignment.pool().map(|key| pools.entry(key).or_insert_with(|| empty_pool(node, assignment, key)));
    }
    for (name, of) in node.companion_pools() {
        let retiring =
            node.records.node.given_back || node.config.companions.iter().all(|rule| rule.name != *name);
        let (key, companion_of) = ((name, Serve::DevicePlugin), of.pool().map(|(of, _)| of.to_string()));
        pools.entry(key).or_insert(api::PoolStatus { retiring, companion_of, ..empty_pool(node, of, key) });
    }
    for (_, unit, status) in snapshot.units() {
        let companions = unit.companions.iter().map(|(name, _)| (name, Serve::DevicePlugin));
        for key in unit.assignment.pool().into_iter().chain(companions) {
            let Some(pool) = pools.get_mut(&key) else { continue };
            pool.total += 1;
            pool.leased += u32::from(unit.lease.is_some());
            pool.unhealthy += u32::from(status.unhealthy.is_some());
            pool.cordoned += u32::from(unit.addresses().any(|it| node.records.node.cordons.contains(&it)));
            pool.free += u32::from(status.state == UnitState::Free && status.unhealthy.is_none());
        }
    }
    pools.into_values().collect()
}

fn empty_pool(node: &Node, assignment: &Assignment, (name, serve): (&PoolName, Serve)) -> api::PoolStatus {
    let report = node.reports.get(serve);
    let registered = report.is_some_and(|report| report.registered.contains(name.as_str()));
    let silence = if report.is_some() { "has not registered it yet" } else { "is not connected" };
    let problem = report.and_then(|report| report.problems.get(name.as_str()).cloned());
    api::PoolStatus {
        name: name.to_string(),
        serve: serve.to_string(),
        driver: assignment.kind().to_string(),
        inject: node.desired.settings_of(assignment).inject.to_string(),
        registered,
        reason: problem.or((!registered).then(|| format!("{} {silence}", serve.program()))),
        retiring: !node.desired.rules.contains_key(assignment),
        ..api::PoolStatus::default()
    }
}

pub(crate) fn problems(snapshot: &Snapshot) -> Vec<api::Problem> {
    let node = snapshot.node();
    // A pool that is not registered at all is normal on a host without a kubelet.
    let reported = node.reports.all();
    let unserved =
        reported.flat_map(|it| it.problems.iter().filter(|(pool, _)| it.registered.contains(*pool)));
    let unserved =
        unserved.map(|(pool, why)| Issue::NotServed { pool: pool.clone(), why: why.clone() }.general());
    let early =
        node.records.units.iter().filter(|(_, unit)| node.desired.settings_of(&unit.assignment).early);
    let late = early.filter(|(_, unit)| unit.functions.iter().any(Fingerprint::needs_host_driver));
    let mut more = Vec::from_iter(unserved.chain(late.map(|(id, _)| Issue::NotEarly.at(*id))));
    let unconfined =
        |unit: &UnitRecord| node.inventory.functions.get(&unit.primary()).is_some_and(|it| it.no_iommu);
    let unconfined =
        Vec::from_iter(node.records.units.iter().filter(|(_, unit)| unconfined(unit)).map(|(id, _)| *id));
    more.extend((!unconfined.is_empty()).then(|| Issue::NoIsolation(unconfined).general()));
    let unreset = node.records.units.iter().filter(|(_, unit)| {
        (unit.pool().is_some() && unit.assignment.kind().has_vfio_nodes())
            && node.desired.settings_of(&unit.assignment).reset == ResetPolicy::Auto
            && node.host().lacks_reset(unit).is_some()
    });
    let unreset = Vec::from_iter(unreset.map(|(id, _)| *id));
    more.extend((!unreset.is_empty()).then(|| Issue::NeverReset(unreset).general()));
    for (card, links) in &node.health.links {
        more.extend(
            links.iter().find(|link| link.is_narrow()).map(|link| Issue::NarrowLink(link.clone()).at(*card)),
        );
    }
    snapshot.status.problems.iter().chain(&snapshot.problems).chain(&more).map(problem).collect()
}

/// One for each drive that is erased after a holder.
pub(crate) fn erase_notices(node: &Node) -> impl Iterator<Item = Problem> {
    node.records.units.iter().filter_map(|(id, unit)| {
        let wipe = node.desired.settings_of(&unit.assignment).wipe;
        (wipe != Wipe::Never).then(|| Issue::WillErase(unit.functions[0].serials().next(), wipe).at(*id))
    })
}

/// The steps that the config asks for.
pub(crate) fn pending(snapshot: &Snapshot) -> Vec<api::Step> {
    snapshot.status.steps.iter().filter(|step| step.is_from_config()).map(step).collect()
}

/// What a command has begun at this device's unit, or at this pool's units, and has yet to end.
pub(crate) fn pending_at(snapshot: &Snapshot, op: AdminOp, device: &str) -> Vec<api::Step> {
    let node = snapshot.node();
    let unit = find_function(node.host(), device)
        .ok()
        .and_then(|at| Some(Subject::from(*node.desired.unit_of.get(&at)?)));
    let of_pool = node.pool_units(device).filter(|_| op == AdminOp::Cordon).unwrap_or_default();
    let units = BTreeSet::from_iter(of_pool.into_iter().map(Subject::from).chain(unit));
    let own = snapshot.status.steps.iter().filter(|it| units.contains(&it.subject)).filter_map(|it| {
        match (op, it.action()) {
            (AdminOp::Cordon, Action::Withdraw) => Some(step(it)),
            (AdminOp::Uncordon, Action::Release | Action::Reset | Action::Erase) => {
                Some(step(&Step { waiting_for: it.waiting_for.clone().or(Some(Wait::End)), ..it.clone() }))
            }
            _ => None,
        }
    });
    own.collect()
}
