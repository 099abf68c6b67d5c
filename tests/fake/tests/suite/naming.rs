//! Naming devices by serial, by a pattern, and by their pool.

use pcie_fake::Device;

use crate::support::*;

#[test]
fn a_serial_names_a_device_and_is_listed() {
    let nic = Device { serial: Some(0x5254_00ff_ff12_3456), ..Device::nic(A, "ens1").with_sriov(2) };
    let node = Node::new([nic, Device::nvme(B, 0), Device::nvme(C, 1)], &sriov(2)).with_agent();
    let drive = node.device(C).serial.unwrap();
    for (serial, address) in [
        (&*drive, C),
        (&drive.to_lowercase(), C),
        ("52-54-00-ff-ff-12-34-56", A),
        ("52:54:00:FF:FF:12:34:56", A),
        ("525400ffff123456", A),
    ] {
        assert_eq!(node.ctl_json(&format!("show {serial}"))["address"], address);
    }
    assert_mentions(&node.ctl("list").exits(0), &["SERIAL", &drive]);
    node.ctl(&format!("bind {drive}")).exits(0);
    assert_eq!([B, C].map(|address| node.kernel.driver(address)), ["nvme", VFIO]);
    node.ctl(&format!("unbind {drive}")).exits(0);
    assert_eq!(node.kernel.driver(C), "nvme");
}

#[test]
fn an_interface_may_be_a_shell_pattern() {
    for (selector, wanted) in [
        (r#"{ interface = "ens1f*" }"#, &[A, B][..]),
        (r#"{ interface = "ens?f0" }"#, &[A, C]),
        (r#"{ interface = "ens[2-9]*" }"#, &[C]),
        (r#"{ interface = "ens[^2]**" }"#, &[A, B]),
        (r#"{ interface = "ens1" }"#, &[]),
        ("{ class = \"network\" }\nexclude = { interface = \"*f0\" }", &[B]),
    ] {
        let nics = [(A, "ens1f0"), (B, "ens1f1"), (C, "ens2f0")].map(|(at, name)| Device::nic(at, name));
        let mut node =
            Node::new(nics, &format!("[[pool]]\nname = \"{POOL}\"\nmatch = {selector}")).with_agent();
        assert_eq!(node.units(POOL), wanted, "{selector}");
        // On VFIO they have no interface to show.
        node.start_agent();
        node.settle();
        assert_eq!(node.units(POOL), wanted, "{selector}");
    }
}

#[test]
fn a_pattern_for_parents_gives_each_pf_its_vfs_and_none_to_a_vf() {
    let nics = [(A, "ens1"), (B, "ens2")].map(|(at, name)| Device::nic(at, name).with_sriov(2));
    let config =
        "[[sriov]]\nmatch = { interface = \"ens*\" }\nvfs = 2\n".to_owned() + &pool("parent = \"ens*\"");
    let node = Node::new(nics, &config).with_agent();
    assert_eq!(node.units(POOL), [node.kernel.vfs(A), node.kernel.vfs(B)].concat());
    assert_eq!((node.units(POOL).len(), node.status().problems), (4, vec![]));
}

#[test]
fn a_list_gives_each_vf_its_own_vlan() {
    let with = |list: &str| format!("{}vf = {{ vlan = {list}, qos = 3 }}\n", sriov(3));
    let node = Node::new([Device::nic(A, "ens1").with_sriov(4)], &with("[10, 0, 30]")).with_agent();
    let vlans =
        || Vec::from_iter(node.kernel.setup(A).vfs.iter().map(|vf| (vf.vlan.unwrap(), vf.qos.unwrap())));
    assert_eq!(vlans(), [(10, 3), (0, 0), (30, 3)]);
    node.apply(&with("[0, 20, 20]"));
    assert_eq!(vlans(), [(0, 0), (20, 3), (20, 3)]);
    node.configure(&with("[10, 20]"));
    assert_mentions(&node.ctl("apply").exits(2), &["2 IDs for 3 VFs"]);
    node.configure(&with("[10, 20]").replace("vfs = 3", "vfs = \"max\""));
    assert_mentions(&node.ctl("apply").exits(2), &["would get no VLAN"]);
}

#[test]
fn a_pool_is_cordoned_and_uncordoned_at_once() {
    const OTHER: &str = "example.com/other";
    let config = pool(&format!("address = [\"{A}\", \"{B}\"]")) + &named_pool(OTHER, &at(C));
    let node = Node::new([A, B, C].map(Device::accelerator), &config).with_kubelet();
    let holder = node.run_pod("holder", POOL, &[A]);
    assert_mentions(&node.ctl(&format!("cordon {POOL} --dry-run")).exits(0), &["2 of its 2"]);
    assert_eq!(node.device(B).state, "free");
    assert_mentions(&node.ctl(&format!("cordon {POOL}")).exits(5), &["cordoned 2 of its 2 units", A]);
    node.wait_healthy(POOL, &NONE);
    assert_eq!(node.kubelet.healthy(OTHER), [C]);
    node.end_pod(&holder);
    node.wait_state(A, "cordoned");
    assert_eq!(node.ctl_json(&format!("cordon {POOL}"))["changed"], false);
    node.ctl(&format!("uncordon {POOL}")).exits(0);
    node.wait_healthy(POOL, &[A, B]);
    assert_mentions(&node.ctl(&format!("reset {POOL}")).exits(3), &["one device at a time"]);
    assert_mentions(&node.ctl("cordon example.com/typo").exits(2), &["also take a pool"]);
}
