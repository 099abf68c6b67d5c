//! What a container needs to use a unit, in the formats that its consumers read.

use std::collections::BTreeMap;

use pcie_vfio::{Address, Function};
use serde_json::json;

use crate::model::{Inventory, Nodes, PoolSettings, Reason, UnitRecord};

const CONTAINER: &str = "/dev/vfio/vfio";
const RDMA_CM: &str = "/dev/infiniband/rdma_cm";
const VHOST_NET: &str = "/dev/vhost-net";
const TUN: &str = "/dev/net/tun";

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Grant {
    /// What its consumers call it.
    pub(crate) address: Address,
    /// The nodes of its groups, that of `address` first.
    groups: Box<[String]>,
    cdevs: Vec<String>,
    vhost: bool,
    /// The names of its RDMA device and of its nodes.
    rdma: Vec<String>,
    /// Multus wants a device-info file for it.
    pub(crate) network: bool,
    parent: Option<Address>,
}

impl Grant {
    /// For a unit whose hardware is ready. The error names what the host lacks.
    pub(crate) fn of(
        inventory: &Inventory,
        unit: &UnitRecord,
        settings: &PoolSettings,
    ) -> Result<Self, Reason> {
        let (primary, vfio) =
            (&inventory.functions[&unit.primary()], unit.assignment.kind().has_vfio_nodes());
        let cdevs = unit.addresses().filter(|_| vfio && settings.nodes != Nodes::Group);
        let cdevs: Option<Vec<_>> = cdevs.map(|address| inventory.functions[&address].cdev_node()).collect();
        let (members, mut groups) =
            (unit.addresses().filter(|_| vfio && settings.nodes != Nodes::Iommufd), Vec::new());
        for node in members.filter_map(|address| inventory.functions[&address].group_node()) {
            groups.extend((!groups.contains(&node)).then_some(node));
        }
        let info = inventory.driver_info.get(&primary.address).filter(|_| settings.rdma);
        let rdma = info.map(|info| info.rdma.clone()).unwrap_or_default();
        if settings.rdma && rdma.is_empty() {
            Err(Reason::NoRdma)
        } else if settings.vhost_net && !inventory.vhost_net {
            Err(Reason::NoVhostNet)
        } else if settings.nodes == Nodes::Iommufd && cdevs.is_none() {
            Err(Reason::NoIommufd)
        } else {
            Ok(Self {
                address: primary.address,
                groups: groups.into(),
                cdevs: cdevs.unwrap_or_default(),
                vhost: settings.vhost_net,
                rdma,
                network: primary.class.is_network() && !primary.address.is_mdev(),
                parent: primary.vf.map(|vf| vf.parent),
            })
        }
    }

    /// The same nodes, under the name of another function of the unit.
    pub(crate) fn for_companion(&self, function: &Function) -> Self {
        let mut grant =
            Self { address: function.address, network: function.class.is_network(), ..self.clone() };
        grant.groups.sort_by_key(|node| Some(node) != function.group_node().as_ref());
        grant
    }

    /// Every numbered node that leads to this unit, whatever its pool hands out.
    pub(crate) fn reachable(inventory: &Inventory, unit: &UnitRecord) -> Vec<String> {
        let functions = inventory.present(unit.addresses());
        let vfio = functions.iter().flat_map(|it| it.group_node().into_iter().chain(it.cdev_node()));
        let rdma =
            unit.addresses().filter_map(|it| inventory.driver_info.get(&it)).flat_map(|info| &info.rdma);
        vfio.chain(rdma.map(|name| format!("/dev/infiniband/{name}"))).collect()
    }

    fn rdma_nodes(&self) -> impl Iterator<Item = (&'static str, String)> {
        self.rdma.iter().filter_map(|name| {
            let kind = ["uverbs", "umad", "issm"].into_iter().find(|kind| name.starts_with(kind))?;
            Some((kind, format!("/dev/infiniband/{name}")))
        })
    }

    fn rdma_device(&self) -> Option<&str> {
        let is_node = |name: &&str| self.rdma_nodes().any(|(kind, _)| name.starts_with(kind));
        self.rdma.iter().map(String::as_str).find(|name| !is_node(name))
    }

    /// The nodes that every holder has, and that by themselves reach no device.
    pub(crate) fn shared_nodes(&self) -> impl Iterator<Item = String> {
        let nodes = [
            (CONTAINER, !self.groups.is_empty()),
            ("/dev/iommu", !self.cdevs.is_empty()),
            (VHOST_NET, self.vhost),
            (TUN, self.vhost),
            (RDMA_CM, !self.rdma.is_empty()),
        ];
        nodes.into_iter().filter(|(_, given)| *given).map(|(path, _)| path.into())
    }

    pub(crate) fn own_nodes(&self) -> impl Iterator<Item = String> {
        let rdma = self.rdma_nodes().map(|(_, path)| path);
        self.groups.clone().into_iter().chain(self.cdevs.clone()).chain(rdma)
    }

    /// Its value in `PCIDEVICE_<NAME>_INFO`.
    pub(crate) fn info(&self) -> serde_json::Value {
        let mut info = json!({ "generic": { "deviceID": self.address } });
        if let Some(device) = self.rdma_device() {
            let own = [("rdma_cm", RDMA_CM.into()), ("rdma_dev", device.into())];
            info["rdma"] = json!(BTreeMap::from_iter(self.rdma_nodes().chain(own)));
        }
        let iommufd = || Some(("/dev/iommu", self.cdevs.first()?.clone()));
        if let Some((mount, own)) =
            self.groups.first().map(|group| (CONTAINER, group.clone())).or_else(iommufd)
        {
            info["vfio"] = json!({ "dev-mount": own, "mount": mount });
        }
        if self.vhost {
            info["vhost"] = json!({ "net-mount": VHOST_NET, "tun-mount": TUN });
        }
        info
    }

    /// The body of its Multus device-info file.
    pub(crate) fn device_info(&self) -> String {
        let keys = [
            ("pci-address", Some(self.address.to_string())),
            ("pf-pci-address", self.parent.map(|parent| parent.to_string())),
            ("rdma-device", self.rdma_device().map(String::from)),
            ("vhost-net", self.vhost.then(|| VHOST_NET.into())),
        ];
        let pci = BTreeMap::from_iter(keys.into_iter().filter_map(|(key, value)| Some((key, value?))));
        format!(r#"{{"type":"pci","version":"1.1.0","pci":{}}}"#, json!(pci))
    }
}
