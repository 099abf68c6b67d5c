//! A sound host, then one fault at a time.

use insta::assert_snapshot;
use pcie_fake::{Device, FakeKernel, Platform};

use crate::support::Host;

const LIMITS: &str = "Limit  Soft Limit  Hard Limit  Units\nMax locked memory  unlimited  unlimited  bytes\n";
const CONTAINERD: &str = "etc/containerd/config.toml";
const CDI: &str = "version = 2\n[plugins.\"io.containerd.grpc.v1.cri\"]\nenable_cdi = true\n";
const GATE: &str = "etc/systemd/system/kubelet.service.wants/pcie-gate.service";
const POOL: &str = "[[pool]]\nname = \"example.com/vf\"\nmatch = { parent = \"ens1f0\" }\n";

fn set_up(host: Host) -> Host {
    let files = [
        ("proc/cmdline", "root=/dev/vda intel_iommu=on iommu=pt"),
        ("proc/interrupts", "  1:  9  IR-IO-APIC  1-edge  i8042"),
        ("proc/70/comm", "containerd"),
        ("proc/70/limits", LIMITS),
        ("sys/module/vfio_iommu_type1/refcnt", "0"),
        ("var/lib/kubelet/config.yaml", ""),
        (CONTAINERD, CDI),
        (GATE, ""),
    ];
    files.iter().for_each(|(path, content)| host.0.write(path, content));
    host
}

fn sound() -> Host {
    set_up(Host::typical().configured(POOL))
}

/// Asserts that the host has this finding, and that its fix has these words.
#[track_caller]
fn finds(host: &Host, level: &str, check: &str, fix: &str) {
    let ran = host.run(&["doctor", "-o", "json"]).exits(u8::from(level == "fail"));
    let is_it = |it: &serde_json::Value| {
        it["level"] == level && it["check"] == check && it["help"].as_str().is_some_and(|it| it.contains(fix))
    };
    assert!(ran.json().as_array().unwrap().iter().any(is_it), "no {level} {check} {fix:?} in {}", ran.out);
}

#[test]
fn a_sound_host_passes() {
    assert_snapshot!("doctor", sound().run(&["doctor"]).exits(0).says("0 failures, 0 warnings").all());
}

#[test]
fn each_fault_in_a_file_is_found_with_its_fix() {
    let limited = LIMITS.replace("unlimited", "65536");
    let faults = [
        ("proc/sys/kernel/osrelease", "5.4.0-42", "fail", "kernel", "5.14"),
        ("proc/interrupts", "  1:  9  IO-APIC  1-edge", "fail", "interrupts", "interrupt remapping"),
        ("proc/cmdline", "pcie_acs_override=downstream", "warn", "isolation", "remove it"),
        ("sys/module/vfio/parameters/enable_unsafe_noiommu_mode", "Y", "warn", "isolation", "modprobe.d"),
        (CONTAINERD, &CDI.replace("true", "false"), "fail", "cdi", "enable_cdi = true"),
        (CONTAINERD, "version = 2", "warn", "cdi", "enable_cdi = true"),
        ("proc/70/limits", &limited, "warn", "memlock", "IPC_LOCK"),
        ("etc/driverctl.d/pci-0000:11:00.0", "vfio-pci", "fail", "rivals", "delete"),
        ("etc/driverctl.d/pci-0000:20:00.0", "vfio-pci", "info", "rivals", "import driverctl"),
        ("etc/modprobe.d/vfio.conf", "options vfio-pci ids=10de:2330", "warn", "rivals", "early = true"),
        ("proc/80/comm", "sriov-network-c", "warn", "rivals", "stop it"),
        ("var/lib/kubelet/plugins_registry/example.com_vf.sock", "", "fail", "rivals", "device-plugin"),
        ("var/lib/kubelet/device-plugins/kubevirt-example.com-vf.sock", "", "fail", "rivals", "KubeVirt"),
        ("etc/pcie-agent/config.toml", "[[pol]]", "fail", "agent", ""),
    ];
    for (path, content, level, check, fix) in faults {
        let host = sound();
        host.0.write(path, content);
        finds(&host, level, check, fix);
    }
}

#[test]
fn containerds_imports_count() {
    for pattern in ["*.toml", "[0-9]?-site.toml"] {
        let host = sound();
        host.0.write(CONTAINERD, format!("imports = [\"conf.d/{pattern}\"]\n{CDI}"));
        host.0.write("etc/containerd/conf.d/10-site.toml", CDI.replace("true", "false"));
        finds(&host, "fail", "cdi", "enable_cdi");
    }
}

#[test]
fn the_gate_is_recommended() {
    let host = sound();
    std::fs::remove_file(host.0.path(GATE)).unwrap();
    finds(&host, "warn", "gate", "systemctl enable pcie-gate");
}

#[test]
fn the_fix_for_a_missing_iommu_depends_on_the_firmware_and_the_arguments() {
    let platform = Platform { iommu: false, vfio_loaded: false, ..Platform::default() };
    let host = set_up(Host::of(FakeKernel::on(platform, [Device::gpu("0000:20:00.0")])));
    finds(&host, "fail", "modules", "modprobe -a vfio-pci");
    finds(&host, "fail", "iommu", "in the firmware");
    host.0.write("sys/firmware/acpi/tables/DMAR", "");
    finds(&host, "fail", "iommu", "journalctl");
    host.0.write("proc/cmdline", "quiet");
    finds(&host, "fail", "iommu", "add `intel_iommu=on");
    host.0.write("proc/cmdline", "intel_iommu=off");
    finds(&host, "fail", "iommu", "remove `intel_iommu=off`");
}

#[test]
fn groups_regions_and_sriov_limits_are_explained() {
    let host = set_up(Host::of(FakeKernel::new([
        Device::gpu("0000:20:00.0").preset("vfio-pci"),
        Device::audio("0000:20:00.1"),
        Device::nic("0000:40:00.0", "ens2").with_sriov(0),
    ])));
    host.0.write(
        "sys/kernel/iommu_groups/10/reserved_regions",
        "0x000000007f000000 0x000000007fffffff direct\n",
    );
    assert_snapshot!(
        "doctor_devices",
        host.run(&["doctor"]).exits(1).says("not viable").says("allows no VFs").says("1:1 mapping in").all()
    );
}

#[test]
fn the_gate_is_not_passed_where_it_never_runs() {
    for unit in ["etc/systemd/system/k3s.service", "usr/local/lib/systemd/system/rke2-agent.service"] {
        let host = sound();
        host.0.write(unit, "");
        finds(&host, "warn", "gate", "DRA");
    }
}

#[test]
fn a_kubelet_with_another_root_needs_the_link() {
    for arguments in ["--root-dir=/data/kubelet/", "--root-dir\0/data/kubelet"] {
        let host = sound();
        host.0.write("proc/71/comm", "kubelet");
        host.0.write("proc/71/cmdline", format!("kubelet\0{arguments}\0--v=2\0"));
        finds(&host, "fail", "kubelet", "ln -sfn /data/kubelet /etc/pcie-agent/kubelet-root");
        std::os::unix::fs::symlink("/data/kubelet", host.0.path("etc/pcie-agent/kubelet-root")).unwrap();
        host.run(&["doctor"]).exits(0);
    }
}

#[test]
fn an_initramfs_that_is_older_than_the_early_rule_is_named() {
    let host = sound();
    host.0.write("boot/initramfs-6.12.0-fake.img", "");
    let image = std::fs::File::open(host.0.path("boot/initramfs-6.12.0-fake.img")).unwrap();
    image.set_modified(std::time::UNIX_EPOCH).unwrap();
    host.run(&["doctor"]).says("0 warnings");
    host.0.write("etc/udev/rules.d/70-pcie-agent-early.rules", "");
    finds(&host, "warn", "early", "dracut");
}
