//! What a container needs to use a unit, in the formats that its consumers read.

use std::collections::BTreeMap;

use pcie_vfio::{Address, GroupId};

use super::World;
use crate::model::{Nodes, UnitRecord};

const CONTAINER: &str = "/dev/vfio/vfio";
const RDMA_CM: &str = "/dev/infiniband/rdma_cm";
const VHOST_NET: &str = "/dev/vhost-net";
const TUN: &str = "/dev/net/tun";

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Grant {
    id: Address,
    group: Option<GroupId>,
    cdevs: Vec<String>,
    vhost: bool,
    /// The names of its RDMA device and of its nodes.
    rdma: Vec<String>,
    /// Multus wants a device-info file for it.
    pub(crate) network: bool,
    parent: Option<Address>,
}

pub(crate) struct GrantNode {
    pub(crate) path: String,
    /// Every holder has it, and by itself it reaches no device.
    pub(crate) shared: bool,
}

impl Grant {
    /// For a unit whose hardware is ready. The error names what the host lacks.
    pub(super) fn of(world: &World, id: Address, unit: &UnitRecord) -> Result<Self, String> {
        let (facts, terms) = (&world.facts, world.terms(&unit.home));
        let primary = &facts.functions[&id];
        let vfio = !unit.home.host_driver();
        let cdevs = unit.addresses().filter(|_| vfio && terms.nodes != Nodes::Group);
        let cdevs: Option<Vec<_>> = cdevs.map(|address| facts.functions[&address].cdev_node()).collect();
        let rdma = facts
            .labels
            .get(&id)
            .filter(|_| terms.rdma)
            .map(|labels| labels.rdma.clone())
            .unwrap_or_default();
        if terms.rdma && rdma.is_empty() {
            return Err("its pool has rdma = true, and it has no RDMA device; that needs driver = \"host\" and the RDMA modules".into());
        }
        if terms.vhost_net && !facts.vhost_net {
            return Err("its pool has vhost_net = true, and /dev/vhost-net or /dev/net/tun is missing; run `modprobe vhost_net`".into());
        }
        Ok(Self {
            id,
            group: primary.group.filter(|_| vfio && terms.nodes != Nodes::Iommufd),
            cdevs: match cdevs {
                None if terms.nodes == Nodes::Iommufd => {
                    return Err("its pool has nodes = \"iommufd\", and this kernel gives it no such node; use \"group\"".into());
                }
                cdevs => cdevs.unwrap_or_default(),
            },
            vhost: terms.vhost_net,
            rdma,
            network: primary.class.is_network(),
            parent: primary.vf.map(|vf| vf.parent),
        })
    }

    /// Every numbered node that leads to this unit, whatever its pool hands out.
    pub(super) fn reachable(world: &World, unit: &UnitRecord) -> Vec<String> {
        let functions = unit.addresses().filter_map(|address| world.facts.functions.get(&address));
        let vfio = functions
            .flat_map(|function| function.group.map(GroupId::node).into_iter().chain(function.cdev_node()));
        let rdma = unit
            .addresses()
            .filter_map(|address| world.facts.labels.get(&address))
            .flat_map(|labels| &labels.rdma);
        vfio.chain(rdma.map(|name| format!("/dev/infiniband/{name}"))).collect()
    }

    fn rdma_nodes(&self) -> impl Iterator<Item = (&'static str, String)> {
        self.rdma.iter().filter_map(|name| {
            let kind = ["uverbs", "umad", "issm"].into_iter().find(|kind| name.starts_with(kind))?;
            Some((kind, format!("/dev/infiniband/{name}")))
        })
    }

    fn rdma_device(&self) -> Option<&str> {
        self.rdma
            .iter()
            .map(String::as_str)
            .find(|name| !self.rdma_nodes().any(|(kind, _)| name.starts_with(kind)))
    }

    pub(crate) fn nodes(&self) -> Vec<GrantNode> {
        let shared = [
            (CONTAINER, self.group.is_some()),
            ("/dev/iommu", !self.cdevs.is_empty()),
            (VHOST_NET, self.vhost),
            (TUN, self.vhost),
            (RDMA_CM, !self.rdma.is_empty()),
        ];
        let shared = shared
            .into_iter()
            .filter(|(_, given)| *given)
            .map(|(path, _)| GrantNode { path: path.into(), shared: true });
        let own = self
            .group
            .map(GroupId::node)
            .into_iter()
            .chain(self.cdevs.clone())
            .chain(self.rdma_nodes().map(|(_, path)| path));
        shared.chain(own.map(|path| GrantNode { path, shared: false })).collect()
    }

    /// Its value in `PCIDEVICE_<NAME>_INFO`: compact, with the keys in order.
    pub(crate) fn info(&self) -> String {
        // Only the RDMA names are the kernel's text. The rest needs no escaping.
        let mut info = format!(r#"{{"generic":{{"deviceID":"{}"}}"#, self.id);
        if let Some(device) = self.rdma_device() {
            let own = [("rdma_cm", RDMA_CM.into()), ("rdma_dev", device.into())];
            let rdma: BTreeMap<_, _> = self.rdma_nodes().chain(own).collect();
            info += &format!(r#","rdma":{}"#, serde_json::to_string(&rdma).expect("the keys are text"));
        }
        let vfio = self
            .group
            .map(|group| (CONTAINER, group.node()))
            .or_else(|| Some(("/dev/iommu", self.cdevs.first()?.clone())));
        if let Some((mount, own)) = vfio {
            info += &format!(r#","vfio":{{"dev-mount":"{own}","mount":"{mount}"}}"#);
        }
        if self.vhost {
            info += &format!(r#","vhost":{{"net-mount":"{VHOST_NET}","tun-mount":"{TUN}"}}"#);
        }
        info + "}"
    }

    /// The body of its Multus device-info file.
    pub(crate) fn device_info(&self) -> String {
        let optional = [
            ("pf-pci-address", self.parent.map(|parent| parent.to_string())),
            ("rdma-device", self.rdma_device().map(String::from)),
            ("vhost-net", self.vhost.then(|| VHOST_NET.into())),
        ];
        let optional = optional.into_iter().filter_map(|(key, value)| Some((key, value?)));
        let pci: BTreeMap<_, _> = optional.chain([("pci-address", self.id.to_string())]).collect();
        format!(
            r#"{{"type":"pci","version":"1.1.0","pci":{}}}"#,
            serde_json::to_string(&pci).expect("the keys are text")
        )
    }
}
