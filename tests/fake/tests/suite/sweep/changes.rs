//! The changes that are swept, and what must hold however one was cut short.

use std::collections::BTreeMap;

use pcie_agent_api::Progress;
use pcie_fake::{Device, Setup, SliceInterface};
use pcie_vfio::{Address, Op};

use crate::gpus::{companion, vgpus};
use crate::support::*;

pub(super) type Setups = BTreeMap<Address, Setup>;

pub(super) struct Change {
    pub(super) name: &'static str,
    devices: Vec<Device>,
    pub(super) before: String,
    /// With none, the change is `agentctl give-back`.
    after: Option<String>,
}

/// A run with no fault.
pub(super) struct Reference {
    /// Before the agent first started.
    pub(super) found: Setups,
    pub(super) old: Setups,
    pub(super) new: Setups,
    pub(super) ops: Vec<Op>,
}

fn vfs(count: u16) -> String {
    sriov(count) + "pf = { mtu = 9000 }\nvf = { mac = \"stable\", vlan = 100 }\n" + &vf_pool()
}

impl Change {
    fn of_card(name: &'static str, before: String, after: Option<String>) -> Self {
        Self { name, devices: vec![Device::gpu(A), Device::audio(A1).preset("pci-stub")], before, after }
    }

    fn of_pf(name: &'static str, before: String, after: String) -> Self {
        Self { name, devices: vec![Device::nic(A, "ens1").with_sriov(4).down()], before, after: Some(after) }
    }

    pub(super) fn bind() -> Self {
        Self::of_card("bind", String::new(), Some(pool(&at(A))))
    }

    pub(super) fn rule_removal() -> Self {
        Self::of_card("rule removal", pool(&at(A)), Some(String::new()))
    }

    pub(super) fn give_back() -> Self {
        Self::of_card("give-back", pool(&at(A)), None)
    }

    pub(super) fn vf_creation() -> Self {
        Self::of_pf("VF creation", String::new(), vfs(1))
    }

    pub(super) fn resize() -> Self {
        Self::of_pf("resize", vfs(1), vfs(2))
    }

    pub(super) fn vf_removal() -> Self {
        Self::of_pf("VF removal", vfs(1), String::new())
    }

    pub(super) fn mtu() -> Self {
        Self::of_pf("MTU", sriov(0), sriov(0) + "pf = { mtu = 9000 }\n")
    }

    pub(super) fn vf_settings() -> Self {
        let devices = vec![Device::nic(A, "ens1").with_sriov(4)];
        Self {
            name: "VF settings",
            devices,
            before: sriov(1),
            after: Some(sriov(1) + "vf = { vlan = 100 }\n"),
        }
    }

    fn of_slices(
        name: &'static str,
        interface: SliceInterface,
        before: String,
        after: Option<String>,
    ) -> Self {
        let card = Device::vgpu(A, interface)
            .tune_sriov(|sriov| sriov.max_vfs = 2)
            .tune_slicing(|it| it.capacity = 24);
        Self { name, devices: vec![card], before, after }
    }

    pub(super) fn slice_creation() -> Self {
        Self::of_slices(
            "vGPU creation",
            SliceInterface::PerVf,
            String::new(),
            Some(vgpus("NVIDIA L40S-12Q", "max")),
        )
    }

    pub(super) fn mdev_creation() -> Self {
        Self::of_slices("mdev creation", SliceInterface::Mdev, String::new(), Some(vgpus("nvidia-1152", "1")))
    }

    pub(super) fn slice_type() -> Self {
        Self::of_slices(
            "slice type",
            SliceInterface::Mdev,
            vgpus("nvidia-1152", "max"),
            Some(vgpus("nvidia-1154", "max")),
        )
    }

    pub(super) fn slice_give_back() -> Self {
        Self::of_slices("give-back of slices", SliceInterface::MdevOnVfs, vgpus("nvidia-1152", "1"), None)
    }

    pub(super) fn split_card() -> Self {
        let devices = vec![Device::gpu(A), Device { grouped_with: None, ..Device::audio(A1) }];
        Self {
            name: "split card with a companion",
            devices,
            before: String::new(),
            after: Some(pool(&at(A)) + &companion()),
        }
    }

    /// In the old state.
    pub(super) fn node(&self) -> Node {
        let node = Node::new(self.devices.clone(), &self.before).with_agent();
        node.try_reload(false).unwrap();
        node.kernel.clear_log();
        node
    }

    pub(super) fn make(&self, node: &Node) -> Result<Progress, tonic::Status> {
        self.after.iter().for_each(|config| node.configure(config));
        node.try_reload(self.after.is_none())
    }

    pub(super) fn reference(&self) -> Reference {
        let found = pcie_fake::FakeKernel::new(self.devices.clone()).setups();
        let node = self.node();
        let old = node.kernel.setups();
        assert_eq!(self.make(&node).unwrap().problems, []);
        let new = node.kernel.setups();
        assert_ne!(old, new);
        Reference { found, old, new, ops: node.kernel.ops() }
    }
}

/// Each group is wholly on VFIO, wholly off it, or in a quarantine that says why; and what is
/// listed as free can be used.
#[track_caller]
pub(super) fn assert_whole(node: &Node, case: &str) {
    let devices = node.devices();
    for device in devices.iter().filter(|device| device.state != "missing") {
        let members = node.kernel.members(node.kernel.group(&device.address));
        let on_vfio = members.iter().filter(|member| node.kernel.driver(&member.to_string()) == VFIO).count();
        let mut group = devices.iter().filter(|member| member.iommu_group == device.iommu_group);
        let quarantined = group.any(|member| member.state == "quarantined" && !member.reason.is_empty());
        assert!(on_vfio == 0 || on_vfio == members.len() || quarantined, "{case}: half moved: {device:?}");
        let offered = device.state == "free" && device.healthy == Some(true);
        assert!(!offered || node.kernel.is_usable(&device.address), "{case}: offered: {device:?}");
    }
}

/// The undo records have come through: with no rule, all is as it was before the agent.
#[track_caller]
pub(super) fn assert_all_returns(node: &Node, reference: &Reference, case: &str) {
    let progress = node.reload("");
    assert_eq!(node.kernel.setups(), reference.found, "{case}: {progress:?}");
    assert_eq!((progress.pending, progress.problems), (vec![], vec![]), "{case}");
}
