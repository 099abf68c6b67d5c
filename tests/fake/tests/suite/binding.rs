//! Taking devices, and giving them back.

use std::os::unix::fs::MetadataExt;

use nix::errno::Errno;
use nix::sys::signal::Signal;
use pcie_fake::{Device, FakeKernel, Fault, Platform, parsed, wait_until};
use pcie_vfio::Op;

use crate::support::*;

fn gpu_card() -> [Device; 2] {
    [Device::gpu(A), Device::audio(A1)]
}

fn gpus() -> String {
    pool(r#"id = "10de:2330""#)
}

fn binds_to_vfio(op: &Op) -> bool {
    matches!(op, Op::Bind { driver, .. } if driver.is_vfio())
}

#[test]
fn p5_the_other_functions_of_a_card_come_along_as_one_unit() {
    let node = Node::new(gpu_card(), &gpus()).with_kubelet();
    assert_eq!([A, A1].map(|address| node.kernel.driver(address)), [VFIO; 2]);
    node.wait_healthy(POOL, &[A]);
    assert_eq!(node.device(A1).unit.as_deref(), Some(A));
}

#[test]
fn p9_a_twin_that_no_rule_names_is_never_written_to() {
    let node = Node::new([Device::nvme(A, 0), Device::nvme(B, 1)], "").with_agent();
    for _ in 0..rounds(3, 50) {
        node.apply(&pool(r#"serial = "SN0""#));
        assert_eq!(node.kernel.driver(A), VFIO);
        node.apply("");
        assert_eq!(node.kernel.driver(A), "nvme");
    }
    assert_eq!(node.kernel.writes_to(B), NONE);
}

#[test]
fn p9_each_function_gets_back_the_driver_and_override_that_it_was_found_with() {
    let stubbed = Device::accelerator(B).preset("pci-stub");
    let driverless = Device { driver: None, ..Device::accelerator(C) };
    let node = Node::new(gpu_card().into_iter().chain([stubbed, driverless]), "").with_agent();
    let found = node.kernel.setups();
    node.apply(&pool(r#"id = ["10de:2330", "1af4:10f0"]"#));
    assert_eq!([A, A1, B, C].map(|address| node.kernel.driver(address)), [VFIO; 4]);
    node.apply("");
    assert_eq!(node.kernel.setups(), found);
    assert!(cdi::specs(&node.kernel).is_empty());
}

#[test]
fn p1_a_device_that_is_on_vfio_already_is_adopted_and_left_there_with_no_write() {
    let node = Node::new([Device::accelerator(A).preset(VFIO)], &accelerators()).with_agent();
    node.wait_state(A, "free");
    node.apply("");
    assert_eq!((node.kernel.writes(), node.kernel.driver(A)), (vec![], VFIO.into()));
}

#[test]
fn p1_stopping_killing_and_restarting_write_nothing() {
    let mut node =
        Node::new([Device::accelerator(A), Device::accelerator(B)], &accelerators()).with_kubelet();
    let holder = node.run_pod("holder", POOL, &[A]);
    node.kernel.clear_log();
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        node.agent.as_ref().unwrap().signal(signal);
        wait_until("the agent to end", || node.agent_has_ended());
        node.start_agent();
        node.start_shim();
        node.kubelet.start();
        node.wait_healthy(POOL, &[A, B]);
        node.ctl("apply").exits(0);
        assert_eq!(node.lessee(A), Some(holder.pod.uid.clone()));
    }
    assert_eq!(node.kernel.writes(), NONE);
}

#[test]
fn bindings_are_back_after_a_reboot_with_no_command() {
    let mut node = Node::new(gpu_card(), &gpus()).with_agent();
    node.power_cycle();
    assert_eq!(node.kernel.driver(A), "nouveau");
    node.start_agent();
    node.wait_state(A, "free");
    assert!(node.kernel.is_usable(A));
}

#[test]
fn a_neighbour_in_the_group_is_taken_only_with_whole_group() {
    let devices = [Device::gpu(A), Device::accelerator(B).grouped_with(A)];
    let node = Node::new(devices, &gpus()).with_agent();
    assert_mentions(&node.problem("refused"), &[B, "whole_group"]);
    assert_eq!(node.kernel.writes(), NONE);
    node.apply(&(gpus() + "whole_group = true"));
    assert_eq!((node.units(POOL), node.kernel.driver(B)), (vec![A.into()], VFIO.into()));
}

#[test]
fn two_matching_devices_of_one_group_are_one_unit() {
    let devices = [Device::accelerator(A), Device::accelerator(B).grouped_with(A)];
    let node = Node::new(devices, &accelerators()).with_kubelet();
    node.wait_healthy(POOL, &[A]);
    node.run_pod("holder", POOL, &[A]);
    assert_eq!(node.holders()[0].addresses, [A, B]);
}

#[test]
fn a_bridge_is_never_rebound_even_in_the_group_and_named_by_the_rule() {
    const BRIDGE: &str = "0000:00:01.0";
    let devices = [Device::bridge(BRIDGE), Device::accelerator(A).behind(BRIDGE).grouped_with(BRIDGE)];
    let config = pool(&format!("address = [\"{BRIDGE}\", \"{A}\"]")) + "whole_group = true";
    let node = Node::new(devices, &format!("{config}\nforce = [\"{BRIDGE}\"]")).with_agent();
    node.wait_state(A, "free");
    assert_eq!(node.kernel.writes_to(BRIDGE), NONE);
}

#[test]
fn with_no_iommu_nothing_is_unbound_and_the_problem_says_how_to_enable_it() {
    let kernel = FakeKernel::on(Platform { iommu: false, ..Platform::default() }, gpu_card());
    let node = Node::on(kernel, &gpus()).with_agent();
    assert_mentions(&node.ctl("status").out, &["IOMMU", "iommu=on"]);
    assert_eq!(node.kernel.writes(), NONE);
}

#[test]
fn nothing_is_unbound_until_vfio_pci_is_loaded() {
    let kernel = FakeKernel::on(Platform { vfio_loaded: false, ..Platform::default() }, gpu_card());
    let node = Node::on(kernel, &gpus()).with_agent();
    assert_mentions(&node.ctl("status").out, &["modprobe"]);
    assert_eq!(node.kernel.writes(), NONE);
    node.kernel.load_driver(VFIO);
    node.wait_state(A, "free");
}

#[test]
fn p6_a_bind_that_fails_with_ebusy_is_undone_and_never_offered() {
    let node = Node::new(gpu_card(), &gpus());
    let found = node.kernel.setups();
    let trap = node.kernel.trap_op(Fault::Fail(Errno::EBUSY), |op| {
        binds_to_vfio(op) && pcie_fake::subject(op) == Some(parsed(A1))
    });
    let node = node.with_kubelet();
    assert_mentions(&node.problem("failed"), &[A1, "busy"]);
    wait_until("the last try to be undone", || trap.hits() >= 3 && node.kernel.setups() == found);
    assert_eq!(node.kubelet.healthy(POOL), NONE);
    drop(trap);
    node.ctl("apply").exits(0);
    node.wait_healthy(POOL, &[A]);
}

#[test]
fn p5_an_undo_that_fails_quarantines_and_keeps_both_errors() {
    let node = Node::new(gpu_card(), &gpus());
    let take = node.kernel.trap_op(Fault::Fail(Errno::EINVAL), binds_to_vfio);
    let undo =
        node.kernel.trap_op(Fault::Fail(Errno::EIO), |op| matches!(op, Op::Bind { .. } | Op::Reprobe { .. }));
    let mut node = node.with_agent();
    assert_mentions(&node.problem("quarantined"), &["Invalid argument", "Input/output error", "uncordon"]);
    drop((take, undo));
    node.start_agent();
    node.wait_state(A, "quarantined");
    node.ctl(&format!("uncordon {A}")).exits(0);
    node.wait_state(A, "free");
    node.apply("");
    assert_eq!([A, A1].map(|address| node.kernel.driver(address)), ["nouveau", "snd_hda_intel"]);
}

const GRACE: &str = "nvgrace_gpu_vfio_pci";

fn with_a_variant(device: Device) -> Node {
    let node = Node::new([device, Device::gpu(B)], &pool(r#"id = "10de:*""#));
    node.kernel.set_aliases(&format!(
        "alias vfio_pci:v*d*sv*sd*bc*sc*i* vfio_pci\nalias vfio_pci:v000010DEd00002941sv*sd*bc*sc*i* {GRACE}\n"
    ));
    node.kernel.load_driver(GRACE);
    node.with_agent()
}

#[test]
fn the_variant_driver_that_the_kernel_names_is_chosen() {
    let node = with_a_variant(Device { id: parsed("10de:2941"), ..Device::gpu(A) });
    assert_eq!([A, B].map(|address| node.kernel.driver(address)), [GRACE, VFIO]);
    assert_eq!(node.status().pools[0].free, 2);
}

#[test]
fn p1_a_variant_driver_that_is_bound_already_is_accepted() {
    let node = with_a_variant(Device { id: parsed("10de:2941"), ..Device::gpu(A) }.preset(GRACE));
    node.wait_state(A, "free");
    assert_eq!(node.kernel.writes_to(A), NONE);
}

#[test]
fn a_bind_rule_puts_a_device_on_vfio_and_in_no_pool() {
    let node = Node::new([Device::nvme(A, 0)], "[[bind]]\nmatch = { serial = \"SN0\" }").with_agent();
    assert_eq!(node.wait_state(A, "bound").pool, None);
    assert_eq!((node.kernel.driver(A), node.status().pools), (VFIO.into(), vec![]));
}

#[test]
fn owner_gives_the_groups_node_to_that_user() {
    let pcie_vfio::Owner { uid, gid } = possible_owner();
    let config = format!("[[bind]]\nmatch = {{ {} }}\nowner = \"{uid}:{gid}\"", at(A));
    let node = Node::new([Device::accelerator(A)], &config).with_agent();
    wait_until("the node to have its owner", || {
        let node = node.kernel.path(node.kernel.group(A).node()).metadata();
        node.is_ok_and(|node| (node.uid(), node.gid()) == (uid, gid))
    });
}

#[test]
fn early_keeps_a_udev_rule_for_as_long_as_the_device_is_owned() {
    let node = Node::new([Device::gpu(A), Device::audio(A1), Device::gpu(B)], "").with_agent();
    let rules = || udev_rules(&node);
    node.apply(&(pool(&at(A)) + "early = true"));
    wait_until("a udev rule", || rules().contains(A1));
    assert_mentions(&rules(), &[A, "0x10de", "0x2330", "driver_override"]);
    assert!(!rules().contains(B));
    node.apply("");
    wait_until("the rule to go", || rules().is_empty());
}

#[test]
fn p9_give_back_leaves_the_host_as_it_was_found_until_the_next_apply() {
    let devices = [Device::nic(A, "ens1").with_sriov(4), Device::gpu(C)];
    let config = sriov(2) + &vf_pool() + &named_pool("example.com/gpu", &at(C)) + "early = true";
    let node = Node::new(devices, &config);
    let found = node.kernel.setups();
    let mut node = node.with_kubelet();
    node.wait_healthy(POOL, &VF[..2]);
    node.ctl("give-back").exits(0);
    node.start_agent();
    node.settle();
    assert_eq!(node.kernel.setups(), found);
    for folder in ["run/cdi", "run/k8s.cni.cncf.io/devinfo/dp", "etc/udev/rules.d"] {
        wait_until(folder, || std::fs::read_dir(node.kernel.path(folder)).into_iter().flatten().count() == 0);
    }
    node.ctl("apply").exits(0);
    node.wait_healthy(POOL, &VF[..2]);
}

fn udev_rules(node: &Node) -> String {
    let files = std::fs::read_dir(node.kernel.path("etc/udev/rules.d")).into_iter().flatten().flatten();
    files.map(|file| std::fs::read_to_string(file.path()).unwrap_or_default()).collect()
}

#[test]
fn an_early_rule_names_the_variant_driver() {
    let node = with_a_variant(Device { id: parsed("10de:2941"), ..Device::gpu(A) });
    node.apply(&(pool(r#"id = "10de:*""#) + "early = true"));
    wait_until("a udev rule", || udev_rules(&node).contains(A));
    assert_mentions(udev_rules(&node).lines().find(|line| line.contains(A)).unwrap(), &[GRACE]);
}

#[test]
fn p9_a_twin_that_an_early_rule_put_on_vfio_is_given_to_its_driver() {
    let card = |serial| Device { serial: Some(serial), ..Device::accelerator(A) };
    let config = pool(r#"serial = "00-00-00-00-00-00-00-01""#) + "early = true";
    let mut node = Node::new([card(1)], &config).with_agent();
    wait_until("a udev rule", || udev_rules(&node).contains(A));
    node.power_cycle();
    node.kernel.unplug(A);
    node.kernel.plug(card(2).preset(VFIO));
    node.start_agent();
    wait_until("the twin to have its driver", || node.kernel.driver(A) == "accel");
    assert_eq!(node.kernel.setup(A).driver_override, None);
}
