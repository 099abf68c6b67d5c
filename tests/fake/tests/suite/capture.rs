//! A capture stands in for its node, and has none of its secrets.

use std::os::unix::fs::PermissionsExt;

use pcie_fake::{Device, FakeKernel, SliceInterface, Slicing};

use crate::gpus::{PORT, card, serial_ports};
use crate::support::*;

#[test]
fn a_capture_reads_as_its_node_does() {
    let nic = Device { serial: Some(0x5254_00ff_ff12_3456), ..Device::mlx5(A, "ens1") };
    let others = [
        nic,
        Device::nvme(C, 0),
        Device::nvme("0000:08:00.0", 1),
        Device::vgpu("0000:0a:00.0", SliceInterface::Mdev),
    ];
    let kernel =
        FakeKernel::new(card(PORT, B).into_iter().chain(others)).with_parent("mtty", Slicing::mtty(4));
    kernel.mount("nvme0n1p1", "/");
    let config = sriov(2) + &vf_pool() + &serial_ports("example.com/serial", "mtty-1", "2");
    let node = Node::on(kernel, &config).with_kubelet();
    let _holder = node.run_pod("holder", POOL, &[VF[0]]);
    node.apply(&config);
    node.configure(&(config + &named_pool("example.com/rest", "class = [\"nvme\", \"display\"]")));
    let capture = Capture::of(&node);
    capture.assert_reads_as(&node);
    assert_mentions(&capture.ctl("plan"), &[&format!("take {B}"), "mounted at /"]);
    assert_mentions(&capture.ctl("who"), &["default/holder"]);
    assert_eq!(capture.grep("pcie-agent: 0."), ["capture/versions.txt"]);
}

#[test]
fn a_capture_has_no_credentials() {
    let config = accelerators()
        + "# the password is s3cret\nprepare = [\"/bin/true\", '--token', \"\"\"\ns3cret\"\"\", 7]\n\n";
    let node = Node::new([Device::accelerator(A)], &(config.clone() + &sriov(1))).with_agent();
    node.ctl("apply").exits(0);
    let mounts = node.kernel.read("proc/1/mountinfo").unwrap()
        + "9 1 0:9 / /mnt rw - ceph admin:s3cret@mon:/ rw,secret=s3cret\n";
    node.kernel.write("proc/1/mountinfo", mounts);
    node.kernel.write("proc/cmdline", "intel_iommu=on netroot=iscsi:user:s3cret@pci.example::::iqn");
    for path in [
        "etc/pcie-agent/dra.kubeconfig",
        "etc/pcie-agent/hooks/login",
        "etc/pcie-agent/conf.d/old.toml.bak",
        "var/lib/kubelet/pki/kubelet-client-current.pem",
        "sys/kernel/config/target/iscsi/iqn.a/tpgt_1/auth/password",
        "proc/1/environ",
    ] {
        node.kernel.write(path, "s3cret");
    }
    node.kernel.write("etc/containerd/config.toml", "password = 's3cret'");
    // A hook that is misspelt cannot be recognised as one.
    for config in [config.clone() + &sriov(1), config.replace("prepare", "perpare")] {
        node.configure(&config);
        let capture = Capture::of(&node);
        assert_eq!(capture.grep("s3cret"), NONE);
        assert_eq!(capture.grep("/bin/true").len(), 2);
        assert_mentions(&capture.ctl("plan"), &["config.toml:8"]);
        assert_eq!(capture.grep("intel_iommu=on"), ["proc/cmdline"]);
    }
}

#[test]
fn a_capture_has_neither_what_a_hook_printed_nor_a_command_that_was_written_as_one_word() {
    for (hook, applied) in [
        (r#"["/bin/sh", "-c", "echo s3cret; echo '» s3cret'; exit 1"]"#, 0),
        (r#"["/bin/curl -u admin:s3cret"]"#, 0),
        (r#"["TOKEN=s3cret", "/bin/true"]"#, 2),
    ] {
        let node = Node::new([Device::accelerator(A)], &accelerators()).with_kubelet();
        node.configure(&format!("{}release = {hook}", accelerators()));
        node.ctl("apply").exits(applied);
        node.end_pod(&node.run_pod("holder", POOL, &[A]));
        let state = if applied == 0 { "quarantined" } else { "free" };
        node.wait_state(A, state);
        node.wait_stored();
        let capture = Capture::of(&node);
        assert_eq!(capture.grep("s3cret"), NONE, "{hook}");
        assert_mentions(
            &capture.ctl(&format!("show {A}")),
            &[if applied == 0 { "quarantined" } else { POOL }],
        );
    }
}

#[test]
fn a_damaged_file_of_policies_that_the_node_does_not_take_is_captured_empty() {
    let node = Node::new([Device::accelerator(A)], &accelerators());
    let text = format!("{}\n[[policy]]\nname = \"s3cret", pcie_agent_api::policies::HEADER);
    node.write("etc/pcie-agent/conf.d/cluster.toml", &text, 0o644);
    let capture = Capture::of(&node);
    assert_eq!(capture.grep("s3cret"), NONE);
    assert_mentions(&capture.ctl("plan"), &[&format!("take {A}")]);
}

#[test]
fn an_archive_is_private_and_replaces_no_file() {
    let node = Node::new([], "");
    let archive = node.kernel.path("node.tar.gz");
    let line = format!("capture {}", archive.display());
    node.ctl(&line).exits(0);
    assert_eq!(archive.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert_mentions(&node.ctl(&line).exits(2), &["exists"]);
    assert_mentions(&node.ctl(&line.replace(".tar.gz", ".zip")).exits(2), &["node1.tar.gz"]);
    assert_mentions(&node.ctl(&line.replace("node.tar", "typo/node.tar")).exits(2), &["does not exist"]);
}
