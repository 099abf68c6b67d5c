//! What cannot be read is unknown, and unknown refuses. Only a file that is not there is absence.

use pcie_fake::Device;

use super::everything;
use crate::support::*;

#[test]
fn p4_no_device_is_taken_while_something_that_could_show_its_use_is_unreadable() {
    let own = |name: &str| format!("sys/devices/pci0000:00/{A}/{name}");
    let (drive, nic, gpu) = (Device::nvme(A, 0), Device::nic(A, "ens1"), Device::gpu(A));
    for (device, path) in [
        (&drive, "sys/class/block".into()),
        (&drive, own("nvme/nvme0/nvme0n1/holders")),
        (&drive, own("nvme/nvme0/nvme0n1/dev")),
        (&drive, "proc/swaps".into()),
        (&drive, "sys/fs/btrfs".into()),
        (&drive, "sys/kernel/config/nvmet".into()),
        (&nic, own("net/ens1")),
        (&gpu, "sys/dev/char".into()),
        (&gpu, own("boot_vga")),
        (&gpu, own("enable")),
    ] {
        let node = Node::new([device.clone()], &everything());
        std::fs::create_dir_all(node.kernel.path(&path).parent().unwrap()).unwrap();
        node.kernel.make_unreadable(&path);
        let node = node.with_agent();
        assert_eq!(node.kernel.writes(), NONE, "with {path} unreadable");
        wait_for_a_fault(&node);
    }
}

fn wait_for_a_fault(node: &Node) {
    pcie_fake::wait_until("`check` to name the cause", || {
        node.ctl("check").code == 1 && {
            node.status().problems.iter().any(|problem| problem.reason.contains("read"))
        }
    });
}

#[test]
fn p3_no_container_starts_on_a_lease_that_is_stored_nowhere() {
    let mut node = Node::new([Device::accelerator(A)], &accelerators()).with_agent();
    node.start_agent_with_no_store();
    for _attempt in 0..2 {
        assert_mentions(node.prepare(1, &[A]).unwrap_err().message(), &["cannot be stored"]);
    }
    node.repair_store(&[FALLBACK]);
    node.prepare(1, &[A]).unwrap();
    node.start_agent();
    assert_eq!(node.lessee(A), Some(uid(1)));
}
