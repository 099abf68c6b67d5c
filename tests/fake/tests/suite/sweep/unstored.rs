//! While neither the disk nor `/run` takes a write, nothing is done that only a record could undo.

use pcie_fake::{Device, wait_until};
use pcie_vfio::Op;

use super::changes::{Change, assert_all_returns};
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
fn p9_a_new_owner_waits_for_its_record() {
    let config = format!("[[bind]]\nmatch = {{ {} }}\n", at(A));
    let mut node = Node::new([Device::accelerator(A)], &config).with_agent();
    node.settle();
    node.kernel.clear_log();
    node.configure(&(config + "owner = \"107:107\""));
    node.start_agent_with_no_store();
    wait_for_the_refusal(&node, "the owner");
    node.repair_store(&[STATE, FALLBACK]);
    wait_until("the owner", || node.kernel.ops().iter().any(|op| matches!(op, Op::SetOwner { .. })));
}

#[test]
fn p9_a_reset_that_unbinds_the_driver_waits_for_its_record() {
    let config = pool(&at(A)) + "driver = \"host\"\nreset = \"required\"\n";
    let mut node = Node::new([Device::nic(A, "ens1").down()], &config).with_agent();
    node.prepare(1, &[A]).unwrap();
    node.kernel.clear_log();
    node.start_agent_with_no_store();
    wait_until("the end of the lease", || {
        node.report(&[]).unwrap();
        assert_eq!(node.kernel.writes(), NONE);
        node.log().contains("its undo record cannot be stored")
    });
    node.repair_store(&[STATE, FALLBACK]);
    node.wait_state(A, "free");
    assert!(node.kernel.ops().iter().any(|op| matches!(op, Op::Reset { .. })));
    assert_eq!(node.kernel.setups(), pcie_fake::FakeKernel::new([Device::nic(A, "ens1").down()]).setups());
}
