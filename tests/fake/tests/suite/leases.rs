//! Who holds a unit, through hand-overs, restarts and reboots.

use nix::errno::Errno;
use pcie_fake::{Device, Fault, wait_for, wait_until};
use pcie_vfio::Op;

use crate::support::*;

fn one_unit(keys: &str) -> Node {
    Node::new([Device::accelerator(A)], &(accelerators() + keys)).with_kubelet()
}

/// After a power cut, with every party running again and the pod's devices listed.
fn boot(node: &mut Node) {
    node.start_agent();
    node.start_shim();
    node.kubelet.start();
    wait_for("a first list", || node.kubelet.first_list(POOL));
}

#[test]
fn who_names_the_pod_by_pod_or_by_device_also_with_the_kubelet_stopped_and_after_a_reboot() {
    let mut node = one_unit("");
    let uid = node.run_pod("trainer", POOL, &[A]).pod.uid;
    wait_until("the pod's name", || node.holders()[0].pod.is_some());
    let check = |node: &Node| {
        for subject in ["trainer", "default/trainer", &uid, A] {
            let who = &node.ctl_json(&format!("who {subject}"))[0];
            let keys = ["resource", "device_id", "namespace", "pod", "pod_uid", "container"];
            assert_eq!(
                keys.map(|key| who[key].as_str().unwrap()),
                [POOL, A, "default", "trainer", &uid, "main"]
            );
        }
    };
    check(&node);
    node.kubelet.stop();
    check(&node);
    node.power_cycle();
    node.start_agent();
    check(&node);
}

#[test]
fn history_names_past_holders_in_order() {
    let node = one_unit("");
    for name in ["first", "second"] {
        let container = node.run_pod(name, POOL, &[A]);
        wait_until("the pod's name", || node.holders()[0].pod.as_deref() == Some(name));
        node.end_pod(&container);
    }
    node.wait_state(A, "free");
    let history = node.ctl(&format!("history {A}")).exits(0);
    assert!(history.find("first").unwrap() < history.find("second").unwrap(), "{history}");
}

#[test]
fn a_process_on_the_host_is_named_and_keeps_its_unit_from_pods_until_it_closes() {
    let node = one_unit("");
    let pid = node.kernel.spawn("qemu-kvm");
    node.kernel.open_group(pid, node.kernel.group(A)).unwrap();
    node.wait_healthy(POOL, &NONE);
    let holder = wait_for("the process", || node.holders().pop().filter(|holder| holder.pid.is_some()));
    assert_eq!((holder.pid, holder.command.as_deref()), (Some(pid), Some("qemu-kvm")));
    node.kernel.close(pid);
    node.wait_healthy(POOL, &[A]);
    node.kernel.clear_log();
    node.run_pod("next", POOL, &[A]);
    assert_eq!(node.kernel.resets(A), 1);
}

#[test]
fn a_pod_admitted_while_the_agent_is_down_starts_once_it_is_back() {
    let mut node = one_unit("");
    node.kill_agent();
    let pod = node.admit("early", POOL, &[A]);
    node.start_agent();
    node.start_container(&pod).unwrap();
    assert_eq!((node.lessee(A), node.kernel.resets(A)), (Some(pod.uid), 1));
}

#[test]
fn p1_a_holder_from_before_the_install_is_adopted_and_never_reset() {
    let node = Node::new([Device::accelerator(A).preset(VFIO)], &accelerators());
    let pid = node.kernel.spawn_in_pod(&uid(1));
    node.kernel.open_group(pid, node.kernel.group(A)).unwrap();
    let node = node.with_agent();
    node.report(&[(1, A)]).unwrap();
    wait_until("the adoption", || node.lessee(A) == Some(uid(1)));
    node.kernel.close(pid);
    node.prepare(1, &[A]).unwrap();
    assert_eq!(node.kernel.writes(), NONE);
}

#[test]
fn p3_one_reset_lies_between_two_pods_and_none_in_a_container_restart() {
    let node = one_unit("");
    let first = node.run_pod("first", POOL, &[A]);
    assert_eq!(node.kernel.resets(A), 1);
    node.kernel.exit(first.pid);
    let restarted = node.start_container(&first.pod).unwrap();
    assert_eq!(node.kernel.resets(A), 1);
    node.end_pod(&restarted);
    let second = node.run_pod("second", POOL, &[A]);
    assert_eq!(node.kernel.resets(A), 2);
    node.end_pod(&second);
    wait_until("the release", || node.lessee(A).is_none() && node.kernel.resets(A) == 3);
    node.run_pod("third", POOL, &[A]);
    assert_eq!(node.kernel.resets(A), 3);
}

#[test]
fn p3_the_last_pod_that_an_old_kubelet_has_admitted_gives_its_unit_up() {
    let node = Node::new([Device::accelerator(A)], &accelerators()).with_kubelet();
    node.kubelet.behave_as_1_31();
    for name in ["first", "second"] {
        let holder = node.run_pod(name, POOL, &[A]);
        let (resets, lists) = (node.kernel.resets(A), node.kubelet.pod_lists());
        // The first list may only tell the shim that a report is due.
        wait_until("the shim to see the pod listed", || node.kubelet.pod_lists() >= lists + 2);
        node.end_pod(&holder);
        node.wait_state(A, "free");
        assert_eq!(node.kernel.resets(A), resets + 1);
    }
}

#[test]
fn p3_every_function_of_a_unit_is_reset() {
    let node = Node::new([Device::gpu(A), Device::audio(A1)], &pool(&at(A))).with_agent();
    node.prepare(1, &[A]).unwrap();
    assert_eq!([A, A1].map(|address| node.kernel.resets(address)), [1, 1]);
}

#[test]
fn p3_a_force_deleted_holder_blocks_the_next_pod_until_its_last_process_ends() {
    let node = one_unit("");
    let first = node.run_pod("first", POOL, &[A]);
    node.kernel.close(first.pid);
    node.kubelet.delete(&first.pod);
    let second = node.kubelet.admit("second", POOL, &[A]).unwrap();
    std::thread::scope(|scope| {
        let start = scope.spawn(|| wait_for("a start", || node.start_container(&second).ok()));
        wait_until("the wait to show", || {
            node.status().pending.iter().any(|step| step.waiting_for.is_some())
        });
        assert_eq!((start.is_finished(), node.kernel.resets(A)), (false, 1));
        node.kernel.exit(first.pid);
    });
    assert_eq!((node.lessee(A), node.kernel.resets(A)), (Some(second.uid), 2));
}

#[test]
fn p3_a_reset_that_fails_quarantines_until_uncordon() {
    let node = one_unit("");
    let first = node.run_pod("first", POOL, &[A]);
    let trap = node.kernel.trap_op(Fault::Fail(Errno::ENOTTY), |op| matches!(op, Op::Reset { .. }));
    node.end_pod(&first);
    let second = node.admit("second", POOL, &[A]);
    assert_mentions(&node.start_container(&second).unwrap_err(), &["reset", A]);
    node.wait_state(A, "quarantined");
    node.wait_healthy(POOL, &NONE);
    drop(trap);
    node.kernel.clear_log();
    node.ctl(&format!("uncordon {A}")).exits(0);
    node.start_container(&second).unwrap();
    assert_eq!(node.kernel.resets(A), 1);
}

#[test]
fn reset_never_resets_nothing_and_required_withholds_what_has_no_way() {
    let devices = [Device::accelerator(A), Device { can_reset: false, ..Device::accelerator(B) }];
    let node = Node::new(devices, &(accelerators() + "reset = \"never\"")).with_kubelet();
    node.end_pod(&node.run_pod("first", POOL, &[A]));
    node.run_pod("second", POOL, &[A]);
    assert_eq!(node.kernel.resets(A), 0);
    node.reload(&(accelerators() + "reset = \"required\""));
    node.wait_healthy(POOL, &[A]);
    assert_mentions(&node.device(B).reason, &["reset"]);
    node.apply(&accelerators());
    node.run_pod("third", POOL, &[B]);
}

#[test]
fn an_unreachable_kubelet_means_unknown_and_not_free() {
    let mut node = one_unit("");
    let holder = node.run_pod("holder", POOL, &[A]);
    node.kernel.exit(holder.pid);
    node.kubelet.stop();
    node.start_shim();
    wait_until("a report that the kubelet is away", || !node.status().pools[0].registered);
    node.ctl("apply").exits(0);
    assert_eq!((node.lessee(A), node.kernel.resets(A)), (Some(holder.pod.uid), 1));
}

#[test]
fn p3_a_report_of_two_owners_takes_nothing_from_the_one_that_runs() {
    let node = Node::new([Device::accelerator(A)], &accelerators()).with_agent();
    node.prepare(2, &[A]).unwrap();
    node.kernel.open_group(node.kernel.spawn_in_pod(&uid(2)), node.kernel.group(A)).unwrap();
    for holders in [[(1, A), (2, A)], [(2, A), (1, A)]] {
        node.report(&holders).unwrap();
        node.ctl("apply").exits(0);
        assert_eq!((node.lessee(A), node.kernel.resets(A)), (Some(uid(2)), 1));
    }
}

#[test]
fn p2_after_a_reboot_with_other_group_numbers_a_pod_gets_its_own_unit() {
    let mut node = Node::new([A, B].map(Device::accelerator), &accelerators()).with_kubelet();
    let before = node.run_pod("holder", POOL, &[B]);
    node.power_cycle();
    assert!(before.nodes.contains(&node.kernel.group(A).node()), "its old number is now another's");
    boot(&mut node);
    assert!(node.kubelet.first_list(POOL).unwrap().healthy().contains(&B.into()));
    let after = node.start_container(&before.pod).unwrap();
    let group = node.kernel.group(B).node();
    assert_mentions(&after.variables["PCIDEVICE_EXAMPLE_COM_POOL_INFO"], &[&group]);
    assert_eq!(Vec::from_iter(after.nodes), [group, "/dev/vfio/vfio".into()]);
}

#[test]
fn p2_saved_paths_that_have_gone_stale_are_refused() {
    let config = accelerators() + "inject = \"paths\"";
    let mut node = Node::new([A, B].map(Device::accelerator), &config).with_kubelet();
    let before = node.run_pod("holder", POOL, &[B]);
    node.power_cycle();
    boot(&mut node);
    assert_mentions(&node.start_container(&before.pod).unwrap_err(), &[&node.kernel.group(A).node()]);
    assert!(node.run_pod("new", POOL, &[A]).nodes.contains(&node.kernel.group(A).node()));
}

#[test]
fn p2_with_other_hardware_at_its_address_a_pod_does_not_start_and_status_says_why() {
    let serial = |serial| Device { serial: Some(serial), ..Device::accelerator(A) };
    for (old, new) in
        [(serial(1), serial(2)), (Device::nvme(A, 0), Device::nvme(A, 1)), (serial(1), Device::nvme(A, 0))]
    {
        let mut node = Node::new([old], &pool(&at(A))).with_kubelet();
        let holder = node.run_pod("holder", POOL, &[A]);
        node.power_cycle();
        node.kernel.unplug(A);
        node.kernel.plug(new);
        boot(&mut node);
        assert_mentions(&node.start_container(&holder.pod).unwrap_err(), &[A, "hardware"]);
        assert_mentions(&node.problem("changed"), &[A]);
        node.delete_pod(&holder.pod);
        node.run_pod("next", POOL, &[A]);
        assert_mentions(&node.problem("notice"), &["holder", A, "other hardware"]);
    }
}

#[test]
fn a_cordoned_unit_is_healthy_in_the_first_list_after_a_reboot_while_its_pod_lasts() {
    let mut node = one_unit("");
    let holder = node.run_pod("holder", POOL, &[A]);
    node.ctl(&format!("cordon {A}"));
    node.wait_healthy(POOL, &NONE);
    node.power_cycle();
    boot(&mut node);
    assert_eq!(node.kubelet.first_list(POOL).unwrap().healthy(), [A]);
    node.end_pod(&node.start_container(&holder.pod).unwrap());
    node.wait_state(A, "cordoned");
    node.wait_healthy(POOL, &NONE);
}

#[test]
fn a_host_driver_vf_stays_listed_while_a_pod_has_its_interface_and_is_reset_only_if_required() {
    for (reset, resets) in [("", 0), ("reset = \"required\"", 1)] {
        let pf = Device::nic(A, "ens1").with_sriov(2);
        let node = Node::new([pf], &(sriov(2) + &vf_pool() + "driver = \"host\"\n" + reset)).with_kubelet();
        node.wait_healthy(POOL, &VF[..2]);
        assert_eq!(node.kernel.driver(VF[0]), "igbvf");
        let holder = node.run_pod("holder", POOL, &[VF[0]]);
        let namespace = node.kernel.spawn("pause");
        node.kernel.lend_interface(VF[0], namespace);
        node.ctl("apply").exits(0);
        assert_eq!(node.device(VF[0]).healthy, Some(true));
        node.kernel.clear_log();
        node.end_pod(&holder);
        node.wait_state(VF[0], "releasing");
        node.kernel.exit(namespace);
        node.wait_state(VF[0], "free");
        assert_eq!(node.kernel.resets(VF[0]), resets);
    }
}
