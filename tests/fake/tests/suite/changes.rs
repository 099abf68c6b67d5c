//! P7: changes while pods run.

use pcie_fake::{Device, wait_until};

use crate::support::*;

const OTHER: &str = "example.com/other";

/// A pod runs on `A`, and `B` is free.
fn busy() -> (Node, Container) {
    let devices = [Device::accelerator(A), Device::accelerator(B), Device::nic(C, "ens1").with_sriov(2)];
    let node = Node::new(devices, &accelerators()).with_kubelet();
    let holder = node.run_pod("holder", POOL, &[A]);
    wait_until("the pod's name", || node.holders()[0].pod.is_some());
    node.kernel.clear_log();
    (node, holder)
}

#[test]
fn p7_a_new_pool_and_a_resize_elsewhere_wait_for_nobody() {
    let (node, _holder) = busy();
    let more =
        named_pool(OTHER, r#"parent = "ens1""#) + "[[sriov]]\nmatch = { interface = \"ens1\" }\nvfs = 2";
    node.apply(&(accelerators() + &more));
    node.wait_healthy(OTHER, &node.kernel.vfs(C));
    assert_eq!((node.kubelet.healthy(POOL), node.kernel.writes_to(A)), (vec![A.into(), B.into()], vec![]));
    assert_eq!(node.kubelet.registrations(), 2);
}

#[test]
fn p7_a_removed_rule_gives_back_the_free_unit_now_and_the_held_one_when_its_pod_ends() {
    let (node, holder) = busy();
    node.configure("");
    assert_mentions(&node.ctl("apply --timeout 500ms").exits(5), &["default/holder"]);
    wait_until("the free unit to go back", || node.kernel.driver(B) == "accel");
    assert_eq!(node.kernel.writes_to(A), NONE);
    assert!(node.kubelet.list(POOL).unwrap().devices.iter().any(|device| device.id == A));
    node.kernel.exit(holder.pid);
    node.end_pod(&node.start_container(&holder.pod).unwrap());
    wait_until("the held unit to go back", || node.kernel.driver(A) == "accel");
    assert_eq!(node.kernel.writes_to(A)[0], format!("reset {A}"));
    wait_until("the pool to end", || node.kubelet.list(POOL).is_none());
}

#[test]
fn p7_reverting_the_config_cancels_a_change_that_waits() {
    let (node, holder) = busy();
    assert!(!node.reload(&pool(&at(B))).pending.is_empty());
    node.wait_healthy(POOL, &[B]);
    node.apply(&accelerators());
    node.wait_healthy(POOL, &[A, B]);
    assert_eq!((node.lessee(A), node.kernel.writes()), (Some(holder.pod.uid), vec![]));
}

#[test]
fn p3_a_unit_joins_a_renamed_pool_only_after_its_release() {
    let (node, holder) = busy();
    node.reload(&named_pool(OTHER, r#"id = "1af4:10f0""#));
    node.wait_healthy(OTHER, &[B]);
    node.wait_healthy(POOL, &NONE);
    node.end_pod(&holder);
    node.wait_healthy(OTHER, &[A, B]);
    node.run_pod("next", OTHER, &[A]);
    let mut writes = node.kernel.writes();
    writes.dedup();
    assert_eq!(writes, [format!("reset {A}")]);
}

#[test]
fn p7_a_pod_that_is_admitted_and_has_not_started_keeps_its_unit() {
    let (node, _holder) = busy();
    let pod = node.admit("slow", POOL, &[B]);
    node.configure(&pool(&at(A)));
    assert_mentions(&node.ctl("apply --timeout 1s").exits(5), &["default/slow"]);
    node.start_container(&pod).unwrap();
}

#[test]
fn p7_an_offered_unit_is_not_taken_away_while_the_kubelet_cannot_be_asked() {
    let (mut node, _holder) = busy();
    node.kubelet.stop();
    let pending = node.reload(&pool(&at(A))).pending;
    assert_mentions(pending[0].waiting_for(), &["kubelet"]);
    assert_eq!(node.kernel.writes(), NONE);
    node.kubelet.start();
    wait_until("the unit to go back", || node.kernel.driver(B) == "accel");
}

#[test]
fn p7_a_bound_device_is_not_given_back_while_a_process_has_it_open() {
    let node =
        Node::new([Device::accelerator(A)], &format!("[[bind]]\nmatch = {{ {} }}", at(A))).with_agent();
    let pid = node.kernel.spawn("qemu-kvm");
    node.kernel.mute(true);
    node.kernel.open_group(pid, node.kernel.group(A)).unwrap();
    node.kernel.mute(false);
    node.configure("");
    assert_mentions(&node.ctl("apply --timeout 500ms").exits(5), &["qemu-kvm"]);
    node.kernel.exit(pid);
    wait_until("the device to go back", || node.kernel.driver(A) == "accel");
}

#[test]
fn p7_give_back_returns_what_is_idle_and_waits_for_the_rest() {
    let (node, _holder) = busy();
    assert_mentions(&node.ctl("give-back --timeout 500ms").exits(5), &["default/holder"]);
    wait_until("the free unit to go back", || node.kernel.driver(B) == "accel");
    assert_eq!(node.kernel.writes_to(A), NONE);
}
