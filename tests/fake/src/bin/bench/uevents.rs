//! Uevents for the made-up host, and how soon one reaches the kubelet.

use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::libc::{NLM_F_REQUEST, NLMSG_MIN_TYPE};
use nix::sys::socket::{
    AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType, sendto, socket,
};
use pcie_fake::{Device, FakeKernel, wait_for};
use pcie_vfio::{Address, Event, Kernel};

use crate::meter::Samples;
use crate::rig::{ONE_POOL, POOL, Rig, VFS};
use crate::sandbox::Sandbox;
use crate::table::{Table, time};

/// The kernel broadcasts a uevent that it is sent within the sender's network namespace alone.
pub(crate) fn forward(kernel: &FakeKernel) -> Result<()> {
    let protocol = SockProtocol::NetlinkKObjectUEvent;
    let socket = socket(AddressFamily::Netlink, SockType::Raw, SockFlag::SOCK_CLOEXEC, protocol)?;
    let (kind, flags) = (u16::try_from(NLMSG_MIN_TYPE)?, u16::try_from(NLM_F_REQUEST)?);
    kernel.watch(Box::new(move |event| {
        let Event::Function(address) = event else { return };
        let text = describe(address);
        let length = u32::try_from(16 + text.len()).expect("a short message");
        let header = [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8]].concat();
        let message = [header, text.into_bytes()].concat();
        sendto(socket.as_raw_fd(), &message, &NetlinkAddr::new(0, 0), MsgFlags::empty()).expect("a uevent");
    }))?;
    Ok(())
}

fn describe(address: Address) -> String {
    let path = format!("/devices/pci0000:00/{address}");
    format!("change@{path}\0ACTION=change\0DEVPATH={path}\0SUBSYSTEM=pci\0")
}

/// One unit is removed and added by turns. The time includes the change of its files, since the
/// agent sees a node come and go without a uevent.
pub(crate) fn changed_list(sandbox: &Sandbox, table: &mut Table) -> Result<()> {
    const SPARE: &str = "0000:f0:00.0";
    let rig = Rig::new(sandbox, VFS, ONE_POOL)?;
    let _daemons = rig.ours()?;
    forward(&rig.kernel)?;
    let mut present = false;
    let samples = Samples::take(21, || {
        std::thread::sleep(Duration::from_millis(300));
        present = !present;
        let began = Instant::now();
        if present {
            rig.kernel.plug(Device::new(SPARE, "1af4:10f1", 0x12_0000, Some("vfio-pci")));
            rig.kernel.write(&format!("sys/bus/pci/devices/{SPARE}/driver_override"), "(null)\n");
        } else {
            rig.kernel.unplug(SPARE);
        }

        std::thread::sleep(Duration::from_millis(100));
        let changed =
            || rig.kubelet.list(POOL).filter(|list| list.healthy().len() == VFS + usize::from(present));
        Ok(wait_for("a changed list", changed).at - began)
    })?;
    table.note("uevent to changed list", &time(samples.median()), "");
    Ok(())
}
