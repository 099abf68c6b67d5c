//! The steps that `plan` and `status` show, and what each may wait for.

use std::fmt;

use derive_more::Display;
use pcie_nvme::Progress;
use pcie_vfio::{Address, Driver, LinkSettings, Owner, Slice};

use super::{
    Assignment, Holder, HostUse, JobError, PoolName, Reason, Removal, Serve, Subject, Tenant, UnitId, list,
};

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Step {
    pub(crate) subject: Subject,
    pub(crate) kind: StepKind,
    pub(crate) waiting_for: Option<Wait>,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum StepKind {
    /// Each function, with the driver that it leaves.
    Take(Vec<(Address, Option<Driver>)>),
    /// Each function, with the driver that it returns to.
    GiveBack(Vec<(Address, Option<Driver>)>),
    /// From the one count to the other.
    SetVfs(u16, u16),
    RestoreAutoprobe,
    SetLink(Box<LinkSettings>),
    Rebind,
    /// The PF, and the indexes of the VFs.
    ConfigureVfs(Address, Vec<u16>),
    ReadNvmeVfs,
    BringOnline,
    MakeSlice(Slice),
    /// Of the type that a rule names, when it is not yet known which they will be.
    MakeSlices(String),
    RemoveSlice,
    Offer(Assignment),
    Withdraw(Assignment, Removal),
    Cordon,
    Release(Tenant),
    Hook(HookKind, Tenant),
    Reset,
    Probe,
    Inspect,
    /// With the tenant whose data it holds.
    Erase(Option<Box<Tenant>>, Option<Progress>),
    SetOwner(Owner),
    /// These two have the words of a lock that an earlier agent's worker still holds.
    EarlierOp(String),
    EarlierHook(String),
}

#[derive(Debug, Clone, Copy, PartialEq, Display)]
#[display(rename_all = "lowercase")]
pub(crate) enum HookKind {
    Prepare,
    Release,
}

/// The protocol's coarser word for a step.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub(crate) enum Action {
    Take,
    GiveBack,
    SetVfs,
    SetAutoprobe,
    SetLink,
    ConfigureVfs,
    MakeSlice,
    RemoveSlice,
    Offer,
    Withdraw,
    Release,
    Reset,
    Prepare,
    Inspect,
    Erase,
    SetOwner,
}

impl Step {
    pub(crate) fn new(subject: impl Into<Subject>, kind: StepKind) -> Self {
        Self { subject: subject.into(), kind, waiting_for: None }
    }

    pub(crate) fn action(&self) -> Action {
        match self.kind {
            StepKind::Take(_) | StepKind::EarlierOp(_) => Action::Take,
            StepKind::GiveBack(_) => Action::GiveBack,
            StepKind::SetVfs(..) => Action::SetVfs,
            StepKind::RestoreAutoprobe => Action::SetAutoprobe,
            StepKind::SetLink(_) => Action::SetLink,
            StepKind::ConfigureVfs(..) | StepKind::Rebind | StepKind::ReadNvmeVfs | StepKind::BringOnline => {
                Action::ConfigureVfs
            }
            StepKind::Inspect => Action::Inspect,
            StepKind::Erase(..) => Action::Erase,
            StepKind::MakeSlice(_) | StepKind::MakeSlices(_) => Action::MakeSlice,
            StepKind::RemoveSlice => Action::RemoveSlice,
            StepKind::Offer(_) => Action::Offer,
            StepKind::Withdraw(..) | StepKind::Cordon => Action::Withdraw,
            StepKind::Hook(HookKind::Prepare, _) => Action::Prepare,
            StepKind::Release(_) | StepKind::Hook(..) | StepKind::EarlierHook(_) => Action::Release,
            StepKind::Reset | StepKind::Probe => Action::Reset,
            StepKind::SetOwner(_) => Action::SetOwner,
        }
    }

    pub(crate) fn pool(&self) -> Option<&PoolName> {
        let (StepKind::Offer(assignment) | StepKind::Withdraw(assignment, _)) = &self.kind else {
            return None;
        };
        assignment.pool().map(|(name, _)| name)
    }

    pub(crate) fn removal(&self) -> Option<&Removal> {
        if let StepKind::Withdraw(_, why) = &self.kind { Some(why) } else { None }
    }

    /// Whether the config asks for it, so that `apply` waits for it. Leases and cordons take their own course.
    pub(crate) fn is_from_config(&self) -> bool {
        self.kind != StepKind::Cordon
            && !matches!(self.action(), Action::Release | Action::Reset | Action::Prepare | Action::Erase)
    }
}

/// Reads on from "cannot".
impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let subject = self.subject;
        let from = |(address, driver): &(Address, Option<Driver>)| {
            driver.as_ref().map_or(address.to_string(), |driver| format!("{address} from {driver}"))
        };
        let back = |(address, driver): &(Address, Option<Driver>)| {
            format!("{address} back to {}", driver.as_ref().map_or("the host", Driver::as_str))
        };
        use StepKind::*;
        match &self.kind {
            Take(moves) => write!(f, "take {} to VFIO", list(moves.iter().map(from))),
            GiveBack(moves) => write!(f, "give {}", list(moves.iter().map(back))),
            SetVfs(from, to) => {
                write!(f, "change the VF count of {subject} from {from} to {to}")
            }
            RestoreAutoprobe => write!(f, "put VF autoprobe of {subject} back"),
            SetLink(link) => match (link.up, link.mtu) {
                (Some(true), _) => write!(f, "bring the interface of {subject} up"),
                (Some(false), None) => write!(f, "bring the interface of {subject} down"),
                (Some(false), Some(mtu)) => {
                    write!(f, "bring the interface of {subject} down, with the MTU {mtu}")
                }
                (None, Some(mtu)) => write!(f, "set the MTU of {subject} to {mtu}"),
                (None, None) => write!(f, "set {link} on the interface of {subject}"),
            },
            Rebind => write!(f, "bind {subject} to its driver anew, for its new address"),
            ConfigureVfs(pf, vfs) if vfs.len() == 1 => write!(f, "configure VF {} of {pf}", vfs[0]),
            ConfigureVfs(pf, vfs) => write!(f, "configure {} VFs of {pf}", vfs.len()),
            ReadNvmeVfs => write!(f, "read the state of the NVMe VFs of {subject}"),
            BringOnline => write!(f, "give the NVMe VFs of {subject} their queues, and bring them online"),
            Inspect => write!(f, "ask the drive {subject} who it is, and how it can be erased"),
            Erase(tenant, progress) => {
                let after = tenant.as_ref().map(|tenant| format!(" after {tenant}")).unwrap_or_default();
                write!(
                    f,
                    "erase {subject}{after}{}",
                    progress.map(|it| format!(" ({it})")).unwrap_or_default()
                )
            }
            MakeSlice(Slice { type_id, .. }) => {
                write!(f, "make the slice {subject}, of the type {type_id:?}")
            }
            MakeSlices(wanted) => write!(f, "make slices of the type {wanted:?} on {subject}"),
            RemoveSlice => write!(f, "remove the slice {subject}"),
            Offer(Assignment::Pool { name, .. }) => write!(f, "offer {subject} in {name}"),
            Offer(Assignment::Bind { .. }) => write!(f, "keep {subject} on VFIO"),
            Withdraw(assignment, why) => write!(f, "take {subject} out of {assignment}, {why}"),
            Cordon => write!(f, "take {subject} out of service"),
            Release(tenant) => write!(f, "release {subject} from {tenant}"),
            Hook(hook, tenant) => write!(f, "run the `{hook}` hook of {subject} for {tenant}"),
            Reset => write!(f, "reset {subject}"),
            Probe => write!(f, "probe {subject}"),
            SetOwner(Owner { uid, gid }) => write!(f, "give the nodes of {subject} to {uid}:{gid}"),
            EarlierOp(what) | EarlierHook(what) => write!(f, "let an earlier agent's worker {what}"),
        }
    }
}

/// Reads on from "it waits for".
#[derive(Debug, Clone, PartialEq, Display)]
pub(crate) enum Wait {
    #[display("the next boot")]
    NextBoot,
    #[display("the agent to {_0}")]
    Job(Box<Step>),
    /// With the words of a worker's lock.
    #[display("the kernel to {_0}")]
    Worker(String),
    #[display("its end")]
    End,
    #[display("{}", list(_0))]
    Holders(Vec<Holder>),
    #[display("{} to close it", list(_0))]
    Close(Vec<Holder>),
    #[display("the processes of {_0} to end")]
    Exit(Tenant),
    #[display("{_0}, which still has it")]
    OtherTenant(Tenant),
    #[display("{_0}, which had it at another address")]
    MovedLease(Tenant),
    #[display("the end of its use: {_0}")]
    EndOfUse(JobError),
    #[display("the host: its {_0}")]
    Host(HostUse),
    #[display("the VF {_0}, whose {_1}")]
    VfInUse(Address, HostUse),
    #[display("its VFs to be withdrawn")]
    VfsWithdrawn,
    #[display("the whole card to be withdrawn")]
    CardWithdrawn,
    #[display("its other slices to be removed")]
    SlicesRemoved,
    #[display("a few seconds, since someone else has unbound it")]
    AfterUnbind,
    #[display("a few seconds, since someone else has changed the count")]
    AfterResize,
    #[display("a few seconds, since someone else has changed the interface")]
    AfterLinkChange,
    #[display("a driver to bind {_0}")]
    PfDriver(Address),
    #[display("its host driver to load")]
    HostDriver,
    #[display("the host driver of {_0} to show its serial, or `agentctl forget {_0}`")]
    Serial(Address),
    #[display("the host driver of {_0} to show whether it is the excluded {_1}")]
    Exclusion(Address, String),
    #[display("{} to show that no pod has it", _0.authority())]
    Report(Serve),
    #[display("{} and {} to answer; if they are gone for good, run `agentctl forget {_1}`", _0.authority(), _0.program())]
    Connection(Serve, UnitId),
    #[display("its interface to come back to the host")]
    Interface,
    #[display("it to be set up again: {_0}")]
    Repair(Reason),
    #[display("its erase")]
    Erase,
    #[display("the drive to be inspected")]
    Inspection,
    #[display("{_0} to give up that name")]
    Name(UnitId),
    #[display("its VF settings to be put back")]
    VfSettings,
    #[display("a new scan of its hardware")]
    Scan,
    #[display("a check of who has it open")]
    UsageCheck,
    #[display("another try at its reset: its {_0}")]
    ResetRetry(JobError),
}
