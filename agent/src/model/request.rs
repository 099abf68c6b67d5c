//! What the kubelet's side and operators ask of the planner, and its answers.

use std::path::PathBuf;

use derive_more::Display;
use pcie_vfio::{Address, GroupId, Probe};

use super::{Assignment, JobError, Moment, PoolName, Reason, Step, Subject, Tenant, UnitId, Wait, cut, list};

/// Ties an answer to whoever waits for it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ticket(pub(crate) u64);

pub(crate) type Answer = Result<Outcome, RequestError>;

/// What Allocate leaves behind, until a lease or a report takes its place.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct PendingAllocation {
    pub(crate) at: Moment,
    /// The container's units, if it has several.
    pub(crate) together: Vec<UnitId>,
}

/// A container that waits to start. The reconciler gives it its ticket and its time.
#[derive(Debug, Clone)]
pub(crate) struct StartRequest {
    pub(crate) ticket: Ticket,
    pub(crate) at: Moment,
    pub(crate) pool: PoolName,
    pub(crate) ids: Vec<UnitId>,
    pub(crate) tenant: Tenant,
    pub(crate) saved_nodes: Vec<String>,
}

impl StartRequest {
    pub(crate) fn is_for(&self, assignment: &Assignment) -> bool {
        assignment.is_pool(self.pool.as_str(), self.tenant.serve())
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum AdminOp {
    Cordon,
    Uncordon,
    UncordonSkip,
    Reset,
    Probe,
    Forget,
}

#[derive(Debug, Clone, PartialEq, Display)]
pub(crate) enum Outcome {
    #[display("")]
    Accepted,
    #[display("{subject} is {}{state}", if *changed { "" } else { "already " })]
    Set { subject: Subject, state: AdminState, changed: bool },
    #[display(
        "{pf} is cordoned, but its VFs stay in service; `agentctl cordon POOL` takes those of a pool out"
    )]
    PfCordoned { pf: Address, changed: bool },
    #[display("{pool}: {} {changed} of its {total} units", if *state == AdminState::Cordoned { "cordoned" } else { "uncordoned" })]
    SetPool { pool: PoolName, state: AdminState, changed: usize, total: usize },
    #[display("{_0} is in service once it is cleaned")]
    StillCleaning(UnitId),
    #[display("{_0} is reset")]
    Reset(Subject),
    #[display("{_0} works as a VMM would use it")]
    Probed(Subject, GroupId, Probe),
    #[display("{_0} is idle, and can be reset")]
    CanReset(UnitId),
    #[display("{_0} is idle, and can be probed")]
    CanProbe(UnitId),
}

#[derive(Debug, Clone, Copy, PartialEq, Display)]
#[display(rename_all = "lowercase")]
pub(crate) enum AdminState {
    Cordoned,
    #[display("in service")]
    InService,
    Forgotten,
}

#[derive(Debug, Clone, PartialEq, Display)]
pub(crate) enum RequestError {
    Config(Box<ConfigError>),
    #[display("{_0}\n  help: copy it from `agentctl list`")]
    BadAddress(String),
    #[display("{_0:?} could mean {}\n  help: give the full address", list(_1))]
    Ambiguous(String, Vec<Address>),
    #[display("there is no device {_0:?}\n  help: {}", match _1 {
        Some(name) => format!("did you mean {name:?}?"),
        None if _0.contains('/') => "`cordon` and `uncordon` also take a pool that `agentctl status` shows".into(),
        None => "`agentctl list` shows addresses, interfaces and serials".into(),
    })]
    NoSuchDevice(String, Option<String>),
    #[display(
        "{_0} is no unit, and the agent touches nothing else\n  help: `agentctl bind {_0}` makes it one"
    )]
    NoUnit(Address),
    #[display(
        "{_0} is a pool, and this is done to one device at a time\n  help: `agentctl list --pool {_0}` names them"
    )]
    NotForPool(PoolName),
    #[display(
        "{_0} is not idle: {_1}\n  help: end that holder first; `agentctl cordon {_0}` keeps new ones away"
    )]
    NotIdle(Subject, Reason),
    #[display("{_0} is not ready: {_1}")]
    NotReady(UnitId, Reason),
    #[display("{_0} is on its host driver, and only VFIO can be probed")]
    CannotProbe(UnitId),
    #[display("{_0} has no IOMMU, so there is no DMA mapping to probe")]
    NothingToProbe(UnitId),
    #[display("{_0} has no way to be reset\n  help: unbinding it or a reboot is all that the kernel offers")]
    CannotReset(UnitId),
    #[display(
        "a `release` hook is still owed for {_0}, and it is in no pool that has one\n  help: put the hook back, or add --skip"
    )]
    ReleaseOwed(Address),
    #[display(
        "{_0} is still to be erased, and it is no unit on VFIO\n  help: put it in a pool first, or add --skip to keep its data"
    )]
    EraseOwed(Address),
    #[display("{_0} is being erased\n  help: `agentctl status` shows how far that is")]
    Erasing(Subject),
    #[display("{_0} is quarantined again: {_1}")]
    QuarantinedAgain(UnitId, String),
    #[display("cannot {_0}: its {_1}")]
    JobRefused(Box<Step>, Box<JobError>),
    #[display("{_0}\n  help: `journalctl -k` may have the driver's reason")]
    JobFailed(Box<JobError>),
    #[display("{_0} is not in {_1}; `agentctl show {_0}` says why")]
    NotInPool(UnitId, PoolName),
    #[display("{_0} cannot be used: {_1}")]
    Unusable(UnitId, Reason),
    #[display("{_0} is still waiting for {_1}")]
    StillWaiting(UnitId, Box<Wait>),
    #[display(
        "the kubelet saved the path {_0:?} for {}, and that is stale now; delete the pod, and use inject = \"cdi\" to survive reboots",
        list(_1)
    )]
    StaleNode(String, Vec<UnitId>),
    #[display("the `prepare` hook of {_0} {_1}")]
    PrepareFailed(UnitId, Box<JobError>),
    #[display("the change cannot be stored; `agentctl status` says why")]
    NotStored,
}

/// A config file that cannot be used.
#[derive(Debug, Clone, PartialEq, Eq, Display)]
#[display("{}\n  help: {help}", self.located())]
pub(crate) struct ConfigError {
    pub(crate) file: PathBuf,
    pub(crate) line: Option<u32>,
    pub(crate) cause: String,
    pub(crate) help: String,
}

impl ConfigError {
    pub(crate) fn of_file(file: impl Into<PathBuf>, cause: impl ToString, help: impl ToString) -> Self {
        Self { file: file.into(), line: None, cause: cut(cause, 300), help: cut(help, 300) }
    }

    pub(crate) fn located(&self) -> String {
        let line = self.line.map_or(String::new(), |line| format!(":{line}"));
        format!("{}{line}: {}", self.file.display(), self.cause)
    }
}
