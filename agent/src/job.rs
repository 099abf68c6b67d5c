//! Work for `execute` and questions for `observe`, complete enough that neither decides anything.

use std::time::Duration;

use pcie_nvme::{Drive, Erase, PfRequest, Resources, Secondaries};
use pcie_vfio::{Address, Driver, GroupId, LinkSettings, Owner, Pf, Probe, Slice, VfSettings};

use crate::device::{ExpectedIdle, Restore, TakePermit};
use crate::model::{Cause, Configured, Depth, HookKind, JobError, Moment, Step, Ticket, Uid, UnitId};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct JobId(pub(crate) u64);

#[derive(Debug)]
pub(crate) struct Job {
    pub(crate) id: JobId,
    pub(crate) at: Moment,
    pub(crate) step: Step,
    pub(crate) kind: JobKind,
    /// No other job touches these meanwhile. The first names the lock that the worker holds.
    pub(crate) touches: Vec<Address>,
    /// To be checked once more, just before the first write.
    pub(crate) idle: Vec<ExpectedIdle>,
    /// The `agentctl` command that waits for it.
    pub(crate) ticket: Option<Ticket>,
}

impl Job {
    /// It gets its ID and time when it is started.
    pub(crate) fn new(step: Step, kind: JobKind, touches: impl IntoIterator<Item = Address>) -> Self {
        let (id, at, touches) = (JobId::default(), Moment::default(), Vec::from_iter(touches));
        Self { id, at, step, kind, touches, idle: Vec::new(), ticket: None }
    }

    /// Whether its step is to be reported as done.
    pub(crate) fn is_news(&self, output: &JobOutput) -> bool {
        matches!(output, JobOutput::Changed)
            || matches!(self.kind, JobKind::NvmeVfs(PfRequest::BringOnline(_)))
    }
}

#[derive(Debug)]
pub(crate) enum JobKind {
    /// Reads what the undo record needs, and writes nothing.
    ReadOverrides(Vec<Address>),
    /// Only the last check, for a function that is to be a unit without leaving its driver.
    CheckHostUse,
    /// With the way to undo it.
    Take(TakePermit, Vec<Restore>),
    GiveBack(Vec<Restore>),
    /// Gives the PF, which is as in this, that many VFs. Autoprobe is off afterwards.
    SetVfs(Pf, u16, Option<PfShare>),
    NvmeVfs(PfRequest),
    /// Puts the PF's autoprobe back to this, and has the kernel find drivers for the other functions of the job.
    FinishVfs(bool),
    SetLink(LinkSettings),
    ConfigureVfs(Vec<VfChange>),
    /// Off its host driver, and back.
    Rebind(Restore),
    Reset(Vec<Address>),
    /// With its host driver unbound meanwhile.
    ResetUnbound(Restore),
    ResetBus(Vec<(Address, GroupId)>),
    MakeSlice(Slice),
    RemoveSlice,
    RemakeSlice(Slice),
    /// With the serial that is expected.
    Inspect {
        group: GroupId,
        is_vf: bool,
        serial: Option<String>,
    },
    Erase(GroupId, Box<Erase>),
    Hook(HookKind, Hook),
    SetOwner(Vec<String>, Owner),
    /// Each group with its functions.
    Probe(Vec<(GroupId, Vec<Address>)>),
}

impl JobKind {
    /// After the other errors, a device is quarantined or a container refused.
    pub(crate) fn is_retried_after(&self, error: &JobError) -> bool {
        match (self, error) {
            _ if error.is_harmless() => true,
            (_, JobError::Stuck(_)) | (Self::Take(..), JobError::UndoFailed { .. }) => false,
            _ => !(self.is_reset() || matches!(self, Self::GiveBack(_) | Self::Hook(..) | Self::Erase(..))),
        }
    }

    /// Whether only a record from before it tells a later agent that it has to be undone or finished.
    pub(crate) fn needs_record(&self) -> bool {
        use JobKind::*;
        match self {
            Take(..) | SetVfs(..) | SetLink(_) | ConfigureVfs(_) | MakeSlice(_) => true,
            Rebind(_) | ResetUnbound(_) | Hook(HookKind::Prepare, _) => true,
            SetOwner(_, owner) => *owner != Owner::default(),
            // These go by records that are stored already.
            GiveBack(_) | FinishVfs(_) | RemoveSlice | RemakeSlice(_) | Erase(..) => false,
            Hook(HookKind::Release, _) => false,
            // These leave nothing to undo, or nothing that the agent could.
            ReadOverrides(_) | CheckHostUse | Inspect { .. } | Probe(_) => false,
            NvmeVfs(_) | Reset(_) | ResetBus(_) => false,
        }
    }

    pub(crate) fn is_reset(&self) -> bool {
        matches!(self, Self::Reset(_) | Self::ResetUnbound(_) | Self::ResetBus(_) | Self::RemakeSlice(_))
    }

    pub(crate) fn changes_slice(&self) -> bool {
        matches!(self, Self::MakeSlice(_) | Self::RemoveSlice | Self::RemakeSlice(_))
    }

    /// Whether the inventory is out of date after it.
    pub(crate) fn changes_inventory(&self) -> bool {
        use JobKind::*;
        !matches!(self, ReadOverrides(_) | CheckHostUse | Reset(_) | Hook(..) | Probe(_) | NvmeVfs(_))
    }
}

/// The queues and interrupts that an NVMe PF is to keep of those that it can lend to its VFs.
#[derive(Debug, Clone, Copy)]
pub(crate) struct PfShare {
    pub(crate) resources: Resources,
    /// Without a reset, the change waits for the next boot.
    pub(crate) reset: bool,
}

#[derive(Debug, Clone)]
pub(crate) struct VfChange {
    pub(crate) address: Address,
    pub(crate) unit: Option<UnitId>,
    pub(crate) index: u16,
    /// What it is to have. Only what it turns out to lack is written.
    pub(crate) settings: VfSettings,
    pub(crate) link: LinkSettings,
    /// udev is to look at its interface again.
    pub(crate) announce: bool,
    /// Its record once that is done.
    pub(crate) done: Configured,
}

#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
pub(crate) struct Hook {
    pub(crate) argv: Vec<String>,
    pub(crate) variables: Vec<(String, String)>,
    pub(crate) timeout: Duration,
}

pub(crate) type JobResult = Result<JobOutput, JobError>;

/// Whether a job that unbinds a host driver for a moment has left the function on it.
pub(crate) fn leaves_it_bound(result: &JobResult) -> bool {
    matches!(result, Ok(_) | Err(JobError::InUse(..) | JobError::Failed(Cause::NotStored)))
}

#[derive(Debug)]
pub(crate) enum JobOutput {
    Changed,
    Unchanged,
    Overrides(Vec<Option<Driver>>),
    Vfs(Vec<VfResult>),
    Probed(Probe),
    Drive(Drive),
    Secondaries(Option<Secondaries>),
}

#[derive(Debug, PartialEq)]
pub(crate) enum VfResult {
    Right,
    Written,
    /// They differ, and the kubelet has just given the VF out.
    Left,
    Failed(Cause),
}

/// Who uses this unit?
#[derive(Debug, Clone)]
pub(crate) struct UsageQuery {
    pub(crate) id: UnitId,
    pub(crate) functions: Vec<ExpectedIdle>,
    /// Its network interface may be in a pod.
    pub(crate) find_interface: bool,
    pub(crate) depth: Depth,
    pub(crate) pods: Vec<Uid>,
    /// Processes were found last time, so they are searched for at any depth.
    pub(crate) had_users: bool,
}
