//! What `agentctl capture` saves of a host. Only what is listed here is read, so no credential can come along.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use itertools::Itertools;
use pcie_vfio::{Kernel, sysfs};

use super::capture::Answers;
use super::tree::{Entry, Tree};
use crate::config::{self, Source};
use crate::model::{Inventory, Records, without_output};
use crate::store;

const DEVICES: [&str; 2] = ["sys/bus/pci/devices/*", "sys/bus/mdev/devices/*"];
/// None of these takes a device's lock or wakes it.
#[rustfmt::skip]
const DEVICE_FILES: &[&str] = &[
    "vendor", "device", "subsystem_vendor", "subsystem_device", "class", "numa_node", "enable", "reset_method",
    "acpi_index", "boot_vga", "sriov_totalvfs", "sriov_drivers_autoprobe", "sriov_vf_device", "sriov_offset",
    "sriov_stride", "iommu_group/name", "iommu_group/reserved_regions", "vfio-dev/*/dev", "nvidia/current_vgpu_type",
    "nvidia/creatable_vgpu_types",
];
const DEVICE_NAMES: &[&str] = &[
    "driver",
    "iommu_group",
    "iommu_group/devices/*",
    "virtfn*",
    "physfn",
    "mdev_type",
    "reset",
    "net",
    "net/*",
    "infiniband",
];
#[rustfmt::skip]
const FILES: &[&str] = &[
    "sys/bus/pci/slots/*/address", "sys/class/vfio/*/dev", "sys/class/block/*/dev", "sys/class/block/*/loop/backing_file",
    "sys/class/net/*/type", "sys/class/net/*/pkey", "sys/class/net/*/phys_port_name", "sys/class/net/*/carrier",
    "sys/class/nvme/*/serial", "sys/class/nvme/*/state", "sys/class/nvme/*/address", "sys/class/fc_host/*/port_name",
    "sys/class/iscsi_host/*/netdev", "sys/class/mdev_bus/*/mdev_supported_types/*/name",
    "sys/class/mdev_bus/*/mdev_supported_types/*/available_instances", "sys/module/nvidia_drm/parameters/modeset",
    "sys/module/vfio*/parameters/*unsafe*", "sys/module/iommufd/parameters/*unsafe*",
    "sys/kernel/config/nvmet/subsystems/*/namespaces/*/device_path", "sys/kernel/config/nvmet/subsystems/*/passthru/device_path",
    "sys/kernel/config/nvmet/ports/*/addr_traddr", "sys/kernel/config/target/core/*/*/udev_path",
    "sys/kernel/config/target/core/*/*/info", "sys/kernel/config/usb_gadget/*/functions/*/*/file",
    "proc/sys/kernel/osrelease", "proc/sys/kernel/random/boot_id", "proc/sys/net/ipv6/conf/*/accept_ra", "proc/swaps",
    "proc/devices", "proc/interrupts", "proc/driver/nvidia/gpus/*/information", "proc/[0-9]*/comm", "proc/[0-9]*/cgroup",
];
#[rustfmt::skip]
const NAMES: &[&str] = &[
    "sys/bus/pci/devices", "sys/bus/pci/drivers/*", "sys/dev/char/*", "sys/class/vfio/*", "sys/class/net/*",
    "sys/class/net/*/upper_*", "sys/class/block/*", "sys/class/block/*/holders/*", "sys/class/nvme/*", "sys/class/infiniband*/*",
    "sys/class/fc_host/*", "sys/class/iscsi_host/*", "sys/class/iscsi_session/*", "sys/class/mdev_bus/*",
    "sys/devices/virtual/nvme-subsystem/*/nvme*", "sys/devices/virtual/nvme-subsystem/*/nvme*/multipath/*",
    "sys/devices/virtual/nvme-fabrics/ctl/*", "sys/fs/btrfs/*/devices/*", "sys/kernel/config/target/*/*",
    "sys/module/vfio*", "sys/module/iommufd", "sys/firmware/acpi/tables/DMAR", "sys/firmware/acpi/tables/IVRS",
    "dev/vfio/*", "dev/vfio/devices/*", "dev/iommu", "dev/vhost-net", "dev/net/tun", "dev/disk/*/*", "dev/mapper/*",
    "etc/driverctl.d/*", "etc/mdevctl.d/*/*",
];

pub(super) fn collect(
    kernel: &dyn Kernel,
    inventory: &Inventory,
    sources: &[Source],
    records: Records,
    reports: Vec<(&str, String)>,
) -> BTreeMap<PathBuf, Entry> {
    let mut tree = Tree::new(&kernel.root().join(""));
    for devices in DEVICES {
        tree.note(devices);
        DEVICE_NAMES.iter().for_each(|name| tree.note(&format!("{devices}/{name}")));
        DEVICE_FILES.iter().for_each(|name| tree.copy(&format!("{devices}/{name}")));
    }
    NAMES.iter().for_each(|pattern| tree.note(pattern));
    FILES.iter().for_each(|pattern| tree.copy(pattern));
    tree.copy_lines("etc/machine-id", |line| Some(line.into()));
    let namespace = |pid: &u32| kernel.root().join(format!("proc/{pid}/ns/mnt")).read_link().ok();
    for pid in [1].into_iter().chain(sysfs::pids(kernel.root()).unwrap_or_default()).unique_by(namespace) {
        tree.note(&format!("proc/{pid}/ns/mnt"));
        tree.copy_lines(&format!("proc/{pid}/mountinfo"), mount_without_options);
    }
    tree.copy_lines("proc/cmdline", iommu_arguments);
    tree.copy_lines("lib/modules/*/modules.*alias", |line| {
        line.starts_with("alias vfio_pci:").then(|| line.into())
    });
    tree.copy_lines("run/udev/data/b*", |line| {
        let keys = ["E:ID_FS_TYPE=", "E:ID_PART_TABLE_TYPE=", "E:ID_PART_ENTRY_NUMBER="];
        keys.iter().any(|key| line.starts_with(key)).then(|| line.into())
    });
    for (address, serial) in
        inventory.functions.iter().filter_map(|(address, it)| Some((address, it.serial?)))
    {
        tree.write_through_links(&format!("sys/bus/pci/devices/{address}/config"), config_space_with(serial));
    }
    let pfs = inventory.functions.values().filter(|function| function.pf.is_some());
    let answers = Answers {
        network: kernel.network().ok(),
        vf_settings: pfs.filter_map(|pf| Some((pf.address, kernel.vf_settings(pf.address).ok()?))).collect(),
        handles: Some(kernel.handles().map_err(|error| error.to_string())),
    };
    tree.write(Answers::FILE, serde_json::to_vec(&answers).expect("its keys are text and numbers"));
    for Source { drop_in, text, .. } in sources.iter().map(config::redact) {
        let name = drop_in.map_or("config.toml".into(), |name| format!("conf.d/{name}"));
        tree.write(Path::new("etc/pcie-agent").join(name), text);
    }
    let state = String::from_utf8(store::copy_of(redacted(records))).expect("it is JSON");
    for (path, text) in reports.into_iter().chain([("var/lib/pcie-agent/state.json", state)]) {
        tree.write(path, without_output(&text));
    }
    tree.entries
}

fn redacted(mut records: Records) -> Records {
    let sources = Vec::from_iter(config::from_stored(&records.config()).sources.iter().map(config::redact));
    records.set_config(&config::to_stored(&sources));
    for key in Vec::from_iter(records.settings.keys().cloned()) {
        records.settings.edit(key, |it| {
            [&mut it.prepare, &mut it.release].into_iter().for_each(|argv| config::redact_hook(argv))
        });
    }
    records
}

/// The options and the source of a network file system can hold its password.
fn mount_without_options(line: &str) -> Option<String> {
    let (mount, origin) = line.split_once(" - ")?;
    let mut origin = origin.split(' ');
    let (file_system, source) = (origin.next()?, origin.next()?);
    Some(format!("{mount} - {file_system} {} rw", if source.starts_with("/dev/") { source } else { "none" }))
}

fn iommu_arguments(line: &str) -> Option<String> {
    let is_ours = |key: &str| ["iommu", "intremap", "vfio", "pci"].iter().any(|word| key.contains(word));
    let ours = line.split_whitespace().filter(|argument| argument.split('=').next().is_some_and(is_ours));
    Some(Vec::from_iter(ours).join(" "))
}

/// With one capability, the Device Serial Number. A read of the real one could hang behind a reset.
fn config_space_with(serial: u64) -> Vec<u8> {
    [&[0; 0x100][..], &0x0001_0003_u32.to_le_bytes(), &serial.to_le_bytes()].concat()
}
