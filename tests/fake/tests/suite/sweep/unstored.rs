//! While neither the disk nor `/run` takes a write, nothing is done that only a record could undo.

use pcie_fake::{Device, FakeKernel, Slicing, wait_until};
use pcie_vfio::{Op, Owner};

use super::changes::{Change, assert_all_returns};
use crate::gpus::serial_ports;
use crate::hooks::Journalled;
use crate::support::*;

/// Returns once the agent has tried, and says why it does not go on.
fn wait_for_the_refusal(node: &Node, case: &str) {
    wait_until(&format!("{case} to be put off"), || {
        assert_eq!(node.kernel.writes(), NONE, "{case}");
        node.log().contains("its undo record cannot be stored")
    });
}

fn waits_for_its_record(change: &Change) {
    let (reference, mut node) = (change.reference(), change.node());
    node.start_agent_with_no_store();
    assert_mentions(change.make(&node).unwrap_err().message(), &["cannot be stored"]);
    wait_for_the_refusal(&node, change.name);
    node.repair_store(&[STATE, FALLBACK]);
    wait_until(change.name, || node.kernel.setups() == reference.new);
    node.settle();
    node.start_agent();
    assert_all_returns(&node, &reference, change.name);
}

#[test]
fn p9_a_bind_waits_for_its_record() {
    waits_for_its_record(&Change::bind());
}

#[test]
fn p9_new_vfs_wait_for_their_record() {
    waits_for_its_record(&Change::vf_creation());
}

#[test]
fn p9_an_mtu_waits_for_its_record() {
    waits_for_its_record(&Change::mtu());
}

#[test]
fn p9_vf_settings_wait_for_their_record() {
    waits_for_its_record(&Change::vf_settings());
}

#[test]
fn p9_a_slice_waits_for_its_record() {
    waits_for_its_record(&Change::mdev_creation());
}

#[test]
fn slices_that_waited_for_their_records_get_room_in_their_usual_order() {
    let mut node = Node::on(FakeKernel::new([]).with_parent("mtty", Slicing::mtty(4)), "").with_agent();
    node.settle();
    node.configure(&(serial_ports("example.com/rest", "mtty-1", "max") + &serial_ports(POOL, "mtty-2", "1")));
    node.start_agent_with_no_store();
    wait_for_the_refusal(&node, "the first slice");
    node.settle();
    let tried = node.status().problems.into_iter().filter(|it| it.reason.contains("its undo record"));
    assert_eq!(tried.count(), 1);
    node.repair_store(&[STATE, FALLBACK]);
    wait_until("the slices", || [POOL, "example.com/rest"].map(|pool| node.units(pool).len()) == [1, 2]);
}

#[test]
fn p6_a_vf_is_withheld_while_its_settings_wait_for_their_record() {
    let config = |vlan| format!("{}vf = {{ vlan = {vlan} }}\n{}", sriov(1), vf_pool());
    let mut node = Node::new([Device::nic(A, "ens1").with_sriov(4)], &config(100)).with_kubelet();
    node.wait_healthy(POOL, &VF[..1]);
    node.kernel.clear_log();
    node.configure(&config(200));
    node.start_agent_with_no_store();
    wait_for_the_refusal(&node, "the VLAN");
    node.wait_healthy(POOL, &NONE);
    node.repair_store(&[STATE, FALLBACK]);
    node.wait_healthy(POOL, &VF[..1]);
    assert_eq!(node.kernel.setups()[&pcie_fake::parsed(A)].vfs[0].vlan, Some(200));
}

#[test]
fn p9_a_new_owner_waits_for_its_record_and_root_does_not() {
    let config = format!("[[bind]]\nmatch = {{ {} }}\n", at(A));
    let mut node = Node::new([Device::accelerator(A)], &config).with_agent();
    let gives_to = |node: &Node, wanted: Owner| {
        node.kernel.ops().iter().any(|op| matches!(op, Op::SetOwner { owner, .. } if *owner == wanted))
    };
    let owner = possible_owner();
    node.settle();
    node.kernel.clear_log();
    node.configure(&format!("{config}owner = \"{}:{}\"", owner.uid, owner.gid));
    node.start_agent_with_no_store();
    wait_for_the_refusal(&node, "the owner");
    node.repair_store(&[STATE, FALLBACK]);
    wait_until("the owner", || gives_to(&node, owner));

    node.settle();
    node.configure(&config);
    node.start_agent_with_no_store();
    wait_until("root to have it again", || gives_to(&node, Owner::default()));
}

#[test]
fn p9_a_reset_that_unbinds_the_driver_waits_for_its_record() {
    let config = pool(&at(A)) + "driver = \"host\"\nreset = \"required\"\n";
    let mut node = Node::new([Device::nic(A, "ens1").down()], &config).with_agent();
    node.prepare(1, &[A]).unwrap();
    node.kernel.clear_log();
    node.start_agent_with_no_store();
    node.report_all_free_until("the end of the lease", || {
        assert_eq!(node.kernel.writes(), NONE);
        node.log().contains("its undo record cannot be stored")
    });
    node.repair_store(&[STATE, FALLBACK]);
    node.wait_state(A, "free");
    assert!(node.kernel.ops().iter().any(|op| matches!(op, Op::Reset { .. })));
    assert_eq!(node.kernel.setups(), FakeKernel::new([Device::nic(A, "ens1").down()]).setups());
}

#[test]
fn p3_no_prepare_hook_runs_for_a_lease_that_is_stored_nowhere() {
    let mut rig = Journalled::new();
    rig.node.wait_state(A, "free");
    rig.node.start_agent_with_no_store();
    assert_mentions(rig.node.prepare(1, &[A]).unwrap_err().message(), &["cannot be stored"]);
    assert_eq!(rig.lines(), ["reset"]);
    rig.node.repair_store(&[FALLBACK]);
    rig.node.prepare(1, &[A]).unwrap();
    assert_eq!(rig.lines(), ["reset", "prepare 1"]);
}

#[test]
fn p3_no_container_starts_on_a_lease_that_only_sled_has() {
    let node = Node::new([Device::accelerator(A)], &accelerators()).with_agent();
    node.settle();
    node.block_copies();
    assert_mentions(node.prepare(1, &[A]).unwrap_err().message(), &["cannot be stored"]);
}
