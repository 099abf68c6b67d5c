//! A resource for each unit.

use pcie_fake::{Attachment, wait_until};

use super::*;

const NAMES: [&str; 2] = ["example.com/nvme-SN0", "example.com/nvme-SN1"];

fn by(placeholder: &str) -> String {
    named_pool(&format!("example.com/nvme-{placeholder}"), r#"class = "nvme""#)
}

fn with_serial(address: &str, index: u32, serial: &str) -> Device {
    Device { attachment: Attachment::Nvme { index, serial: serial.into() }, ..Device::nvme(address, index) }
}

fn pools(node: &Node) -> Vec<String> {
    node.status().pools.into_iter().map(|pool| pool.name).collect()
}

#[test]
fn a_name_follows_its_drive_to_another_slot() {
    let mut node = Node::new([Device::nvme(A, 0), Device::nvme(B, 1)], &by("{serial}")).with_kubelet();
    assert_eq!(pools(&node), NAMES);
    let pod = node.run_pod("tenant", NAMES[1], &[B]);
    assert_eq!(pod.variables["PCI_RESOURCE_EXAMPLE_COM_NVME-SN1"], B);
    node.end_pod(&pod);
    for places in [[B, A], [C, A]] {
        node.power_cycle();
        let present = node.kernel.setups().into_keys();
        present.for_each(|address| node.kernel.unplug(&address.to_string()));
        (0..).zip(places).for_each(|(index, address)| node.kernel.plug(Device::nvme(address, index)));
        node = node.with_kubelet();
        for (name, address) in NAMES.into_iter().zip(places) {
            node.wait_healthy(name, &[address]);
            assert_eq!(node.units(name), [address]);
        }
    }
}

#[test]
fn a_name_can_have_the_slot_or_the_address() {
    let node = Node::new([Device::nvme(A, 0), Device::nvme(B, 1)], &by("{slot}"));
    node.kernel.write("sys/bus/pci/slots/7/address", "0000:02:00\n");
    let node = node.with_kubelet();
    assert_eq!(pools(&node), ["example.com/nvme-7"]);
    assert_mentions(&node.device(B).reason, &["has {slot}, and it shows none"]);
    node.apply(&by("{address}"));
    assert_eq!(pools(&node), ["example.com/nvme-0000-02-00-0", "example.com/nvme-0000-04-00-0"]);
    node.apply("");
    assert_eq!((pools(&node), node.kernel.driver(A)), (Vec::new(), "nvme".into()));
}

#[test]
fn a_serial_that_is_no_resource_name_is_escaped() {
    let node = Node::new([with_serial(A, 0, "AB 12/3")], &by("{serial}")).with_kubelet();
    node.run_pod("tenant", "example.com/nvme-AB-12-3-c35ee153", &[A]);
}

#[test]
fn two_units_never_share_a_name_and_the_first_keeps_its_own() {
    for second in ["SN0", "sn0"] {
        let node = Node::new([Device::nvme(A, 0)], &by("{serial}")).with_kubelet();
        node.kernel.plug(with_serial(B, 1, second));
        wait_until("its serial to show", || !node.problem("refused").contains("shows none"));
        assert_mentions(&node.problem("refused"), &[B, NAMES[0], A, "add {address}"]);
        assert_eq!((pools(&node), node.units(NAMES[0])), (vec![NAMES[0].into()], vec![A.into()]));

        let both = Node::new([Device::nvme(A, 0), with_serial(B, 1, second)], &by("{serial}")).with_agent();
        assert_eq!((pools(&both), both.kernel.writes()), (Vec::new(), Vec::new()));
    }
    let config = by("{serial}") + &named_pool(NAMES[0], &at(C));
    let node = Node::new([Device::nvme(A, 0), Device::gpu(C)], &config).with_agent();
    assert_eq!((node.units(NAMES[0]), node.kernel.driver(A)), (vec![C.into()], "nvme".into()));
}

#[test]
fn a_named_drive_that_is_pulled_keeps_its_resource_and_is_erased_like_any_other() {
    let node = Node::new([Device::nvme(A, 0)], &(by("{serial}") + WIPE)).with_kubelet();
    node.kernel.unplug(A);
    node.wait_state(A, "missing");
    node.wait_healthy(NAMES[0], &NONE);
    assert!(!node.status().pools[0].retiring);
    node.kernel.plug(Device::nvme(A, 0));
    let pod = node.run_pod("tenant", NAMES[0], &[A]);
    node.kernel.drive(OWN, fill);
    node.end_pod(&pod);
    wait_until("the erase", || !node.kernel.drive(OWN, has_secret));
}

#[test]
fn a_name_that_cannot_work_is_a_config_error() {
    let node = Node::new([Device::nvme(A, 0)], "");
    for (config, why) in [
        (by("{model}"), "the placeholders are {serial}, {slot} and {address}"),
        (named_pool("{slot}.example.com/nvme", &at(A)), "after the slash"),
        (by("{serial}") + &by("{serial}"), "already defined"),
        (by("{address}") + "mediated = { type = \"a\" }", "only whole devices"),
    ] {
        node.configure(&config);
        assert_mentions(&node.ctl("plan").exits(2), &[why]);
    }
}

#[test]
fn a_pool_that_erases_names_an_exclude_that_matches_nothing() {
    let node = two_drives(|_| {}).with_agent();
    let rule = |spared| pool("class = \"nvme\"") + &format!("exclude = {{ serial = {spared:?} }}\n");
    node.configure(&(rule("SN_1") + WIPE));
    for command in ["plan", "apply", "status"] {
        let output = node.ctl(command);
        assert_mentions(&(output.out + &output.err), &["`exclude` that matches nothing", "SN_1"]);
    }
    for config in [rule(TWIN) + WIPE, rule("SN_1")] {
        node.configure(&config);
        assert!(!node.ctl("plan").exits(0).contains("matches nothing"), "{config}");
    }
}
