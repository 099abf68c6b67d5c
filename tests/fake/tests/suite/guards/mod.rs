//! P4: nothing that the host uses is taken.

mod gpus;
mod passing_opens;
mod storage;
mod unreadable;

use pcie_fake::{Device, FakeKernel, Fault, parsed, wait_until};
use pcie_vfio::{LinkUse, Op};

use crate::support::*;

fn disks() -> [Device; 2] {
    [Device::nvme(A, 0), Device::nvme(B, 1)]
}

fn nics() -> [Device; 2] {
    [Device::nic(A, "ens1"), Device::nic(B, "ens2")]
}

fn gpus() -> [Device; 2] {
    [Device::gpu(A), Device::gpu(B)]
}

fn everything() -> String {
    pool(r#"class = ["nvme", "network", "display"]"#)
}

/// The device at `A` is refused with no write and with these words, and its idle twin is taken.
/// Both when the use is there at the start, and when it begins under a running agent unannounced.
#[track_caller]
fn refuses(twins: [Device; 2], use_it: impl Fn(&FakeKernel), why: &[&str]) {
    for live in [false, true] {
        let mut node = Node::new(twins.clone(), &if live { String::new() } else { everything() });
        if live {
            node = node.with_agent();
            node.kernel.mute(true);
            use_it(&node.kernel);
            node.kernel.mute(false);
            node.reload(&everything());
        } else {
            use_it(&node.kernel);
            node = node.with_agent();
        }
        assert_mentions(&node.problem("refused"), why);
        node.wait_state(B, "free");
        node.wait_state(A, "refused");
        assert_eq!(node.kernel.writes_to(A), NONE);
        if !live {
            Capture::of(&node).assert_reads_as(&node);
        }
    }
}

#[test]
fn p4_a_mounted_disk_is_refused() {
    refuses(disks(), |kernel| kernel.mount("nvme0n1", "/data"), &["nvme0n1", "/data"]);
}

#[test]
fn p4_a_disk_with_a_mounted_partition_is_refused() {
    refuses(disks(), |kernel| kernel.mount("nvme0n1p1", "/boot"), &["nvme0n1p1", "/boot"]);
}

#[test]
fn p4_a_disk_that_only_a_container_has_mounted_is_refused() {
    let mount = |kernel: &FakeKernel| {
        let pid = kernel.spawn("container");
        kernel.link(&format!("proc/{pid}/ns/mnt"), "mnt:[4026532999]");
        kernel.write(&format!("proc/{pid}/mountinfo"), "40 22 259:1 / /volume rw - xfs /dev/nvme0n1p1 rw\n");
        kernel.claim_disk("nvme0n1p1");
    };
    refuses(disks(), mount, &["nvme0n1"]);
}

#[test]
fn p4_swap_is_refused() {
    let swaps = "Filename Type Size Used Priority\n/dev/nvme0n1p1 partition 1024 0 -2\n";
    refuses(disks(), |kernel| kernel.write("proc/swaps", swaps), &["nvme0n1p1", "swap"]);
}

#[test]
fn p4_a_member_of_a_stacked_device_is_refused() {
    let join = |kernel: &FakeKernel| kernel.write("sys/class/block/nvme0n1p1/holders/md0", "");
    refuses(disks(), join, &["nvme0n1p1", "md0"]);
}

#[test]
fn p4_the_second_disk_of_a_btrfs_is_refused() {
    refuses(disks(), |kernel| kernel.write("sys/fs/btrfs/1234/devices/nvme0n1", ""), &["nvme0n1", "btrfs"]);
}

#[test]
fn p4_the_disk_behind_a_loop_device_is_refused() {
    let attach =
        |kernel: &FakeKernel| kernel.write("sys/class/block/loop3/loop/backing_file", "/dev/nvme0n1\n");
    refuses(disks(), attach, &["nvme0n1", "loop3"]);
}

#[test]
fn p4_a_disk_that_the_kernel_holds_out_of_sight_is_refused() {
    refuses(disks(), |kernel| kernel.claim_disk("nvme0n1p1"), &["nvme0n1"]);
}

#[test]
fn p4_a_disk_that_a_process_has_open_is_refused() {
    refuses(
        disks(),
        |kernel| kernel.open_node(kernel.spawn("postgres"), "nvme0n1"),
        &["nvme0n1", "postgres"],
    );
}

#[test]
fn p4_a_controller_that_a_process_has_open_is_refused() {
    refuses(disks(), |kernel| kernel.open_node(kernel.spawn("xnvme"), "nvme0"), &["nvme0", "xnvme"]);
}

#[test]
fn p4_a_nic_with_an_address_is_refused() {
    let address = LinkUse::Address(parsed("192.0.2.7"));
    refuses(nics(), |kernel| kernel.use_interface("ens1", Some(address)), &["ens1", "192.0.2.7"]);
}

#[test]
fn p4_a_nic_with_only_a_route_is_refused() {
    refuses(nics(), |kernel| kernel.use_interface("ens1", Some(LinkUse::Route)), &["ens1", "route"]);
}

#[test]
fn p4_a_nic_under_a_bond_a_bridge_and_a_vlan_is_refused_with_the_chain() {
    let stack = |kernel: &FakeKernel| {
        [("ens1", "bond0"), ("bond0", "br0"), ("br0", "br0.7")]
            .iter()
            .for_each(|(lower, upper)| kernel.stack(lower, upper));
        kernel.use_interface("br0.7", Some(LinkUse::DefaultRoute));
    };
    refuses(nics(), stack, &["ens1", "bond0", "br0.7", "default route"]);
}

#[test]
fn p4_a_nic_whose_interface_is_out_of_sight_is_refused() {
    refuses(nics(), |kernel| kernel.lend_interface(A, kernel.spawn("router")), &["namespace"]);
}

#[test]
fn p4_a_gpu_that_a_process_has_open_is_refused() {
    refuses(gpus(), |kernel| kernel.open_node(kernel.spawn("Xorg"), "card2"), &["card2", "Xorg"]);
}

fn boot_display(config: &str) -> Node {
    let node = Node::new(gpus(), config);
    node.kernel.write(&format!("sys/bus/pci/devices/{A}/boot_vga"), "1\n");
    node.kernel.write(&format!("sys/bus/pci/devices/{B}/boot_vga"), "0\n");
    node.with_agent()
}

#[test]
fn p4_the_boot_display_is_refused() {
    let node = boot_display(&everything());
    assert_mentions(&node.problem("refused"), &[A, "boot display", "force"]);
    assert_eq!((node.units(POOL), node.kernel.writes_to(A)), (vec![B.into()], vec![]));
    assert_mentions(&node.ctl("apply").exits(3), &["boot display"]);
}

#[test]
fn p4_force_holds_only_for_the_hardware_first_seen_there() {
    let mut node = boot_display(&format!("{}force = [\"{A}\"]", everything()));
    node.wait_state(A, "free");
    node.settle();
    node.power_cycle();
    node.kernel.unplug(A);
    node.kernel.plug(Device::nvme(A, 0));
    node.kernel.mount("nvme0n1p1", "/");
    node.start_agent();
    node.problem("refused");
    node.settle();
    assert_eq!(node.kernel.writes_to(A), NONE);
}

#[test]
fn p4_a_whole_group_is_refused_for_one_member_in_use() {
    let devices = [Device::nic(A, "ens1f0"), Device::nic(A1, "ens1f1").grouped_with(A)];
    let node = Node::new(devices, &(pool(r#"interface = "ens1f1""#) + "whole_group = true"));
    node.kernel.use_interface("ens1f0", Some(LinkUse::DefaultRoute));
    let node = node.with_agent();
    assert_mentions(&node.problem("refused"), &[A1, "group", A, "ens1f0", "default route"]);
    assert_eq!(node.kernel.writes(), NONE);
}

#[test]
fn p4_a_pf_is_not_taken_from_under_its_vfs() {
    let pf = Device::nic(A, "ens1").with_sriov(2).tune_sriov(|sriov| sriov.preset_vfs = 1);
    let node = Node::new([pf], &pool(&at(A)));
    node.kernel.use_interface("ens1v0", Some(LinkUse::DefaultRoute));
    let node = node.with_agent();
    assert_mentions(&node.problem("refused"), &["VF"]);
    assert_eq!(node.kernel.writes(), NONE);
}

#[test]
fn p4_open_files_that_cannot_be_read_count_as_in_use() {
    let node = Node::new(gpus(), "").with_agent();
    node.kernel.hide_handles(true);
    assert!(!node.reload(&everything()).problems.is_empty());
    assert_eq!(node.kernel.writes(), NONE);
    node.kernel.hide_handles(false);
    node.ctl("apply").exits(0);
    assert_eq!(node.units(POOL), [A, B]);
}

#[test]
fn p4_a_use_seen_in_an_earlier_boot_counts_until_an_apply_finds_it_idle() {
    let mut node = Node::new([Device::nic(A, "ens1"), Device::nvme(B, 0)], &everything());
    node.kernel.use_interface("ens1", Some(LinkUse::DefaultRoute));
    node.kernel.mount("nvme0n1p1", "/data");
    node = node.with_agent();
    node.ctl("apply").exits(3);
    node.power_cycle();
    node.start_agent();
    node.settle();
    assert_eq!([A, B].map(|address| node.device(address).state), ["refused"; 2]);
    assert_eq!(node.kernel.writes(), NONE);
    node.ctl("apply").exits(0);
    assert_eq!(node.units(POOL), [A, B]);
}

#[test]
fn p4_a_disk_in_use_stays_refused_when_it_moves_to_another_address() {
    let mut node = Node::new([Device::nvme(A, 0), Device::nvme(B, 1)], &everything());
    node.kernel.mount("nvme0n1p1", "/data");
    node = node.with_agent();
    node.ctl("apply").exits(3);
    node.power_cycle();
    [A, B].iter().for_each(|address| node.kernel.unplug(address));
    [Device::nvme(A, 1), Device::nvme(B, 0)].into_iter().for_each(|disk| node.kernel.plug(disk));
    node.start_agent();
    node.wait_state(A, "free");
    node.settle();
    assert_eq!(node.kernel.writes_to(B), NONE);
}

#[test]
fn p4_other_hardware_at_a_remembered_address_does_not_inherit_its_serial() {
    let mut node = Node::new([Device::nvme(A, 0)], &pool(r#"serial = "SN0""#)).with_agent();
    node.power_cycle();
    node.kernel.unplug(A);
    [Device::nvme(A, 1), Device::nvme(B, 0)].into_iter().for_each(|disk| node.kernel.plug(disk));
    node.start_agent();
    node.wait_state(B, "free");
    node.settle();
    assert_eq!(node.kernel.writes_to(A), NONE);
}

#[test]
fn p4_a_use_that_begins_after_the_plan_is_seen_before_the_first_write() {
    let node = Node::new([Device::nvme(A, 0)], "").with_agent();
    let trap = node.kernel.trap_op(Fault::Block, |op| matches!(op, Op::ReadOverride { .. }));
    std::thread::scope(|scope| {
        scope.spawn(|| node.reload(&everything()));
        wait_until("the take to begin", || trap.hits() > 0);
        node.kernel.mount("nvme0n1p1", "/late");
        drop(trap);
    });
    assert_eq!(node.kernel.writes(), NONE);
}

#[test]
fn a_group_with_a_direct_region_is_refused_since_no_vm_could_use_it() {
    let node = Node::new(gpus(), &everything());
    let regions = "0x00000000a0000000 0x00000000a0ffffff direct\n0x00000000fee00000 0x00000000feefffff msi\n";
    node.kernel.write(&format!("sys/bus/pci/devices/{A}/iommu_group/reserved_regions"), regions);
    let relaxable = regions.replace("direct", "direct-relaxable");
    node.kernel.write(&format!("sys/bus/pci/devices/{B}/iommu_group/reserved_regions"), relaxable);
    let node = node.with_agent();
    assert_mentions(&node.problem("host"), &[A, "firmware"]);
    assert_eq!(node.units(POOL), [B]);
}

#[test]
fn p4_a_nic_that_carries_an_interface_of_another_namespace_is_refused() {
    refuses(nics(), |kernel| kernel.stack_elsewhere("ens1", "macvlan0"), &["ens1", "macvlan0", "namespace"]);
}
