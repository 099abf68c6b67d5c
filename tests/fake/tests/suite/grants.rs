//! What a container gets, byte for byte.

use std::os::unix::fs::PermissionsExt;

use pcie_fake::{Device, FakeKernel, Platform, parsed, wait_for};
use serde_json::{Value, json};

use crate::support::*;

const B1: &str = "0000:04:00.1";
const INFO: &str = "PCIDEVICE_EXAMPLE_COM_POOL_INFO";
/// The cards at `A` and `B` are in groups 10 and 11.
const INFO_OF_BOTH: &str = concat!(
    r#"{"0000:02:00.0":{"generic":{"deviceID":"0000:02:00.0"},"vfio":{"dev-mount":"/dev/vfio/10","mount":"/dev/vfio/vfio"}},"#,
    r#""0000:04:00.0":{"generic":{"deviceID":"0000:04:00.0"},"vfio":{"dev-mount":"/dev/vfio/11","mount":"/dev/vfio/vfio"}}}"#,
);

fn two_cards(iommufd: bool, keys: &str) -> Node {
    let cards = [Device::gpu(A), Device::audio(A1), Device::gpu(B), Device::audio(B1)];
    let kernel = FakeKernel::on(Platform { iommufd, ..Platform::default() }, cards);
    Node::on(kernel, &(pool(r#"id = "10de:2330""#) + keys)).with_kubelet()
}

fn nodes(container: &Container) -> Vec<&str> {
    container.nodes.iter().map(String::as_str).collect()
}

fn info(container: &Container) -> Value {
    serde_json::from_str(&container.variables[INFO]).unwrap()
}

#[test]
fn two_cards_in_one_container_give_one_address_each_in_request_order() {
    for inject in ["cdi", "paths"] {
        let node = two_cards(false, &format!("inject = \"{inject}\""));
        let container = node.run_pod("vm", POOL, &[B, A]);
        let expected = [
            ("PCI_RESOURCE_EXAMPLE_COM_POOL", "0000:04:00.0,0000:02:00.0"),
            ("PCIDEVICE_EXAMPLE_COM_POOL", "0000:04:00.0,0000:02:00.0"),
            (INFO, INFO_OF_BOTH),
        ];
        assert_eq!(container.variables, expected.map(|(name, value)| (name.into(), value.into())).into());
        assert_eq!(nodes(&container), ["/dev/vfio/10", "/dev/vfio/11", "/dev/vfio/vfio"]);
    }
}

#[test]
fn the_reply_that_the_kubelet_saves_holds_no_group_number() {
    let reply = two_cards(false, "").admit("vm", POOL, &[A]).reply;
    assert_eq!(
        Vec::from_iter(reply.cdi_devices.iter().map(|device| &*device.name)),
        ["example.com/pool=0000:02:00.0"]
    );
    assert!(!format!("{reply:?}").contains("/dev/"), "{reply:?}");
}

#[test]
fn the_cdi_spec_has_the_pool_as_its_kind_and_the_ids_as_its_names() {
    let node = two_cards(false, "owner = \"0:0\"");
    node.run_pod("vm", POOL, &[A]);
    insta::assert_snapshot!(serde_json::to_string_pretty(&cdi::specs(&node.kernel)).unwrap());
}

#[test]
fn a_container_learns_nothing_of_the_units_of_others() {
    let node = two_cards(false, "");
    let both = node.run_pod("both", POOL, &[A, B]);
    node.end_pod(&both);
    let alone = node.run_pod("alone", POOL, &[A]);
    assert!(!format!("{:?}", alone.variables).contains(B), "{:?}", alone.variables);
    assert_eq!(nodes(&alone), ["/dev/vfio/10", "/dev/vfio/vfio"]);
}

#[test]
fn awkward_resource_names_give_their_variables_and_a_cdi_name_that_runtimes_accept() {
    let long = format!("{}.{}.io/{}", "a".repeat(63), "b".repeat(63), "n".repeat(63));
    let names = [
        ("nvidia.com/GA102GL_A10", "NVIDIA_COM_GA102GL_A10".to_owned()),
        ("my-org.example.com/x710-vf", "MY-ORG_EXAMPLE_COM_X710-VF".into()),
        ("example.com/v1.2", "EXAMPLE_COM_V1_2".into()),
        ("3com.com/10g", "3COM_COM_10G".into()),
        ("a/b", "A_B".into()),
        (&long, long.to_uppercase().replace(['.', '/'], "_")),
    ];
    let address = |index: usize| format!("0000:{:02x}:00.0", index + 1);
    let rules = names.iter().enumerate().map(|(index, (name, _))| named_pool(name, &at(&address(index))));
    let devices = (0..names.len()).map(|index| Device::nic(&address(index), &format!("ens{index}")));
    let node = Node::new(devices, &rules.collect::<String>()).with_kubelet();
    for (index, (name, variable)) in names.iter().enumerate() {
        let container = node.run_pod(&format!("pod-{index}"), name, &[&address(index)]);
        assert_eq!(container.variables[&format!("PCI_RESOURCE_{variable}")], address(index));
        assert_eq!(container.variables[&format!("PCIDEVICE_{variable}")], address(index));
        let group = node.kernel.group(&address(index)).node();
        assert_mentions(&container.variables[&format!("PCIDEVICE_{variable}_INFO")], &[&group]);
        assert!(container.nodes.contains(&group));
    }
    for spec in cdi::specs(&node.kernel).values() {
        let (vendor, class) = spec["kind"].as_str().unwrap().split_once('/').unwrap();
        let begins_with_a_letter = |part: &str| part.starts_with(|first: char| first.is_ascii_alphabetic());
        assert!(begins_with_a_letter(vendor) && begins_with_a_letter(class), "{spec}");
        assert!(!class.contains('.') || spec["cdiVersion"].as_str() >= Some("0.6.0"), "{spec}");
    }
}

#[test]
fn each_network_unit_has_a_device_info_file_before_any_allocate() {
    let devices = [Device::nic(A, "ens1").with_sriov(1), Device::gpu(B)];
    let node = Node::new(devices, &(sriov(1) + &pool(r#"id = ["8086:10ca", "10de:2330"]"#))).with_kubelet();
    node.wait_healthy(POOL, &[VF[0], B]);
    let folder = node.kernel.path("run/k8s.cni.cncf.io/devinfo/dp");
    let file = folder.join("example.com-pool-0000:03:00.0-device.json");
    let text = wait_for("the file", || std::fs::read_to_string(&file).ok());
    let expected =
        json!({ "type": "pci", "version": "1.1.0", "pci": { "pci-address": VF[0], "pf-pci-address": A } });
    assert_eq!(serde_json::from_str::<Value>(&text).unwrap(), expected);
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o444);
    assert_eq!(folder.read_dir().unwrap().count(), 1);
}

#[test]
fn nodes_chooses_the_group_the_devices_own_or_both() {
    for (mode, group, own) in [("group", true, false), ("iommufd", false, true), ("both", true, true)] {
        let node = two_cards(true, &format!("nodes = \"{mode}\""));
        let container = node.run_pod("vm", POOL, &[B]);
        let cdev = |address| {
            let mut folder =
                node.kernel.path(format!("sys/bus/pci/devices/{address}/vfio-dev")).read_dir().unwrap();
            format!("/dev/vfio/devices/{}", folder.next().unwrap().unwrap().file_name().display())
        };
        let of_group = ["/dev/vfio/11".into(), "/dev/vfio/vfio".into()].into_iter().filter(|_| group);
        let of_devices = ["/dev/iommu".into(), cdev(B), cdev(B1)].into_iter().filter(|_| own);
        assert_eq!(container.nodes, of_group.chain(of_devices).collect(), "{mode}");
    }
}

#[test]
fn iommufd_on_a_kernel_without_it_withholds_the_units_and_says_why() {
    let node = two_cards(false, "nodes = \"iommufd\"");
    assert_mentions(&node.device(A).reason, &["iommufd"]);
    assert_eq!(node.kubelet.healthy(POOL), NONE);
}

#[test]
fn a_unit_on_a_variant_driver_gets_the_same_grant() {
    let gpu = Device { id: parsed("10de:2941"), ..Device::gpu(A) }.preset("nvgrace_gpu_vfio_pci");
    let container = Node::new([gpu], &pool(&at(A))).with_kubelet().run_pod("vm", POOL, &[A]);
    assert_eq!(
        info(&container)[A]["vfio"],
        json!({ "dev-mount": "/dev/vfio/10", "mount": "/dev/vfio/vfio" })
    );
}

#[test]
fn vhost_net_and_rdma_add_their_nodes_and_sections_to_a_host_driver_unit() {
    let config = pool(&at(A)) + "driver = \"host\"\nvhost_net = true\nrdma = true";
    let node = Node::new([Device::nic(A, "ens1")], &config);
    let given = [
        "/dev/infiniband/issm2",
        "/dev/infiniband/rdma_cm",
        "/dev/infiniband/umad2",
        "/dev/infiniband/uverbs2",
        "/dev/net/tun",
        "/dev/vhost-net",
    ];
    given.iter().for_each(|path| node.kernel.write(&path[1..], ""));
    for entry in
        ["infiniband/mlx5_2", "infiniband_verbs/uverbs2", "infiniband_mad/umad2", "infiniband_mad/issm2"]
    {
        node.kernel.link(&format!("sys/class/{entry}"), &format!("sys/devices/pci0000:00/{A}/{entry}"));
    }
    let container = node.with_kubelet().run_pod("dpdk", POOL, &[A]);
    assert_eq!(nodes(&container), given);
    let expected = json!({
        "generic": { "deviceID": A },
        "rdma": { "issm": given[0], "rdma_cm": given[1], "rdma_dev": "mlx5_2", "umad": given[2], "uverbs": given[3] },
        "vhost": { "net-mount": "/dev/vhost-net", "tun-mount": "/dev/net/tun" },
    });
    assert_eq!(info(&container), json!({ A: expected }));
}
