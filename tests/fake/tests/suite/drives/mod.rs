//! NVMe drives for tenants: the erase, names, and VFs.

mod failures;
mod holders;
mod methods;
mod names;
mod reboots;
mod vfs;
mod zeros;

use pcie_agent_api::{Query, Tenure};
use pcie_fake::{Device, FakeKernel, NvmeDrive};

use crate::support::*;

const SECRET: u8 = 0x5e;
const WIPE: &str = "wipe = \"auto\"\n";
/// The serials of the drives at [`A`] and at [`B`].
const OWN: &str = "SN0";
const TWIN: &str = "SN1";

fn config() -> String {
    pool(&at(A)) + WIPE
}

/// Two drives of one model, and [`config`]. Nothing is started yet.
fn two_drives(change: impl FnOnce(&mut NvmeDrive)) -> Node {
    let kernel = FakeKernel::new([Device::nvme(A, 0), Device::nvme(B, 1)]);
    kernel.drive(OWN, change);
    Node::on(kernel, &config())
}

fn fill(drive: &mut NvmeDrive) {
    drive.namespaces.values_mut().for_each(|namespace| namespace.data.fill(SECRET));
}

fn has_secret(drive: &mut NvmeDrive) -> bool {
    drive.namespaces.values().any(|namespace| namespace.data.contains(&SECRET))
}

fn is_whole(drive: &mut NvmeDrive) -> bool {
    drive.namespaces.values().all(|namespace| namespace.data.iter().all(|byte| *byte == SECRET))
}

/// Pod 1 holds the drive at [`A`], and has filled it.
fn held(change: impl FnOnce(&mut NvmeDrive)) -> Node {
    let node = two_drives(change).with_agent();
    node.prepare(1, &[A]).unwrap();
    node.kernel.drive(OWN, fill);
    node
}

fn history(node: &Node) -> Vec<Tenure> {
    node.call(async |agent| agent.get_history(Query::default()).await).unwrap().tenures
}

/// Ends the lease, and waits for that state of the unit.
#[track_caller]
fn end_and_await(node: &Node, address: &str, state: &str) -> pcie_agent_api::Device {
    node.report_all_free_until(state, || node.device(address).state == state);
    node.device(address)
}

fn udev_rules(node: &Node) -> String {
    node.kernel.read("etc/udev/rules.d/58-pcie-agent-unerased.rules").unwrap_or_default()
}
