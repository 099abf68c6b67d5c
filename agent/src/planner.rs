//! Owns the controllers, hands them what has happened, and runs them in order.
//!
//! An `on_…` method takes one input. [`Planner::reconcile`] then draws the conclusions from the whole state, not
//! from the input, so a lost, repeated or late event changes nothing. There is no I/O here: the result is changed
//! records, and [`Effects`] for when those are stored.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use pcie_vfio::{Address, Function, GroupId};

use crate::config::{self, Config};
use crate::controller::admin::{self, Admin, Others};
use crate::controller::binding::{self, Bindings};
use crate::controller::drain::{Drained, Drains};
use crate::controller::health::{self, Health};
use crate::controller::inspection::{self, Inspections};
use crate::controller::lease::{self, Leases, Progress};
use crate::controller::membership::{self, Membership};
use crate::controller::pf::{self, Pfs};
use crate::controller::{Context, Effects, NodeStatus, drives, erase, identity, openers, slices};
use crate::controller::{jobs::Jobs, node_owner::NodeOwners, requests::Requests};
use crate::controller::{usage::UsageChecks, vf_settings::VfConfigs};
use crate::desired::{self, Desired};
use crate::device::{self, Host, Obstacle, Readiness};
use crate::job::{Job, JobKind, JobOutput, JobResult};
use crate::model::*;

/// A unit that comes or goes opens the way for more, so a pass has several rounds.
const MAX_ROUNDS: usize = 8;

/// What a [`Context`] borrows.
#[derive(Clone, Default)]
pub(crate) struct Node {
    pub(crate) now: Moment,
    /// Seconds since 1970.
    pub(crate) wall: u64,
    pub(crate) config: Arc<Config>,
    pub(crate) inventory: Arc<Inventory>,
    pub(crate) desired: Arc<Desired>,
    pub(crate) reports: Reports,
    pub(crate) requests: Vec<StartRequest>,
    pub(crate) records: Records,
    pub(crate) jobs: Jobs,
    pub(crate) usage: UsageChecks,
    pub(crate) health: Arc<HealthSample>,
    out: Effects,
}

impl Node {
    pub(crate) fn host(&self) -> Host<'_> {
        Host { inventory: &self.inventory, records: &self.records }
    }

    /// Each that is configured or still has a function, with the pool that has its cards.
    pub(crate) fn companion_pools(&self) -> BTreeMap<&PoolName, &Assignment> {
        let main =
            |of: &PoolName| self.desired.rules.keys().find(|it| it.is_pool(of.as_str(), Serve::DevicePlugin));
        let configured = self.config.companions.iter().filter_map(|rule| Some((&rule.name, main(&rule.of)?)));
        let units = self.records.units.values();
        let left = units.flat_map(|unit| unit.companions.iter().map(|(name, _)| (name, &unit.assignment)));
        left.chain(configured).collect()
    }

    /// None unless there is a pool of that name.
    pub(crate) fn pool_units(&self, name: &str) -> Option<Vec<UnitId>> {
        let named = |pool: &PoolName| pool.as_str() == name.trim();
        let has = |unit: &UnitRecord| {
            unit.pool().is_some_and(named) || unit.companions.iter().any(|it| named(&it.0))
        };
        let units =
            Vec::from_iter(self.records.units.iter().filter(|(_, unit)| has(unit)).map(|(id, _)| *id));
        let mut configured = self
            .desired
            .rules
            .keys()
            .filter_map(|it| Some(it.pool()?.0))
            .chain(self.companion_pools().into_keys());
        (!units.is_empty() || configured.any(named)).then_some(units)
    }

    fn context(&mut self) -> Context<'_> {
        Context {
            now: self.now,
            wall: self.wall,
            config: &self.config,
            inventory: &self.inventory,
            health: &self.health,
            desired: &self.desired,
            reports: &self.reports,
            requests: &self.requests,
            records: &mut self.records,
            jobs: &mut self.jobs,
            usage: &mut self.usage,
            out: &mut self.out,
        }
    }

    fn drop_answered_requests(&mut self) {
        self.requests.retain(|request| self.out.answers.iter().all(|(ticket, _)| *ticket != request.ticket));
    }
}

#[derive(Clone, Default)]
struct Controllers {
    pfs: Pfs,
    vf_configs: VfConfigs,
    bindings: Bindings,
    membership: Membership,
    leases: Leases,
    inspections: Inspections,
    requests: Requests,
    node_owners: NodeOwners,
    drains: Drains,
    health: Health,
    admin: Admin,
}

impl Controllers {
    fn round(&mut self, cx: &mut Context<'_>) {
        health::report_workers(cx);
        self.bindings.begin_round(cx);
        self.pfs.step(cx);
        self.vf_configs.step(cx, &self.pfs, &self.leases);
        slices::step(cx);
        drives::step(cx);
        let mut progress = BTreeMap::new();
        for id in Vec::from_iter(cx.records.units.keys().copied()) {
            progress.extend(self.step_unit(cx, id).into_iter().map(|(ticket, own)| ((ticket, id), own)));
        }
        self.membership.step(cx, &self.pfs, &mut self.bindings);
        self.bindings.restore_unwanted(cx, &self.pfs);
        pf::restore_autoprobe(cx, |cx, vf| {
            self.bindings.is_bound_for_vfio(cx, vf)
                || cx.unit_at(vf).is_some_and(|(_, unit)| device::holds_data(cx.host(), &unit))
        });
        self.requests.step(cx, &progress, &self.health);
        self.admin.step(cx, &mut Others { leases: &mut self.leases, membership: &mut self.membership });
        cx.out.status.problems.extend(self.leases.lost());
    }

    /// Its hardware, its lease, its removal and its health. Returns how far each container is that waits for it.
    fn step_unit(&mut self, cx: &mut Context<'_>, id: UnitId) -> Vec<(Ticket, Progress)> {
        let unit = cx.records.units[&id].clone();
        let readiness = self.readiness(cx, id, &unit);
        let (lost, parent) = (readiness.is_lost(), unit.functions[0].vf.map(|vf| vf.parent));
        let for_pf = parent.filter(|_| cx.inventory.has(unit.primary())).and_then(|pf| self.pfs.draining(pf));
        let unwanted = || desired::reason_to_remove(cx.desired, cx.host(), id, &unit, lost);
        let removal = for_pf.or_else(unwanted);
        if !lost {
            openers::search_if_due(cx, id, &unit);
        }
        let holds_data = |cx: &Context<'_>| !lost && device::holds_data(cx.host(), &unit);
        let needed = removal.is_none() || unit.lease.is_some() || holds_data(cx);
        let readiness = match self.bindings.step_unit(cx, id, readiness, needed) {
            Readiness::Ready if needed => self.inspections.step(cx, id, &unit),
            other => other,
        };
        membership::follow_rule(cx, id, &unit);
        let obstacles = |cx: &Context<'_>, unit: &UnitRecord, tenant: &Tenant| {
            let inspection =
                || self.inspections.is_due(cx, id, unit).then_some(Obstacle::Wait(Wait::Inspection));
            erase::obstacle(cx, unit, tenant).or_else(inspection)
        };
        let progress = lease::step(&mut self.leases, cx, id, &readiness, &obstacles);

        let unit = cx.records.units[&id].clone();
        if !lost {
            erase::step(cx, id, &unit, readiness == Readiness::Ready, self.leases.last_given(id));
        }
        let owner_due =
            readiness == Readiness::Ready && self.node_owners.step(cx, id, &unit, removal.is_some());
        match removal.clone().map(|why| Step::new(id, StepKind::Withdraw(unit.assignment.clone(), why))) {
            None => self.drains.end(id),
            // A unit stays while a `release` hook is owed, or its pool's hook would be lost.
            Some(_) if !lost && cx.host().owed_release(unit.primary()).is_some() => {}
            Some(step) if unit.lease.is_none() && holds_data(cx) => cx.wait(step, Wait::Erase),
            Some(step) => match self.drains.step(cx, id, &unit, lost, self.leases.last_given(id)) {
                Drained::Yes if !owner_due => {
                    cx.out.events.push(Event::Done(step));
                    self.membership.remove(cx, id);
                    return progress;
                }
                Drained::Yes | Drained::Checking => cx.out.status.steps.push(step),
                Drained::No(wait) => cx.wait(step, wait),
            },
        }
        self.health.step(cx, id, &unit, readiness, removal, &self.leases);
        progress
    }

    fn readiness(&self, cx: &Context<'_>, id: UnitId, unit: &UnitRecord) -> Readiness {
        let expected_vfs = unit.functions[0].vf.map_or(0, |vf| self.pfs.expected_vfs(vf.parent));
        let asked_for = cx.requests.iter().any(|request| request.ids.contains(&id));
        let given = unit.lease.is_some() || self.leases.allocation(id).is_some() || asked_for;
        let readiness =
            device::readiness(cx.host(), cx.health, unit, &cx.settings(unit), expected_vfs, given);
        let offline = || self.pfs.nvme.fault(cx, unit.functions[0].vf?);
        let lacks = || self.vf_configs.fault(unit.primary()).or_else(offline);
        (readiness == Readiness::Ready).then(lacks).flatten().unwrap_or(readiness)
    }
}

#[derive(Clone)]
pub(crate) struct Planner {
    pub(crate) node: Node,
    controllers: Controllers,
    /// The last inventory, with any gaps that `node.inventory` is spared.
    scanned: Arc<Inventory>,
    /// Why the files on disk are not the config in force.
    config_error: Option<ConfigError>,
    /// The revision of the records that `node.desired` is from, unless the config or the inventory has changed since.
    derived_from: Option<(u64, NodeRecord)>,
}

impl Planner {
    /// With the last good config in force.
    pub(crate) fn new(records: Records, inventory: Arc<Inventory>, now: Moment, wall: u64) -> Self {
        let config = config::from_stored(&records.config()).into();
        let node = Node { now, wall, config, inventory, records, ..Node::default() };
        let controllers = Controllers { leases: Leases::new(now), ..Controllers::default() };
        Self { scanned: node.inventory.clone(), node, controllers, config_error: None, derived_from: None }
    }

    pub(crate) fn reconcile(&mut self) -> Effects {
        for round in 1..=MAX_ROUNDS {
            self.node.drop_answered_requests();
            self.derive_desired();
            let cx = &mut self.node.context();
            let config = self.config_error.clone().map(Problem::from);
            let problems = config.into_iter().chain(cx.desired.problems.clone()).collect();
            let steps = cx.jobs.steps().collect();
            cx.out.status = NodeStatus { steps, problems, ..NodeStatus::default() };
            self.controllers.round(cx);
            if self.derived_from == Some(cx.records.revision()) {
                break;
            } else if round == MAX_ROUNDS {
                cx.out.wake = Some(cx.now);
            }
        }
        self.controllers.membership.end_pass();
        self.node.drop_answered_requests();
        std::mem::take(&mut self.node.out)
    }

    fn derive_desired(&mut self) {
        let Node { config, inventory, records, desired, usage, .. } = &mut self.node;
        if self.derived_from == Some(records.revision()) {
            return;
        }
        identity::remember_functions(inventory, records);
        *desired = desired::derive(config, Host { inventory, records }).into();
        identity::remember_rules(config, desired, inventory, records);
        self.derived_from = Some(records.revision());
        let exists = |id: &UnitId| records.units.contains_key(id);
        usage.retain(exists);
        self.controllers.leases.retain(exists);
        self.controllers.drains.retain(exists);
        self.controllers.inspections.retain(exists);
        self.controllers.health.retain(exists);
    }

    /// The config that the agent starts with.
    pub(crate) fn on_start(&mut self, config: Result<Config, ConfigError>) {
        self.on_config(config);
        let (node, boot) = (&mut self.node.records.node, &self.node.inventory.boot);
        if node.boot != *boot {
            // A first start is no boot: the host is at work.
            (node.config_from_boot, node.boot) = (!node.boot.0.is_empty(), boot.clone());
        }
    }

    pub(crate) fn on_config(&mut self, config: Result<Config, ConfigError>) {
        self.config_error = config.as_ref().err().cloned();
        config.into_iter().for_each(|config| self.put_in_force(config));
    }

    /// An error in the node's own files goes on being shown, since they are not read again.
    pub(crate) fn on_policies(&mut self, policies: Option<config::Source>) -> Result<(), ConfigError> {
        if self.node.config.takes_policies != Some(true) {
            let help = "add `policies = true` under [cluster], and run `agentctl apply`";
            let main = self.node.config.sources.first().map(|source| source.path.clone());
            return Err(ConfigError::of_file(main.unwrap_or_default(), "this node takes no policies", help));
        }
        let config = config::parse(config::with_policies(&self.node.config.sources, policies)?)?;
        self.put_in_force(config);
        Ok(())
    }

    fn put_in_force(&mut self, config: Config) {
        if config.sources == self.node.config.sources {
            return;
        }
        self.node.records.set_config(&config::to_stored(&config.sources));
        self.node.records.node.config_from_boot = false;
        self.node.jobs.clear_failures(None);
        self.node.out.events.push(Event::Config);
        (self.node.config, self.derived_from) = (config.into(), None);
    }

    /// An operator has run `apply` or `give-back`, and the inventory is from after that.
    pub(crate) fn on_apply(&mut self, give_back: bool) {
        let (Node { inventory, records, jobs, .. }, own) = (&mut self.node, &mut self.controllers);
        jobs.clear_failures(None);
        own.pfs.on_apply();
        own.bindings.on_apply();
        own.leases.on_apply();
        inspection::on_apply(records);
        records.node.config_from_boot &=
            std::mem::replace(&mut records.node.given_back, give_back) == give_back;
        if !give_back {
            identity::forget_past_uses(inventory, records);
        }
    }

    pub(crate) fn on_inventory(&mut self, scanned: Arc<Inventory>) {
        let (node, own) = (&mut self.node, &mut self.controllers);
        let inventory = slices::without_gaps(scanned.clone(), &node.inventory, &node.jobs);
        self.scanned = scanned;
        let before = std::mem::replace(&mut node.inventory, inventory.clone());
        self.derived_from.take_if(|_| !Arc::ptr_eq(&before, &inventory));
        for (address, function) in &inventory.functions {
            let (old, unit) = (before.functions.get(address), node.desired.unit_of.get(address));
            // What has failed at a PF may work with another driver, or now that it has a link. NVIDIA's script
            // changes the driver itself.
            let link = |of: &Inventory| of.port(*address).map(Port::state);
            if node.desired.pfs.contains_key(address)
                && (link(&inventory) > link(&before)
                    || (old.is_some_and(|old| old.driver != function.driver)
                        && node.jobs.at(*address).is_none()))
            {
                node.jobs.clear_failures(Some((*address).into()));
            }
            if old.is_some_and(|old| Arc::ptr_eq(old, function)) {
                continue;
            }
            let old = old.filter(|old| old.incarnation == function.incarnation);
            if old.is_none() {
                own.membership.on_new_function(*address, node.now);
                own.vf_configs.forget(*address);
                node.jobs.clear_failures(Some((*address).into()));
            }
            unit.inspect(|id| node.usage.hint(**id, node.now));
            unit.filter(|_| old.is_none_or(|old| old.driver != function.driver))
                .inspect(|id| node.usage.invalidate(**id, node.now));
        }
    }

    pub(crate) fn on_health(&mut self, sample: Arc<HealthSample>) {
        self.node.health = sample;
        self.controllers.health.on_sample(&mut self.node.context());
    }

    pub(crate) fn on_unwritten(&mut self, units: BTreeMap<UnitId, Reason>) {
        self.controllers.health.on_unwritten(units);
    }

    pub(crate) fn on_opened(&mut self, group: Option<GroupId>) {
        openers::on_opened(&mut self.node.context(), group);
    }

    pub(crate) fn on_nvme_started(&mut self, address: Address) {
        self.controllers.pfs.nvme.on_started(address, self.node.now);
    }

    pub(crate) fn on_usage(&mut self, id: UnitId, depth: Depth, usage: Arc<Usage>) {
        openers::on_usage(&mut self.node.context(), id, depth, usage);
    }

    pub(crate) fn on_allocate(&mut self, id: UnitId, allocation: PendingAllocation) {
        if self.node.records.units.contains_key(&id) {
            self.controllers.leases.on_allocate(id, allocation);
        }
    }

    pub(crate) fn on_request(&mut self, request: StartRequest) {
        self.node.requests.push(device::request_for_units(&self.node.records, request));
    }

    pub(crate) fn on_report(&mut self, serve: Serve, report: Report) {
        self.node.reports.add(serve, device::report_of_units(&self.node.records, report), self.node.now);
    }

    pub(crate) fn on_unprepare(&mut self, claim: &Uid) {
        self.controllers.leases.on_unprepare(&mut self.node.context(), claim);
    }

    /// See [`Admin::on_command`].
    pub(crate) fn on_admin(
        &mut self,
        op: AdminOp,
        device: &str,
        ticket: Option<Ticket>,
    ) -> Result<Option<Outcome>, RequestError> {
        if let Some(units) = self.node.pool_units(device) {
            let pool = PoolName::unchecked(device.trim());
            return admin::on_pool_command(&mut self.node.context(), op, pool, &units).map(Some);
        }
        let (address, own) = (desired::find_function(self.node.host(), device)?, &mut self.controllers);
        let others = &mut Others { leases: &mut own.leases, membership: &mut own.membership };
        own.admin.on_command(&mut self.node.context(), others, op, address, ticket)
    }

    /// For a job that changes the inventory, that must be from after its end.
    pub(crate) fn on_job_finished(&mut self, job: &Job, result: JobResult) {
        let progress = self.node.jobs.finish(job);
        if !Arc::ptr_eq(&self.scanned, &self.node.inventory) {
            self.on_inventory(self.scanned.clone());
        }
        let (cx, own) = (&mut self.node.context(), &mut self.controllers);
        for id in job.touches.iter().filter_map(|at| cx.desired.unit_of.get(at)) {
            cx.usage.invalidate(*id, cx.now);
        }
        let result = match (&job.kind, result) {
            (JobKind::ConfigureVfs(vfs), Ok(JobOutput::Vfs(results))) => {
                own.vf_configs.on_job_done(cx, vfs, results)
            }
            (_, result) => result,
        };
        match &result {
            Ok(JobOutput::Overrides(_) | JobOutput::Probed(_)) => {}
            Ok(output) if job.is_news(output) => {
                cx.jobs.clear_failure(&job.step);
                cx.out.events.push(Event::Done(job.step.clone()));
            }
            Ok(_) => cx.jobs.clear_failure(&job.step),
            Err(error) => {
                // The lock of a worker that is stuck keeps all work away from here on.
                let retried = job.ticket.is_none() && job.kind.is_retried_after(error);
                if matches!(error, JobError::Stuck(_))
                    || (retried && cx.jobs.note_failure(&job.step, error, cx.now))
                {
                    cx.out.events.push(Event::Failed(job.step.clone(), error.clone()));
                }
            }
        }
        match job.kind {
            JobKind::ReadOverrides(_) | JobKind::Take(..) | JobKind::GiveBack(_) | JobKind::Rebind(_) => {
                binding::on_job_finished(cx, job, &result)
            }
            JobKind::ConfigureVfs(ref vfs) if result.as_ref().is_err_and(JobError::is_unstored) => {
                own.vf_configs.on_unstored(vfs)
            }
            JobKind::NvmeVfs(_) => own.pfs.nvme.on_job_finished(cx, job, &result),
            JobKind::Inspect { .. } => own.inspections.on_job_finished(cx, job, &result),
            JobKind::Erase(..) => erase::on_job_finished(cx, job, progress, &result),
            JobKind::CheckHostUse if result.is_ok() => own.membership.on_checked(job.touches[0]),
            JobKind::SetVfs(..) | JobKind::FinishVfs(..) if result.is_ok() => pf::on_job_done(cx, job),
            _ if job.kind.is_reset() || matches!(job.kind, JobKind::Hook(..)) => {
                if let Some((id, error)) = lease::on_job_finished(&mut own.leases, cx, job, &result) {
                    own.requests.on_prepare_failed(cx, id, &error);
                }
            }
            _ => {}
        }
        cx.out.answers.extend(job.ticket.map(|ticket| (ticket, admin::answer(job, result))));
    }

    /// For a copy: whoever waits, and whatever check is under way, is the original's.
    pub(crate) fn detach(&mut self) {
        self.node.requests.clear();
        self.node.usage.cancel_checks();
        self.controllers.admin = Admin::default();
    }

    /// The units of the container that was given this one last, if that has several.
    pub(crate) fn together(&self, id: UnitId) -> &[UnitId] {
        // A container is made right after its request, and some seconds after its Allocate.
        let asking =
            self.node.requests.iter().map(|it| &it.ids).rfind(|ids| ids.len() > 1 && ids.contains(&id));
        let allocated = self.controllers.leases.allocation(id).map(|allocation| &allocation.together);
        let leased = self.node.records.units.get(&id).and_then(|unit| Some(&unit.lease.as_ref()?.together));
        asking.or(allocated).or(leased).map_or(&[], Vec::as_slice)
    }

    /// The functions of units, their PFs, and the ports above them.
    pub(crate) fn health_targets(&self) -> HealthTargets {
        let inventory = &self.node.inventory;
        let functions = inventory.present(self.node.desired.unit_of.keys().copied());
        let near = |it: &Arc<Function>| [Some(it.address), it.parent(), it.bridges.last().copied()];
        let is_vf = |address: &Address| inventory.functions.get(address).is_some_and(|it| it.vf.is_some());
        let (vfs, others) =
            BTreeSet::from_iter(functions.iter().flat_map(near).flatten()).into_iter().partition(is_vf);
        HealthTargets { vfs, others }
    }
}
