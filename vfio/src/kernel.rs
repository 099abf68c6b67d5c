//! All that is not a plain file under the root.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::{Address, GroupId, LinkSettings, Mac, Node, Op, OpError, Reply, Root, VfSettings};

pub trait Kernel: Send + Sync + 'static {
    fn root(&self) -> &Root;

    /// Whether the root is a copy of some files of another host.
    fn is_capture(&self) -> bool {
        false
    }

    /// May block for ever, and past SIGKILL.
    fn perform(&self, op: &Op) -> Result<Reply, OpError>;

    /// The interfaces of this network namespace.
    fn network(&self) -> io::Result<Network>;

    /// By index. The kernel leaves out a VF that the PF's driver cannot answer for, and fails for a PF with
    /// more than a reply can hold.
    fn vf_settings(&self, _pf: Address) -> io::Result<BTreeMap<u16, VfSettings>> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// For each interface that carries a macvlan, ipvlan, VLAN or IPoIB child in another network namespace, the
    /// name of one. sysfs shows no upper device across namespaces.
    fn foreign_uppers(&self) -> io::Result<BTreeMap<String, String>> {
        Ok(BTreeMap::new())
    }

    /// The functions whose interface is in a network namespace that a file keeps alive.
    fn pinned_interfaces(&self) -> io::Result<BTreeMap<Address, PinnedNamespace>> {
        Ok(BTreeMap::new())
    }

    /// Every device node that a process has open. An error means unknown, not none.
    fn handles(&self) -> io::Result<Vec<Handle>>;

    /// Subscribes, then calls `sink` from a thread of its own. Events are hints, and can be lost.
    fn watch(&self, sink: Box<dyn Fn(Event) + Send>) -> io::Result<()>;
}

/// Container runtimes make one for each pod. Under CRI-O nothing runs in it until a container starts.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PinnedNamespace {
    pub file: String,
    pub has_processes: bool,
}

/// By interface name.
pub type Network = BTreeMap<String, Link>;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Link {
    /// All but `accept_ra`.
    pub settings: LinkSettings,
    pub carrier: bool,
    pub altnames: Vec<String>,
    pub permanent_mac: Option<Mac>,
    /// The weightiest use. Link-local addresses and routes are none.
    pub used: Option<LinkUse>,
    pub link_local: Vec<IpAddr>,
}

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, derive_more::Display,
)]
pub enum LinkUse {
    #[display("a route")]
    Route,
    #[display("the address {_0}")]
    Address(IpAddr),
    #[display("the default route")]
    DefaultRoute,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Handle {
    pub pid: u32,
    pub node: Node,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Event {
    /// It came, went or changed driver, or an interface or disk of it did.
    Function(Address),
    /// The kernel's driver has started this NVMe controller, as it does after each reset.
    NvmeStarted(Address),
    /// The host's node of a group was made, removed or given another owner.
    Node(GroupId),
    /// The host's node of a group, or with none the node of some device, was opened or closed.
    Opened(Option<GroupId>),
    /// An interface has changed, or gained or lost an address.
    Network,
    /// Events were lost, a driver was loaded, or a parent of slices came or went: anything may have changed.
    Lost,
}
