//! What is stored. CONTRIBUTING.md says which changes to these types need a new format.
//!
//! No record holds an IOMMU group's number, and whatever a reboot undoes is tagged with its boot.

use std::collections::{BTreeMap, BTreeSet};

use pcie_nvme::Resources;
use pcie_vfio::{Address, Class, Driver, LinkSettings, LinkType, Parent, Slice, VfSettings};
use serde::{Deserialize, Serialize};

use super::{Assignment, BootId, EraseRun, Fingerprint, PoolName, Process, Resize, Serve, Tenant, UnitId};

pub(super) fn unset<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct NodeRecord {
    pub(crate) boot: BootId,
    /// The config has been in force since this boot began, so "the next boot" is now.
    pub(crate) config_from_boot: bool,
    pub(crate) given_back: bool,
    /// The store was unreadable, and with it which disks and NICs the host uses.
    pub(crate) memory_lost: bool,
    pub(crate) cordons: BTreeSet<Address>,
    /// The hardware first seen at each address under `force`.
    pub(crate) forced: BTreeMap<Address, Fingerprint>,
    /// Disks and NICs that the host used and that have left their address, with that use.
    pub(crate) displaced: Vec<(Fingerprint, String)>,
    /// The values of `exclude` keys that have matched something.
    pub(crate) excludes: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "unset")]
    pub(crate) owed_releases: Vec<OwedRelease>,
    /// The names of NVIDIA's vGPU types, by ID. A card lists only those for which it has room.
    #[serde(default, skip_serializing_if = "unset")]
    pub(crate) vgpu_names: BTreeMap<String, String>,
}

/// Hardware for which a `release` hook has failed or could not run. It is owed wherever that turns up.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct OwedRelease {
    pub(crate) fingerprint: Fingerprint,
    pub(crate) tenant: Tenant,
}

/// What is remembered of the hardware at one address.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct FunctionRecord {
    pub(crate) fingerprint: Fingerprint,
    pub(crate) class: Class,
    /// Names and altnames.
    #[serde(default, skip_serializing_if = "unset")]
    pub(crate) interfaces: Vec<String>,
    #[serde(default, skip_serializing_if = "unset")]
    pub(crate) link_type: Option<LinkType>,
    /// It has been seen with an RDMA device.
    #[serde(default, skip_serializing_if = "unset")]
    pub(crate) rdma: bool,
    #[serde(default, skip_serializing_if = "unset")]
    pub(crate) pkey: Option<u16>,
    /// When its host driver last showed who it is. Unset once it has been seen absent.
    #[serde(default, skip_serializing_if = "unset")]
    pub(crate) identified: Option<BootId>,
    /// How the host was seen to use it, until an `apply` finds it idle.
    #[serde(default, skip_serializing_if = "unset")]
    pub(crate) used: Option<String>,
    /// Its driver when a rule first took or adopted it.
    #[serde(default, skip_serializing_if = "unset")]
    pub(crate) bound_to: Option<Driver>,
    /// The undo record, stored for its whole group before the first write.
    #[serde(default, skip_serializing_if = "unset", rename = "found")]
    pub(crate) original: Option<OriginalBinding>,
    /// A change of driver has begun and is not known to have ended.
    #[serde(default, skip_serializing_if = "unset")]
    pub(crate) moving: bool,
    /// The `enable` count that a host driver left behind.
    #[serde(default, skip_serializing_if = "unset")]
    pub(crate) leaked: Option<(BootId, u32)>,
    #[serde(default, skip_serializing_if = "unset")]
    pub(crate) quarantine: Option<String>,
    #[serde(default, skip_serializing_if = "unset")]
    pub(crate) configured: Option<Box<Configured>>,
    #[serde(default, skip_serializing_if = "unset")]
    pub(crate) link: Option<Box<LinkRecord>>,
    /// The kernel has said that it allows no bus reset of it.
    #[serde(default, skip_serializing_if = "unset")]
    pub(crate) no_bus_reset: Option<BootId>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct OriginalBinding {
    pub(crate) driver: Option<Driver>,
    pub(crate) driver_override: Option<Driver>,
    /// It had no driver because the agent kept drivers off it, so the kernel is to choose one.
    pub(crate) reprobe: bool,
}

/// A VF's settings.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Configured {
    pub(crate) boot: BootId,
    pub(crate) incarnation: u64,
    /// Those that its rule named when they were last in force.
    pub(crate) settings: VfSettings,
    #[serde(skip_serializing_if = "unset")]
    pub(crate) link: LinkSettings,
    /// What it goes back to where no rule says otherwise: how it was when it was last seen free.
    #[serde(skip_serializing_if = "unset")]
    pub(crate) original: VfSettings,
    #[serde(skip_serializing_if = "unset")]
    pub(crate) original_link: LinkSettings,
    /// A holder, its CNI plugin or a write that did not end may have changed them since.
    pub(crate) stale: bool,
    /// udev knows that its interface belongs to pods.
    #[serde(skip_serializing_if = "unset")]
    pub(crate) for_pods: bool,
    /// Its driver has yet to read a new address.
    #[serde(skip_serializing_if = "unset")]
    pub(crate) needs_rebind: bool,
}

/// What the agent has done to a PF's interface.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct LinkRecord {
    pub(crate) boot: BootId,
    /// The undo record: what it has changed in that boot, as it was before.
    pub(crate) original: LinkSettings,
    /// The MTU that a rule last had in force, in any boot.
    pub(crate) mtu: Option<u32>,
}

/// The undo record of a PF that a `[[sriov]]` rule names.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct PfRecord {
    pub(crate) fingerprint: Fingerprint,
    /// Its rule's position in its file.
    #[serde(rename = "place")]
    pub(crate) rule_id: String,
    pub(crate) resize: Option<Resize>,
    pub(crate) found_vfs: u16,
    /// The last count that was in force, and in which boot.
    pub(crate) applied: Option<(BootId, u16)>,
    /// While new VFs are kept from their host driver: the autoprobe setting to put back.
    pub(crate) autoprobe: Option<(BootId, bool)>,
    /// The NVMe queues and interrupts that it has given up for its VFs.
    #[serde(default, skip_serializing_if = "unset")]
    pub(crate) found_share: Option<Resources>,
}

/// The undo record of a slice, stored before the agent makes it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct SliceRecord {
    pub(crate) pool: PoolName,
    pub(crate) slice: Slice,
    /// Its parent, or its parent's PF.
    pub(crate) card: Parent,
    pub(crate) fingerprint: Option<Fingerprint>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct UnitRecord {
    #[serde(rename = "home")]
    pub(crate) assignment: Assignment,
    /// The primary one first.
    pub(crate) functions: Vec<Fingerprint>,
    /// Those that are also offered as a resource of their own.
    #[serde(default, skip_serializing_if = "unset")]
    pub(crate) companions: Vec<(PoolName, Address)>,
    /// A kubelet, or with DRA the scheduler, may hand it out.
    #[serde(default, skip_serializing_if = "unset")]
    pub(crate) offered: bool,
    /// It may have a holder from before the agent knew it, or one that damaged records have lost.
    #[serde(default, skip_serializing_if = "unset")]
    pub(crate) inherited: bool,
    /// The host's own nodes have been given to the rule's `owner`.
    #[serde(default, skip_serializing_if = "unset")]
    pub(crate) chowned: bool,
    #[serde(default, skip_serializing_if = "unset", rename = "wear")]
    pub(crate) reset_state: ResetState,
    #[serde(default, skip_serializing_if = "unset")]
    pub(crate) lease: Option<Box<Lease>>,
}

impl UnitRecord {
    pub(crate) fn primary(&self) -> Address {
        self.functions[0].address
    }

    pub(crate) fn pool(&self) -> Option<&PoolName> {
        self.assignment.pool().map(|(name, _)| name)
    }

    /// Whether the kubelet, which gives a device to one pod at a time, chose it for that tenant and knows all its names.
    pub(crate) fn is_one_device_to_kubelet(&self, tenant: &Tenant) -> bool {
        tenant.serve() == Serve::DevicePlugin && self.companions.is_empty()
    }

    pub(crate) fn forget_preparation(&mut self) {
        if self.reset_state != ResetState::Failed {
            self.reset_state = ResetState::Unknown;
        }
        if let Some(lease) = self.lease.as_mut().filter(|lease| matches!(lease.stage, Stage::Active(_))) {
            lease.stage = Stage::Preparing;
        }
    }

    pub(crate) fn stage(&self) -> Option<&Stage> {
        self.lease.as_ref().map(|lease| &lease.stage)
    }

    pub(crate) fn addresses(&self) -> impl Iterator<Item = Address> + Clone {
        self.functions.iter().map(|function| function.address)
    }
}

/// What earlier holders may have left in a unit.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ResetState {
    #[default]
    Unknown,
    Used(BootId),
    Clean(BootId),
    /// Its last reset has failed.
    Failed,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Lease {
    pub(crate) tenant: Tenant,
    /// The name that it was given out under, which may be another plugin's.
    pub(crate) resource: String,
    /// Seconds since 1970.
    pub(crate) since: u64,
    pub(crate) stage: Stage,
    /// It did not come through `Prepare`, and is never reset while it lasts.
    pub(crate) adopted: bool,
    /// The units that its container or claim has, if there are more than this one.
    pub(crate) together: Vec<UnitId>,
    #[serde(rename = "chores")]
    pub(crate) steps: Vec<LeaseStep>,
    /// What last went wrong for it.
    #[serde(default, skip_serializing_if = "unset")]
    pub(crate) failure: Option<String>,
    /// The file that pins its pod's network namespace, if the unit's interface was there when it started.
    #[serde(default, skip_serializing_if = "unset")]
    pub(crate) namespace: Option<String>,
}

impl Lease {
    pub(crate) fn new(tenant: Tenant, resource: String, since: u64, stage: Stage, adopted: bool) -> Self {
        let (together, steps, failure, namespace) = Default::default();
        Self { tenant, resource, since, stage, adopted, together, steps, failure, namespace }
    }
}

/// Where a lease is in its life. `controller::lease` has the diagram.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Stage {
    /// A report names the tenant, which has neither asked for the unit nor used it.
    Reserved,
    /// The reset and the `prepare` hook are due.
    Preparing,
    /// It was prepared in that boot.
    Active(BootId),
    /// Its claim has been unprepared, and its processes may still run.
    Unprepared,
    ReleaseHookDue,
    ResetDue,
}

impl Stage {
    pub(crate) fn is_held(&self) -> bool {
        matches!(self, Self::Reserved | Self::Preparing | Self::Active(_))
    }

    pub(crate) fn is_cleaning(&self) -> bool {
        matches!(self, Self::ReleaseHookDue | Self::ResetDue)
    }

    /// Whether the tenant has had the unit, and the `release` hook has not run since.
    pub(crate) fn owes_release(&self) -> bool {
        !matches!(self, Self::Reserved | Self::ResetDue)
    }
}

/// What `history` shows of a lease.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "kebab-case")]
pub(crate) enum LeaseStep {
    Reset,
    Prepare,
    Release,
    ResetFailed,
    PrepareFailed,
    ReleaseFailed,
    ResetSkipped,
    ReleaseSkipped,
    Erase,
    EraseFailed,
    EraseSkipped,
    /// The hardware was not there for the hook.
    ReleaseMissed,
    /// The holder's container was not let start.
    Refused,
    /// Its end has been held up for long.
    Delayed,
}

/// A past holder of a unit: a tenant or a process.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct HistoryEntry {
    pub(crate) resource: Option<String>,
    /// The primary one first.
    pub(crate) addresses: Vec<Address>,
    pub(crate) tenant: Option<Tenant>,
    pub(crate) process: Option<Process>,
    pub(crate) since: u64,
    pub(crate) until: u64,
    #[serde(rename = "chores")]
    pub(crate) steps: Vec<LeaseStep>,
    #[serde(default, skip_serializing_if = "unset")]
    pub(crate) failure: Option<String>,
    #[serde(default, skip_serializing_if = "unset")]
    pub(crate) erase: Option<EraseRun>,
}

impl HistoryEntry {
    /// With no holder, and no duration.
    pub(crate) fn at(addresses: impl IntoIterator<Item = Address>, wall: u64) -> Self {
        Self { addresses: Vec::from_iter(addresses), since: wall, until: wall, ..Self::default() }
    }

    /// For a step that belongs to no lease.
    pub(crate) fn noting(self, tenant: Option<&Tenant>, step: LeaseStep) -> Self {
        Self { tenant: tenant.cloned(), steps: vec![step], ..self }
    }

    pub(crate) fn of(unit: &UnitRecord, wall: u64) -> Self {
        Self { resource: unit.pool().map(ToString::to_string), ..Self::at(unit.addresses(), wall) }
    }
}
