//! P6: what the kubelet is told follows the hardware.

use pcie_fake::{Device, parsed, wait_until};
use pcie_vfio::{Event, Op};

use crate::support::*;

fn two_units() -> Node {
    let node = Node::new([A, B].map(Device::accelerator), &accelerators()).with_kubelet();
    node.wait_healthy(POOL, &[A, B]);
    node.kernel.clear_log();
    node
}

fn two_vfs(keys: &str) -> Node {
    let node =
        Node::new([Device::nic(A, "ens1").with_sriov(2)], &(sriov(2) + &vf_pool() + keys)).with_kubelet();
    node.wait_healthy(POOL, &VF[..2]);
    node
}

fn announce(node: &Node, address: &str) {
    node.kernel.emit(Event::Function(parsed(address)));
}

#[test]
fn p6_a_removed_device_is_listed_unhealthy_and_served_again_when_it_returns() {
    let node = two_units();
    node.kernel.unplug(A);
    node.wait_healthy(POOL, &[B]);
    assert_eq!(node.kubelet.list(POOL).unwrap().devices.len(), 2);
    node.wait_state(A, "missing");
    node.kernel.plug(Device::accelerator(A));
    node.kernel.plug(Device::accelerator(C));
    node.wait_healthy(POOL, &[A, B, C]);
}

#[test]
fn p6_an_outside_unbind_is_listed_unhealthy_and_repaired_at_apply() {
    let node = two_units();
    node.kernel.by_hand(&Op::Unbind { address: parsed(A), driver: parsed(VFIO) }).unwrap();
    node.wait_healthy(POOL, &[B]);
    assert_mentions(&node.ctl(&format!("show {A}")).exits(0), &["driver"]);
    node.ctl("apply").exits(0);
    node.wait_healthy(POOL, &[A, B]);
    node.apply("");
    assert_eq!(node.kernel.driver(A), "accel");
}

#[test]
fn p6_a_newcomer_that_makes_the_group_not_viable_is_named() {
    let node = two_units();
    node.kernel.plug(Device::gpu(C).grouped_with(A));
    node.wait_healthy(POOL, &[B]);
    assert_mentions(&node.device(A).reason, &[C]);
    node.kernel.unplug(C);
    node.wait_healthy(POOL, &[A, B]);
    assert_eq!(node.kernel.writes_to(C), NONE);
}

#[test]
fn p6_vfs_destroyed_by_hand_are_listed_unhealthy_and_made_again_unaided() {
    let node = two_vfs("");
    node.kernel.by_hand(&Op::SetVfCount { pf: parsed(A), count: 0 }).unwrap();
    node.wait_healthy(POOL, &NONE);
    node.wait_healthy(POOL, &VF[..2]);
}

#[test]
fn p6_dead_config_space_is_found_with_no_event_and_no_op() {
    let node = two_units();
    node.kernel.set_dead(A, true);
    node.wait_healthy(POOL, &[B]);
    assert_mentions(&node.device(A).reason, &["config space"]);
    node.kernel.set_dead(A, false);
    announce(&node, A);
    node.wait_healthy(POOL, &[A, B]);
    assert_eq!(node.kernel.ops(), []);
}

#[test]
fn p6_a_vf_whose_ids_read_as_all_ones_is_healthy_until_the_rest_does() {
    let node = two_vfs("");
    node.kernel.set_dead(VF[0], true);
    announce(&node, VF[0]);
    node.wait_healthy(POOL, &[VF[1]]);
}

#[test]
fn the_config_space_of_a_sleeping_device_is_not_read() {
    let node = two_units();
    node.kernel.write(&format!("sys/bus/pci/devices/{A}/power_state"), "D3cold\n");
    [A, B].iter().for_each(|address| node.kernel.set_dead(address, true));
    [A, B].iter().for_each(|address| announce(&node, address));
    node.wait_healthy(POOL, &[A]);
    node.ctl("apply");
    assert_eq!(node.device(A).healthy, Some(true));
}

#[test]
fn p6_after_lost_events_everything_is_read_again() {
    let node = two_units();
    node.kernel.mute(true);
    node.kernel.by_hand(&Op::Unbind { address: parsed(A), driver: parsed(VFIO) }).unwrap();
    node.kernel.plug(Device::accelerator(C));
    node.kernel.mute(false);
    node.kernel.emit(Event::Lost);
    node.wait_healthy(POOL, &[B, C]);
}

#[test]
fn spurious_and_repeated_events_change_nothing() {
    let node = two_units();
    let listed = node.kubelet.list(POOL).unwrap().at;
    let events = [Event::Lost, Event::Network, Event::Opened(None), Event::Node(node.kernel.group(A))];
    for event in events.into_iter().chain([A, C].map(parsed).map(Event::Function)).cycle().take(600) {
        node.kernel.emit(event);
    }
    node.ctl("apply").exits(0);
    assert_eq!((node.kubelet.list(POOL).unwrap().at, node.kernel.ops()), (listed, vec![]));
}

#[test]
fn p6_an_uncorrectable_error_is_listed_unhealthy() {
    let node = two_units();
    node.kernel.write(
        &format!("sys/bus/pci/devices/{A}/aer_dev_fatal"),
        "Data Link Protocol 1\nTOTAL_ERR_FATAL 1\n",
    );
    announce(&node, A);
    node.wait_healthy(POOL, &[B]);
    assert_mentions(&node.device(A).reason, &["uncorrectable"]);
}

#[test]
fn a_lost_carrier_counts_only_with_require_carrier() {
    let node = two_vfs("require_carrier = true");
    node.kernel.set_cable(A, false);
    node.wait_healthy(POOL, &NONE);
    assert_mentions(&node.device(VF[0]).reason, &[A, "carrier"]);
    node.apply(&(sriov(2) + &vf_pool()));
    node.wait_healthy(POOL, &VF[..2]);
}

#[test]
fn p6_a_unit_whose_node_has_gone_is_unhealthy() {
    let node = two_units();
    let group = node.kernel.group(A);
    std::fs::remove_file(node.kernel.path(group.node())).unwrap();
    node.kernel.emit(Event::Node(group));
    node.wait_healthy(POOL, &[B]);
    wait_until("the reason", || node.device(A).reason.contains(&group.node()));
}

#[test]
fn p6_the_first_uncorrectable_error_of_a_vf_counts() {
    let node = two_vfs("");
    node.kernel.write(&format!("sys/bus/pci/devices/{}/aer_dev_nonfatal", VF[0]), "TOTAL_ERR_NONFATAL 1\n");
    node.wait_healthy(POOL, &[VF[1]]);
}

#[test]
fn an_error_that_a_vf_had_before_the_agent_started_is_no_news() {
    let mut node = two_vfs("");
    let count = |node: &Node, vf, errors| {
        node.kernel.write(
            &format!("sys/bus/pci/devices/{vf}/aer_dev_nonfatal"),
            format!("TOTAL_ERR_NONFATAL {errors}\n"),
        );
    };
    node.kill_agent();
    count(&node, VF[0], 1);
    node.start_agent();
    node.reload(&(sriov(2) + &vf_pool()));
    count(&node, VF[1], 1);
    wait_until("the new error", || node.device(VF[1]).healthy == Some(false));
    assert_eq!(node.device(VF[0]).healthy, Some(true));
}

/// The kernel drops the PF's driver link first, sends no event, and then waits for the open VF.
#[test]
fn p6_vfs_are_unhealthy_while_the_unload_of_their_pfs_driver_is_blocked() {
    let node = two_vfs("");
    let link = format!("sys/devices/pci0000:00/{A}/driver");
    node.kernel.remove(&link);
    node.wait_healthy(POOL, &NONE);
    assert_mentions(&node.device(VF[1]).reason, &[A, "driver"]);
    node.kernel.link(&link, "sys/bus/pci/drivers/igb");
    node.wait_healthy(POOL, &VF[..2]);
}

#[test]
fn a_drive_that_is_still_being_probed_has_no_identity_yet() {
    for state in ["connecting", "new"] {
        let mut node = Node::new([Device::nvme(A, 0)], &pool(&at(A))).with_agent();
        node.prepare(1, &[A]).unwrap();
        node.power_cycle();
        let show = |node: &Node, state, serial| {
            node.kernel.write("sys/class/nvme/nvme0/serial", serial);
            node.kernel.write("sys/class/nvme/nvme0/state", state);
        };
        show(&node, state, "(efault)");
        node.start_agent();
        node.settle();
        assert_eq!(
            (node.status().problems.iter().find(|it| it.kind == "changed"), node.kernel.writes()),
            (None, vec![])
        );
        show(&node, "live", "SN0");
        announce(&node, A);
        node.prepare(1, &[A]).unwrap();
    }
}

#[test]
fn a_unit_is_leaving_only_while_a_cordon_is_all_that_is_wrong() {
    let node = two_units();
    let verdict = || (node.device(A).healthy, node.device(A).leaving);
    assert_eq!(verdict(), (Some(true), false));
    node.ctl(&format!("cordon {A}")).exits(0);
    assert_eq!(verdict(), (Some(false), true));
    node.kernel.set_dead(A, true);
    wait_until("the fault to show", || verdict() == (Some(false), false));
}
