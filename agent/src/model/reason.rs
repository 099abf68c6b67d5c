//! Why a unit cannot be used.

use std::path::PathBuf;

use derive_more::Display;
use pcie_nvme::Unfit;
use pcie_vfio::{Address, Driver, GroupId, Parent, Vf};

use super::{
    Assignment, Doubt, Fingerprint, HostUse, JobError, Kind, Offline, PoolName, Process, Refusal, Serve,
    Tenant, Usage, list, printable,
};

#[derive(Debug, Clone, PartialEq, Display)]
pub(crate) enum Reason {
    #[display("{_0} is missing: it is gone from the bus")]
    Gone(Address),
    #[display("it is missing: {} has no VF {}", _0.parent, _0.index)]
    NoSuchVf(Vf),
    #[display("the slice does not exist")]
    NoSlice,
    #[display("the slice does not exist, and {_0} has no room for it")]
    NoRoom(Parent),
    #[display("the slice does not exist, and its parent {_0} shows no types; its driver may be missing")]
    NoParent(Parent),
    #[display("someone else has given it the type {}", printable(_0))]
    OtherSliceType(String),
    #[display("other hardware is at {}: it was {} and is now {}", _0[0].address, _0[0], _0[1])]
    Replaced(Box<[Fingerprint; 2]>),
    #[display("{_0} cannot be read")]
    Unreadable(Address),
    #[display("its PF {_0} has no driver, or is losing it")]
    PfUnbound(Address),
    #[display("its PF {_0} is on VFIO, so it opens only with a VF token; give the PF its host driver")]
    PfOnVfio(Address),
    #[display("its host driver is off it for a moment")]
    Rebinding,
    #[display("it is on {_0}, not on its host driver")]
    OnVfio(Driver),
    #[display("it has been given VFs, which a reset of it would break")]
    HasVfs,
    #[display("the host uses it: its {_0}")]
    HostUses(Box<HostUse>),
    #[display("{_0} is no longer in its IOMMU group")]
    LeftGroup(Address),
    #[display("{_0} has joined IOMMU group {_1}, on the driver {_2}")]
    JoinedGroup(Address, GroupId, Driver),
    #[display("{_0} is on {_1}, not on VFIO")]
    OnHostDriver(Address, Driver),
    #[display("{_0} is unbound: it has no driver")]
    Unbound(Address),
    #[display("its node {_0} is missing")]
    NodeMissing(String),
    #[display("it lacks its VF settings: {_0}")]
    VfSettings(Box<JobError>),
    #[display("an unbind is blocked in the kernel while {} has it open", list(_0))]
    UnbindBlocked(Vec<Holder>),
    /// What would keep it from being taken, had it not been.
    Refused(Box<Refusal>),
    #[display("{_0}, and cannot be taken: {_1}")]
    CannotTake(Box<Reason>, Box<Refusal>),
    #[display("{_0}: {_1}")]
    TakeFailed(Box<Reason>, Box<JobError>),
    #[display("the kernel has not answered the request to {_0}")]
    Stuck(String),
    /// With the words in which its cause is stored.
    #[display("it is quarantined: {_0}")]
    Quarantined(String),
    #[display("{_0} does not answer: its config space reads as all ones")]
    Dead(Address),
    #[display("{_0} has reported an uncorrectable PCIe (AER) error")]
    PcieError(Address),
    #[display("{_0} has no carrier")]
    NoCarrier(Address),
    #[display("its pool requires a reset, and {_0} has no way to be reset")]
    NoReset(Address),
    #[display(
        "its pool has rdma = true, and it has no RDMA device; that needs driver = \"host\" and the RDMA modules"
    )]
    NoRdma,
    #[display(
        "its pool has vhost_net = true, and /dev/vhost-net or /dev/net/tun is missing; run `modprobe vhost_net`"
    )]
    NoVhostNet,
    #[display("its pool has nodes = \"iommufd\", and this kernel gives it no such node; use \"group\"")]
    NoIommufd,
    #[display("cannot write {}: {}", _0.0.display(), _0.1)]
    Unwritten(Box<(PathBuf, String)>),
    #[display("it is being taken out of {}, {}", _0.0, _0.1)]
    Draining(Box<(Assignment, Removal)>),
    #[display("it is cordoned")]
    Cordoned,
    #[display("{} holds it", _0)]
    Leased(Box<Tenant>),
    #[display("{_0} has it from {}", printable(_1))]
    OtherPlugin(Box<Tenant>, String),
    #[display("{} has it open", list(_0))]
    Open(Vec<Holder>),
    #[display("its interface is in another network namespace")]
    InterfaceAway,
    #[display("its {}", HostUse::OutOfSight)]
    InterfaceMissing,
    #[display("the kubelet has just given it to a pod")]
    Allocated,
    #[display("the kubelet has since given it to {_0}")]
    Reallocated(Box<Tenant>),
    #[display("its sandbox took the interface before the reset that its pool requires; delete this pod")]
    TakenBeforeReset,
    #[display("its sandbox opened it before the last holder's `release` hook could run; delete this pod")]
    OpenedBeforeRelease,
    #[display("this pod has opened it before the last holder's data could be erased; delete this pod")]
    OpenedBeforeErase,
    #[display("it may hold its last holder's data, and is offered again once it is erased")]
    NotErased,
    #[display("the drive has yet to say who it is and how it can be erased")]
    NotInspected,
    #[display("its pool has `wipe`, and it could not be erased: {_0}")]
    CannotErase(Unfit),
    #[display(
        "its pool has `wipe`, and another function shows the same serial, so the two cannot be told apart"
    )]
    SecondPort,
    Offline(Offline),
}

impl Reason {
    /// Nothing is wrong with the unit: an operator wants it out of service.
    pub(crate) fn was_asked_for(&self) -> bool {
        matches!(self, Self::Draining(_) | Self::Cordoned)
    }
}

/// Reads on from "take it out of its pool".
#[derive(Debug, Clone, PartialEq, Display)]
pub(crate) enum Removal {
    #[display("to change the VF count of {_0}")]
    Resize(Address),
    #[display("to change the link settings of {_0}")]
    Link(Address),
    #[display("to move it to plain vfio-pci")]
    PlainDriver,
    #[display("to move it to {_0}")]
    Move(Assignment),
    #[display("to offer it with driver = \"{_0}\"")]
    Driver(Kind),
    #[display("to offer it with serve = \"{_0}\"")]
    Serve(Serve),
    #[display("to stop offering its function in {_0}")]
    Companion(PoolName),
    #[display("to take its hardware as it is now")]
    HardwareChanged,
    #[display("to give it back to {}", _0.as_ref().map_or("the host", Driver::as_str))]
    GiveBack(Option<Driver>),
    #[display("since it is wanted no more")]
    Unwanted,
}

/// Why a unit has to wait for an operator. It is stored as its words.
#[derive(Debug, Clone, Display)]
pub(crate) enum Quarantine<'a> {
    Failed(&'a JobError),
    #[display("it could not be given back: {_0}")]
    GiveBackFailed(&'a JobError),
    #[display("its `release` hook {_0}")]
    ReleaseFailed(&'a JobError),
    #[display("its `release` hook has not run for {_0}: the device was not there for it")]
    ReleaseOwed(Tenant),
    #[display("the device was not there for its `release` hook")]
    ReleaseMissed,
    #[display("its lease was forgotten")]
    Forgotten,
    #[display(
        "it may hold the data of {}, and was not erased since {_1}; `uncordon` erases it, and with --skip keeps the data",
        _0.as_ref().map_or("a holder".into(), Tenant::to_string)
    )]
    NotErased(Option<Tenant>, Doubt),
}

#[derive(Debug, Clone, PartialEq, Display)]
pub(crate) enum Holder {
    Tenant(Tenant),
    Process(Process),
    #[display("a process")]
    Unnamed,
    #[display("a process that cannot be found ({_0})")]
    Hidden(String),
    #[display("a process with only a mapping left (if there is none, `agentctl forget` clears the count)")]
    Mapping,
}

impl Holder {
    /// Of a unit that is open.
    pub(crate) fn openers(usage: &Usage) -> Vec<Self> {
        match usage.processes.is_empty() {
            true => vec![usage.unknown.clone().map_or(Self::Mapping, Self::Hidden)],
            false => usage.processes.iter().cloned().map(Self::Process).collect(),
        }
    }
}
