//! Feeds the planner, and sorts its effects by the thread that they are for. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tokio::sync::oneshot;

use super::handle::ReconcilerHandle;
use super::messages::{Batch, Command, Input, Published, Purpose, Reply, ScanRequest};
use crate::config::{Config, Source};
use crate::controller::NodeStatus;
use crate::job::{Job, JobResult, UsageQuery};
use crate::model::*;
use crate::observe::ScanScope;
use crate::offer::Offer;
use crate::planner::Planner;
use crate::view::Snapshot;

#[derive(Default)]
pub(super) struct Output {
    pub(super) batch: Batch,
    pub(super) queries: Vec<UsageQuery>,
    pub(super) scans: Vec<ScanRequest>,
}

/// What the planner must not be given until the inventory is from after it.
enum Deferred {
    Job(Arc<Job>, JobResult),
    Reload(Result<Config, ConfigError>, Option<Reply>),
    ReloadPolicies(Option<Source>, Reply),
    GiveBack(Reply),
}

pub(super) struct Reconciler {
    planner: Planner,
    handle: Arc<ReconcilerHandle>,
    status: Arc<NodeStatus>,
    published: Published,
    health_targets: HealthTargets,
    waiters: BTreeMap<Ticket, (Reply, Purpose)>,
    last_ticket: u64,
    deferred: Vec<(Moment, Deferred)>,
    snapshots: Vec<(bool, oneshot::Sender<Snapshot>)>,
    out: Output,
    /// When a pass is due even without an input.
    pub(super) due: Option<Moment>,
}

impl Reconciler {
    pub(super) fn new(planner: Planner, handle: Arc<ReconcilerHandle>) -> Self {
        Self {
            due: Some(planner.node.now),
            planner,
            handle,
            status: Arc::default(),
            published: Published::default(),
            health_targets: HealthTargets::default(),
            waiters: BTreeMap::new(),
            last_ticket: 0,
            deferred: Vec::new(),
            snapshots: Vec::new(),
            out: Output::default(),
        }
    }

    /// `wall` is in seconds since 1970.
    pub(super) fn tick(&mut self, inputs: Vec<Input>, now: Moment, wall: u64) -> Output {
        (self.planner.node.now, self.planner.node.wall) = (now, wall);
        // Allocations come before the inputs, since an Allocate comes before whatever follows from it.
        self.handle.new_allocations().into_iter().for_each(|(id, it)| self.planner.on_allocate(id, it));
        let only_reads = inputs.iter().all(|input| matches!(input, Input::Command(Command::Snapshot { .. })));
        inputs.into_iter().for_each(|input| self.take(input));
        if !only_reads || self.due.is_some_and(|due| due <= now) {
            self.reconcile();
        }
        self.out.batch.changes = self.planner.node.records.drain_changes();
        for (stored, reply) in self.snapshots.drain(..) {
            let snapshot =
                Snapshot { planner: self.planner.clone(), status: self.status.clone(), problems: Vec::new() };
            if stored { self.out.batch.snapshots.push((reply, snapshot)) } else { drop(reply.send(snapshot)) }
        }
        std::mem::take(&mut self.out)
    }

    fn take(&mut self, input: Input) {
        match input {
            Input::Command(command) => self.handle_command(command),
            Input::Health(sample) => self.planner.on_health(sample),
            Input::Unwritten(units) => self.planner.on_unwritten(units),
            Input::Opened(group) => self.planner.on_opened(group),
            Input::NvmeStarted(address) => self.planner.on_nvme_started(address),
            Input::Progress(job, progress) => self.planner.node.jobs.on_progress(job, progress),
            Input::Usage(answers) => answers.into_iter().for_each(|answer| self.on_usage(answer)),
            Input::Inventory(inventory, began) => {
                self.planner.on_inventory(inventory);
                let due = Vec::from_iter(self.deferred.extract_if(.., |(at, _)| *at <= began));
                due.into_iter().for_each(|(_, deferred)| self.resume(deferred));
            }
            Input::Finished(job, result) => {
                let surprised = matches!(result, Err(JobError::Outdated | JobError::Stuck(_)));
                if job.kind.changes_inventory() || surprised {
                    self.defer(ScanScope::of(job.touches.clone()), Deferred::Job(job, result));
                } else {
                    self.planner.on_job_finished(&job, result);
                }
            }
        }
    }

    fn on_usage(&mut self, (id, depth, usage): UsageAnswer) {
        let node = &self.planner.node;
        let Some(unit) = node.records.units.get(&id) else { return };
        if usage.inventory_is_stale || (!usage.open && node.host().looks_open(unit.addresses())) {
            self.out.scans.push(ScanRequest::Asked(ScanScope::of(unit.addresses()), node.now));
        }
        self.planner.on_usage(id, depth, usage.into());
    }

    fn defer(&mut self, scope: ScanScope, deferred: Deferred) {
        self.out.scans.push(ScanRequest::Asked(scope, self.planner.node.now));
        self.deferred.push((self.planner.node.now, deferred));
    }

    fn resume(&mut self, deferred: Deferred) {
        let (reply, give_back, error) = match deferred {
            Deferred::Job(job, result) => return self.planner.on_job_finished(&job, result),
            Deferred::ReloadPolicies(policies, reply) => {
                let answer = self.planner.on_policies(policies).map(|()| Outcome::Accepted);
                let answer = answer.map_err(|error| RequestError::Config(error.into()));
                return self.out.batch.answers.push((reply, Purpose::Apply, answer));
            }
            Deferred::GiveBack(reply) => (reply, true, None),
            Deferred::Reload(config, reply) => {
                let error = config.as_ref().err().cloned();
                self.planner.on_config(config);
                let Some(reply) = reply else { return };
                (reply, false, error)
            }
        };
        if error.is_none() {
            self.planner.on_apply(give_back);
        }
        let answer = error.map_or(Ok(Outcome::Accepted), |error| Err(RequestError::Config(error.into())));
        self.out.batch.answers.push((reply, Purpose::Apply, answer));
    }

    fn ticket(&mut self, reply: Reply, purpose: Purpose) -> Ticket {
        self.last_ticket += 1;
        self.waiters.insert(Ticket(self.last_ticket), (reply, purpose));
        Ticket(self.last_ticket)
    }

    fn answer(&mut self, ticket: Ticket, answer: Answer) {
        let waiter = self.waiters.remove(&ticket);
        self.out.batch.answers.extend(waiter.map(|(reply, purpose)| (reply, purpose, answer)));
    }

    fn handle_command(&mut self, command: Command) {
        let now = self.planner.node.now;
        match command {
            Command::Snapshot(stored, reply) => self.snapshots.push((stored, reply)),
            Command::Reload(config, reply) => self.defer(ScanScope::all(), Deferred::Reload(config, reply)),
            Command::ReloadPolicies(policies, reply) => {
                self.defer(ScanScope::all(), Deferred::ReloadPolicies(policies, reply))
            }
            Command::GiveBack(reply) => self.defer(ScanScope::all(), Deferred::GiveBack(reply)),
            Command::Prepare(request, reply) => {
                let ticket = self.ticket(reply, Purpose::Container(request.ids.clone()));
                self.planner.on_request(StartRequest { ticket, at: now, ..request });
            }
            Command::Unprepare(claim, reply) => {
                self.planner.on_unprepare(&claim);
                self.out.batch.answers.push((reply, Purpose::Other, Ok(Outcome::Accepted)));
            }
            Command::Admin(op, device, reply) => {
                let ticket = self.ticket(reply, Purpose::Other);
                if let Some(answer) = self.planner.on_admin(op, &device, Some(ticket)).transpose() {
                    self.answer(ticket, answer);
                }
            }
            Command::Report(serve, report) => self.planner.on_report(serve, report),
            Command::Connect(serve) => self.planner.node.reports.connect(serve),
            Command::Disconnect(serve) => self.planner.node.reports.disconnect(serve),
            Command::Allocated => {}
            Command::Stop(reply) => {
                self.out.batch.answers.push((reply, Purpose::Stop, Ok(Outcome::Accepted)))
            }
        }
    }

    fn reconcile(&mut self) {
        self.waiters.retain(|_, (reply, _)| !reply.is_closed());
        self.planner.node.requests.retain(|request| self.waiters.contains_key(&request.ticket));
        let desired = self.planner.node.desired.clone();
        let effects = self.planner.reconcile();
        effects.answers.into_iter().for_each(|(ticket, answer)| self.answer(ticket, answer));
        let (node, batch, status) = (&self.planner.node, &mut self.out.batch, effects.status);
        (batch.jobs, self.out.queries, self.due) = (effects.jobs, effects.queries, effects.wake);
        let parent = |event: &Event| node.host().parent_of(event.subject()?);
        let occurrence = |event| Occurrence { at: node.wall, parent: parent(&event), event };
        batch.events = effects.events.into_iter().map(occurrence).collect();
        if status.problems != self.status.problems {
            let logged = BTreeSet::from_iter(self.status.problems.iter().map(Problem::to_string));
            batch
                .new_problems
                .extend(status.problems.iter().filter(|it| !logged.contains(&it.to_string())).cloned());
        }
        // An offer that has not changed stays the same allocation, so that its readers can tell at once.
        let offer = Offer::of(&self.planner, &status);
        let offer = self.published.offer.clone().filter(|last| **last == offer).or(Some(offer.into()));
        let (wants_reports, ready) =
            (status.wants_reports.clone(), self.published.ready || !status.running());
        let published = Published { offer, wants_reports, metrics: node.config.metrics, ready };
        batch.published = (published != self.published).then(|| published.clone());
        (self.published, self.status) = (published, status.into());
        if !Arc::ptr_eq(&desired, &node.desired)
            && let targets = self.planner.health_targets()
            && targets != self.health_targets
        {
            self.out.scans.push(ScanRequest::Watch(targets.clone()));
            self.health_targets = targets;
        }
    }
}
