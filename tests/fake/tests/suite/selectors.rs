//! Which devices a rule names.

use pcie_fake::Device;
use serde_json::Value;

use crate::support::*;

const FAR: &str = "0001:02:00.0";
const LETTERS: &str = "0000:af:00.0";

/// Everything is on its host driver, and `plan` shows what a selector would take.
fn host() -> Node {
    let pf =
        |address, name| Device::nic(address, name).with_sriov(16).tune_sriov(|sriov| sriov.preset_vfs = 12);
    let gpu = Device { numa: Some(1), serial: Some(0x5254_00ff_ff12_3456), ..Device::gpu(LETTERS) };
    let node =
        Node::new([pf(A, "ens3"), pf(B, "ens3f0"), Device::nvme(C, 0), gpu, Device::accelerator(FAR)], "");
    node.kernel.write("sys/bus/pci/slots/4/address", "0000:af:00\n");
    node.kernel.add_altname("ens3f0v1", "enp4s0f0v1");
    node.with_agent()
}

fn plan(node: &Node, rule: &str) -> Value {
    node.kernel.write("tried.toml", rule);
    node.ctl_json(&format!("plan {}", node.kernel.path("tried.toml").display()))
}

fn taken(node: &Node, rule: &str) -> Vec<String> {
    let plan = plan(node, rule);
    let steps = plan["steps"].as_array().unwrap_or_else(|| panic!("{rule} gives {plan}")).iter();
    steps
        .filter(|step| step["action"] == "take")
        .map(|step| step["address"].as_str().unwrap().into())
        .collect()
}

#[test]
fn each_selector_names_its_devices() {
    let node = host();
    let cases: [(&str, &[&str]); 18] = [
        (r#"address = "0000:AF:00.0""#, &[LETTERS]),
        (r#"address = "06:00.0""#, &[C]),
        (r#"address = ["06:00.0", "0001:02:00.0"]"#, &[C, FAR]),
        (r#"id = "*:a80a""#, &[C]),
        (r#"class = "display""#, &[LETTERS]),
        (r#"class = "0108""#, &[C]),
        (r#"class = ["nvme", "accelerator"]"#, &[C, FAR]),
        (r#"interface = "ens3v2""#, &[VF[2]]),
        (r#"interface = "enp4s0f0v1""#, &["0000:05:00.1"]),
        (r#"serial = "SN0""#, &[C]),
        (r#"serial = "52-54-00-ff-ff-12-34-56""#, &[LETTERS]),
        (r#"slot = "4""#, &[LETTERS]),
        ("numa = 1", &[LETTERS]),
        (r#"bound_to = "nvme""#, &[C]),
        (r#"parent = "0000:02:00.0", vf = 1"#, &[VF[1]]),
        (r#"parent = { id = "8086:10c9" }, vf = 0"#, &[VF[0], "0000:05:00.0"]),
        (r#"class = "display", numa = 0"#, &[]),
        (r#"id = "10de:ffff""#, &[]),
    ];
    for (selector, expected) in cases {
        assert_eq!(taken(&node, &pool(selector)), expected, "{selector}");
    }
    assert_eq!(node.kernel.writes(), NONE);
}

#[test]
fn an_id_matches_in_either_case_and_with_or_without_0x() {
    let node = host();
    for id in ["10de:2330", "10DE:2330", "0x10de:0x2330", "10de:*", "[10de:2330]"] {
        assert_eq!(taken(&node, &pool(&format!("id = \"{id}\""))), [LETTERS], "{id}");
    }
}

#[test]
fn a_bare_number_for_an_id_is_refused_with_the_spelling_that_works() {
    let node = host();
    for id in ["8086", "0x8086"] {
        node.configure(&pool(&format!("id = {id}")));
        assert_mentions(&node.ctl("apply").exits(2), &["\"8086:*\""]);
    }
}

#[test]
fn a_short_address_that_two_domains_have_takes_neither() {
    let node =
        Node::new([Device::accelerator(A), Device::accelerator(FAR)], &pool(&at("02:00.0"))).with_agent();
    assert_mentions(&node.ctl("status").out, &[A, FAR]);
    assert_eq!(node.kernel.writes(), NONE);
}

#[test]
fn vf_lists_go_by_exact_name_and_numeric_order() {
    let node = host();
    let rule = |vfs: &str| pool(&format!("parent = \"ens3\", vf = \"{vfs}\""));
    assert_eq!(taken(&node, &rule("0,2-4,10")), [VF[0], VF[2], VF[3], "0000:03:00.4", "0000:03:01.2"]);
    assert_mentions(&plan(&node, &rule("0-99"))["problems"].to_string(), &["99"]);
    for (vfs, cause) in [("5-2", "reversed"), ("0-3,3", "overlaps")] {
        node.configure(&rule(vfs));
        assert_mentions(&node.ctl("apply").exits(2), &[cause]);
    }
}

#[test]
fn a_rule_that_matches_nothing_is_reported_and_the_rest_applies() {
    let config = named_pool("example.com/absent", r#"id = "dead:beef""#) + &accelerators();
    let node = Node::new([Device::accelerator(A)], &config).with_agent();
    assert_mentions(&node.problem("no-match"), &["dead:beef"]);
    node.wait_state(A, "free");
    node.ctl("apply").exits(0);
}

#[test]
fn a_second_rule_for_a_unit_is_a_conflict_that_tears_nothing_down() {
    let node = Node::new([Device::accelerator(A)], &accelerators()).with_agent();
    node.kernel.clear_log();
    node.reload(&(named_pool("example.com/rival", &at(A)) + &accelerators()));
    assert_mentions(&node.problem("conflict"), &["example.com/rival", POOL]);
    assert_eq!((node.units(POOL), node.kernel.writes()), (vec![A.into()], vec![]));
}

#[test]
fn a_name_and_a_serial_go_on_matching_once_the_device_is_on_vfio() {
    let config =
        format!("[[pool]]\nname = \"{POOL}\"\nmatch = [{{ interface = \"ens1\" }}, {{ serial = \"SN0\" }}]");
    let mut node = Node::new([Device::nic(A, "ens1"), Device::nvme(B, 0)], &config).with_agent();
    node.kernel.clear_log();
    node.start_agent();
    node.ctl("apply").exits(0);
    assert_eq!((node.units(POOL), node.kernel.writes()), (vec![A.into(), B.into()], vec![]));
}

#[test]
fn a_rule_whose_exclude_stops_matching_takes_nothing_new() {
    let config = pool(r#"class = "network""#) + "exclude = { interface = \"mgmt0\" }";
    let mut node = Node::new([Device::nic(A, "mgmt0"), Device::nic(B, "ens2")], &config).with_agent();
    assert_eq!(node.units(POOL), [B]);
    node.power_cycle();
    node.kernel.unplug(A);
    node.kernel.plug(Device::nic(C, "renamed0"));
    node.start_agent();
    node.wait_state(B, "free");
    node.settle();
    assert_mentions(&node.ctl("status").out, &["exclude", "mgmt0"]);
    assert_eq!(node.kernel.writes_to(C), NONE);
}

#[test]
fn one_odd_device_stops_no_scan() {
    let node = Node::new([A, B, C].map(Device::accelerator), &accelerators());
    node.kernel.write(&format!("sys/bus/pci/devices/{A}/vendor"), [0xff, 0xfe, 0]);
    node.kernel.write(&format!("sys/bus/pci/devices/{B}/numa_node"), "many\n");
    node.kernel.link("sys/bus/pci/devices/0000:09:00.0", "sys/devices/nowhere");
    node.kernel.write("sys/bus/pci/devices/README", "");
    let node = node.with_agent();
    assert_eq!(node.units(POOL), [B, C]);
    assert_eq!(node.kernel.writes_to(A), NONE);
}

#[test]
fn an_exclude_by_serial_waits_until_a_new_drive_shows_its_own() {
    let node =
        Node::new([Device::nvme(A, 0)], &(pool(r#"class = "nvme""#) + "exclude = { serial = \"SN0\" }"))
            .with_agent();
    let attachment = pcie_fake::Attachment::Nvme { index: 1, serial: String::new() };
    node.kernel.plug(Device { attachment, ..Device::nvme(B, 1) });
    assert_mentions(node.try_reload(false).unwrap().pending[0].waiting_for(), &["SN0"]);
    assert_eq!(node.kernel.writes(), NONE);
    node.kernel.write("sys/class/nvme/nvme1/serial", "SN1\n");
    node.kernel.emit(pcie_vfio::Event::Function(pcie_fake::parsed(B)));
    node.wait_state(B, "free");
}
