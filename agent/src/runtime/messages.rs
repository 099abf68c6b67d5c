//! What the threads send each other.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;

use pcie_nvme::Progress;
use pcie_vfio::{Address, GroupId};
use tokio::sync::oneshot;

use crate::config::{Config, Source};
use crate::job::{Job, JobId, JobKind, JobResult};
use crate::model::*;
use crate::observe::ScanScope;
use crate::offer::Offer;
use crate::view::Snapshot;

pub(crate) type Reply = oneshot::Sender<Answer>;

pub(crate) enum Command {
    /// With `true`, not before all that it shows has been stored and published.
    Snapshot(bool, oneshot::Sender<Snapshot>),
    /// Only `apply`, which has a reply, tries failed steps again and lets go of remembered uses.
    Reload(Result<Config, ConfigError>, Option<Reply>),
    /// In place of the policies in force. The other files stay as they were last read.
    ReloadPolicies(Option<Source>, Reply),
    GiveBack(Reply),
    Prepare(StartRequest, Reply),
    Unprepare(Uid, Reply),
    /// With the device as the operator has named it.
    Admin(AdminOp, String, Reply),
    Report(Serve, Report),
    Connect(Serve),
    Disconnect(Serve),
    /// An Allocate has changed a CDI spec.
    Allocated,
    /// Brings the store's copy up to date.
    Stop(Reply),
}

/// For the reconciler.
pub(super) enum Input {
    Command(Command),
    /// It covers all that was asked for until that moment.
    Inventory(Arc<Inventory>, Moment),
    Health(Arc<HealthSample>),
    Usage(Vec<UsageAnswer>),
    Opened(Option<GroupId>),
    /// The units whose generated files cannot be written.
    Unwritten(BTreeMap<UnitId, Reason>),
    NvmeStarted(Address),
    Progress(JobId, Progress),
    Finished(Arc<Job>, JobResult),
}

/// For the scanner.
pub(super) enum ScanRequest {
    /// The reconciler waits for the inventory, whether or not it has changed.
    Asked(ScanScope, Moment),
    Hint(pcie_vfio::Event),
    Watch(HealthTargets),
}

/// For the committer: changes of the records, and all that must wait until they are stored.
#[derive(Default)]
pub(super) struct Batch {
    pub(super) changes: Vec<Change>,
    pub(super) published: Option<Published>,
    pub(super) jobs: Vec<Arc<Job>>,
    pub(super) answers: Vec<(Reply, Purpose, Answer)>,
    pub(super) snapshots: Vec<(oneshot::Sender<Snapshot>, Snapshot)>,
    pub(super) events: Vec<Occurrence>,
    pub(super) new_problems: Vec<Problem>,
}

#[derive(Clone, PartialEq)]
pub(super) enum Purpose {
    /// With its units.
    Container(Vec<UnitId>),
    Apply,
    Stop,
    Other,
}

impl Batch {
    /// Whether it lets a container start, or runs the `prepare` hook for one.
    pub(super) fn starts_a_holder(&self) -> bool {
        self.answers.iter().any(|answer| matches!(answer, (_, Purpose::Container(_), Ok(_))))
            || self.jobs.iter().any(|job| matches!(job.kind, JobKind::Hook(HookKind::Prepare, _)))
    }

    pub(super) fn is_empty(&self) -> bool {
        let Self { changes, published, jobs, answers, snapshots, events, new_problems } = self;
        let lengths =
            [changes.len(), jobs.len(), answers.len(), snapshots.len(), events.len(), new_problems.len()];
        published.is_none() && lengths == [0; 6]
    }

    /// One commit then serves both.
    pub(super) fn merge(mut self, later: Self) -> Self {
        self.changes.extend(later.changes);
        self.jobs.extend(later.jobs);
        self.answers.extend(later.answers);
        self.snapshots.extend(later.snapshots);
        self.events.extend(later.events);
        self.new_problems.extend(later.new_problems);
        Self { published: later.published.or(self.published), ..self }
    }
}

/// What is known without asking the reconciler.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Published {
    /// None until the first pass has been stored.
    pub(crate) offer: Option<Arc<Offer>>,
    pub(crate) wants_reports: BTreeSet<Serve>,
    pub(crate) metrics: Option<SocketAddr>,
    /// The work that the agent found at its start is done.
    pub(crate) ready: bool,
}
