//! The guest's hardware, and the addresses at which the guest finds it.

pub(crate) const DISPLAY: &str = "0000:00:01.0";
pub(crate) const UPLINK: &str = "0000:00:03.0";
pub(crate) const ROOT_DISK: &str = "0000:00:04.0";
/// Two `igb` NICs with 7 VFs each.
pub(crate) const NICS: [&str; 2] = ["0000:01:00.0", "0000:02:00.0"];
pub(crate) const NIC_NAMES: [&str; 2] = ["ens1", "ens2"];
/// Two cards like a GPU: an `edu` function and, in the same group, an audio function.
pub(crate) const CARDS: [&str; 2] = ["0000:03:00.0", "0000:04:00.0"];
pub(crate) const AUDIO: [&str; 2] = ["0000:03:00.1", "0000:04:00.1"];
/// Two NVMe drives of one model, with the serials `DRIVE-A` and `DRIVE-B`. The first is in a subsystem, as a
/// dual-port drive is.
pub(crate) const DRIVES: [&str; 2] = ["0000:05:00.0", "0000:06:00.0"];
/// An NVMe controller with 120 VFs, and a namespace that is attached to none.
pub(crate) const MANY_VFS: &str = "0000:07:00.0";
/// Where a device added to the port `spare` appears.
pub(crate) const HOTPLUG: &str = "0000:08:00.0";
/// A conventional bridge, and the two NICs behind it, which share its group.
pub(crate) const BRIDGE: &str = "0000:09:00.0";
pub(crate) const BRIDGED_NICS: [&str; 2] = ["0000:0a:01.0", "0000:0a:02.0"];
/// `edu` devices on NUMA nodes. All other devices report -1.
pub(crate) const ON_NODE_0: &str = "0000:41:00.0";
pub(crate) const ON_NODE_1: &str = "0000:81:00.0";
pub(crate) const ON_NODE_1_SWITCH: [&str; 2] = ["0000:84:00.0", "0000:85:00.0"];

/// The address of a VF of one of `NICS`.
pub(crate) fn vf(nic: usize, index: usize) -> String {
    format!("0000:{:02x}:{:02x}.{}", nic + 1, 0x10 + index / 4, index % 4 * 2)
}

/// How a boot differs from the usual one.
#[derive(Default)]
pub(crate) struct Machine {
    pub(crate) no_iommu: bool,
    /// One more device at a low address: no address changes, but the later group numbers do.
    pub(crate) shifted_groups: bool,
    /// Each of `DRIVES` sits where the other was.
    pub(crate) swapped_drives: bool,
    pub(crate) kernel_arguments: &'static str,
}

impl Machine {
    /// QEMU's arguments, with paths relative to the lab's directory.
    pub(crate) fn arguments(&self) -> Vec<String> {
        let fixed = "-machine q35,kernel-irqchip=split,sata=off,smbus=off,i8042=off -smp 2,sockets=2 -m 3G
            -nodefaults -display none -serial file:console.log -no-reboot
            -global ICH9-LPC.acpi-pci-hotplug-with-bridge-support=off -global pcie-root-port.io-reserve=0
            -object memory-backend-ram,id=m0,size=1536M -numa node,nodeid=0,cpus=0,memdev=m0
            -object memory-backend-ram,id=m1,size=1536M -numa node,nodeid=1,cpus=1,memdev=m1
            -drive if=none,id=root,file=root.qcow2,cache=unsafe
            -drive if=none,id=a,file=drive-a.raw,format=raw,cache=unsafe
            -drive if=none,id=b,file=drive-b.raw,format=raw,cache=unsafe
            -drive if=none,id=c,file=drive-c.raw,format=raw,cache=unsafe
            -fsdev local,id=share,path=share,security_model=none,readonly=on
            -netdev hubport,id=wire0,hubid=0 -netdev hubport,id=wire1,hubid=0
            -audiodev none,id=silence -kernel image/vmlinuz -initrd image/initrd.img";
        let (port, monitor) = (pcie_lab::COMMAND_PORT, crate::monitor::PORT);
        let sockets = format!(
            "-netdev user,id=uplink,ipv6=off,hostfwd=tcp:127.0.0.1:{port}-:{port}
            -qmp tcp:127.0.0.1:{monitor},server=on,wait=off"
        );
        // With the SHPC hot-plug driver on `BRIDGE`, VFIO could not use its group.
        let kernel = format!(
            "console=ttyS0 quiet panic=-1 intel_iommu=on iommu=pt pcie_ports=native mitigations=off \
             nokaslr norandmaps audit=0 lsm=capability ima_appraise=off init_on_alloc=0 numa_balancing=disable cryptomgr.notests \
             initcall_blacklist=shpcd_init tsc=reliable no_timer_check \
             systemd.unit=multi-user.target {}",
            self.kernel_arguments
        );
        let words = fixed.split_whitespace().chain(sockets.split_whitespace()).map(String::from);
        let devices = self.devices().into_iter().flat_map(|device| ["-device".to_owned(), device]);
        words.chain(devices).chain(["-append".to_owned(), kernel]).collect()
    }

    fn devices(&self) -> Vec<String> {
        let mut devices = Vec::new();
        let mut add = |lines: &str| devices.extend(lines.split_whitespace().map(String::from));
        if !self.no_iommu {
            add("intel-iommu,intremap=on,caching-mode=on");
        }
        if self.shifted_groups {
            add("pci-testdev,addr=2");
        }
        add("VGA,addr=1 virtio-net-pci,netdev=uplink,addr=3,romfile= virtio-blk-pci,drive=root,addr=4
             virtio-9p-pci,fsdev=share,mount_tag=lab,addr=5");
        let ports = ["nic0", "nic1", "card0", "card1", "drive0", "drive1", "many", "spare", "legacy"];
        for (slot, id) in (1..).zip(ports) {
            add(&format!("pcie-root-port,id={id},slot={slot},addr={:x}", slot + 7));
        }
        let [a, b] = if self.swapped_drives { [1, 0] } else { [0, 1] };
        add(&format!(
            "nvme-subsys,id=own,nqn=a nvme,bus=drive{a},id=drive-a,serial=DRIVE-A,subsys=own nvme-ns,bus=drive-a,drive=a"
        ));
        add(&format!("nvme,bus=drive{b},drive=b,serial=DRIVE-B"));
        add("igb,bus=nic0,netdev=wire0,id=igb0 igb,bus=nic1,netdev=wire1,id=igb1
             edu,bus=card0,addr=0.0,multifunction=on ich9-intel-hda,bus=card0,addr=0.1,id=audio
             hda-output,bus=audio.0,audiodev=silence
             edu,bus=card1,addr=0.0,multifunction=on ich9-intel-hda,bus=card1,addr=0.1
             nvme-subsys,id=subsystem");
        add(
            "nvme,bus=many,id=many-vfs,serial=MANY,subsys=subsystem,sriov_max_vfs=120,sriov_vq_flexible=240,\
             sriov_vi_flexible=120,max_ioqpairs=244,msix_qsize=124 nvme-ns,bus=many-vfs,drive=c,detached=on",
        );
        add("pcie-pci-bridge,id=bridge,bus=legacy
             e1000,bus=bridge,addr=1,romfile= e1000,bus=bridge,addr=2,romfile=
             pxb-pcie,id=node0,bus_nr=0x40,numa_node=0,bus=pcie.0,addr=18
             pxb-pcie,id=node1,bus_nr=0x80,numa_node=1,bus=pcie.0,addr=19
             pcie-root-port,id=near,bus=node0,slot=20,addr=0 edu,bus=near
             pcie-root-port,id=far,bus=node1,slot=21,addr=0 edu,bus=far
             pcie-root-port,id=trunk,bus=node1,slot=22,addr=1 x3130-upstream,id=switch,bus=trunk
             xio3130-downstream,id=left,bus=switch,slot=23,addr=0 edu,bus=left
             xio3130-downstream,id=right,bus=switch,slot=24,addr=1 edu,bus=right");
        devices
    }
}
