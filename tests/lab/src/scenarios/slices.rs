//! Mediated devices, of the kernel's sample serial card.

use anyhow::{Result, ensure};
use serde_json::json;

use super::consumers::run_client;
use super::rules::{GPU, hooks};
use crate::expect::{equal, mentions};
use crate::lab::Lab;
use crate::machine::Machine;
use crate::product::CONFIG;
use crate::wait;

const LOAD: &str = "modprobe -a mdev vfio; insmod /usr/local/lib/modules/mtty.ko";
const TYPES: &str = "/sys/class/mdev_bus/mtty/mdev_supported_types";
const FOREIGN: &str = "3b1f6e0a-52c4-4d1b-9a57-0c1d2e3f4a50";

fn slices(slice_type: &str, count: &str) -> String {
    format!(
        "[[pool]]\nname = {GPU:?}\nmatch = {{ mediated_parent = \"mtty\" }}\nmediated = {{ type = {slice_type:?}, count = {count:?} }}\n"
    )
}

fn load_parent(lab: &Lab) -> Result<()> {
    lab.sh(&format!("[ -e /sys/module/mtty ] || {{ {LOAD}; }}")).map(drop)
}

fn of_type(lab: &Lab, slice_type: &str) -> Result<Vec<String>> {
    Ok(lab.sh(&format!("ls {TYPES}/{slice_type}/devices"))?.lines().map(String::from).collect())
}

pub(super) fn slices_reach_qemu_change_type_after_their_holder_and_are_given_back(lab: &Lab) -> Result<()> {
    load_parent(lab)?;
    lab.defer(&format!("echo 1 >/sys/bus/mdev/devices/{FOREIGN}/remove"))?;
    lab.sh(&format!("echo {FOREIGN} >{TYPES}/mtty-2/create"))?;
    lab.offer(&slices("Dual port serial", "2"), &[(GPU, 2)])?;
    mentions(&lab.ctl_exits(0, "show mtty")?, &["Single port serial (mtty-1): room for 18"])?;
    // The first serial port's scratch register, written and read back through the device's BAR.
    let qemu = "printf 'outl 0xcf8 0x80002810\\noutl 0xcfc 0xc000\\noutl 0xcf8 0x80002804\\noutw 0xcfc 1\\noutb 0xc007 0x5a\\ninb 0xc007\\n' |
                timeout 20 qemu-system-x86_64 -S -m 32 -nodefaults -display none -qtest stdio -qtest-log none \
                -device vfio-pci,addr=5,sysfsdev=/sys/bus/mdev/devices/$MDEV_PCI_RESOURCE_EXAMPLE_COM_GPU | head -6; env | grep -c ^PCI_RESOURCE || true";
    mentions(&run_client(lab, GPU, qemu)?, &["OK 0x005a", "stdout F 0"])?;
    lab.kubectl(&["delete", "pods", "--all"])?;

    let holder = lab.run_pod("holder", GPU)?;
    lab.write(CONFIG, &slices("mtty-1", "max"))?;
    mentions(&lab.ctl_exits(5, "apply --timeout 5s")?, &["default/holder"])?;
    wait::until(|| equal(of_type(lab, "mtty-1")?.len(), 20))?;
    holder.undisturbed()?;
    holder.pod.delete()?;
    lab.await_allocatable(GPU, 22)?;

    lab.ctl_exits(0, "give-back --timeout 150s")?;
    equal(lab.sh("ls /sys/bus/mdev/devices")?, FOREIGN)
}

pub(super) fn p2_slices_are_made_anew_between_pods_and_keep_their_uuid_through_a_power_cut(
    lab: &Lab,
) -> Result<()> {
    lab.spoil()?;
    lab.enable_gate()?;
    load_parent(lab)?;
    lab.offer(&(slices("mtty-1", "1") + &hooks()), &[(GPU, 1)])?;
    let first = lab.run_pod("first", GPU)?;
    let uuid = first.device()?;
    mentions(&lab.ctl_exits(3, &format!("probe {uuid}"))?, &["default/first"])?;
    lab.trace(&["mdev_device_remove", "mdev_device_create"])?;
    first.pod.delete()?;
    let second = lab.run_pod("second", GPU)?;
    let calls = lab.traced()?;
    equal(["remove:", "create:"].map(|name| calls.matches(name).count()), [1, 1])?;
    lab.sh("sync")?;

    // The parent comes after the kubelet, as a vendor's driver may.
    lab.power_cycle(&Machine { shifted_groups: true, ..Machine::default() })?;
    second.pod.await_event("shows no types")?;
    load_parent(lab)?;
    let again = second.pod.running()?;
    ensure!(again.report.boot_id != first.report.boot_id, "the report is of the old boot");
    equal(again.device()?, uuid)?;
    again.pod.delete()?;
    lab.await_state(uuid, "free")?;
    equal(&lab.ctl(&format!("probe {uuid}"))?["probe"]["dma_bytes"], &json!(1 << 20))
}

/// The script is closed, so this stands in for it with the writes that others have described.
pub(super) fn slices_vendor_script_finds_what_it_needs_in_the_sandbox(lab: &Lab) -> Result<()> {
    let pf = crate::machine::MANY_VFS;
    let script = format!(
        "set -e; cd /sys/bus/pci; modprobe pci-pf-stub; modprobe dummy || true; lspci -n -s {pf}; setpci -s {pf} 0.w
         echo {pf} >drivers/nvme/unbind; echo pci-pf-stub >devices/{pf}/driver_override; echo {pf} >drivers_probe
         echo {pf} >drivers/pci-pf-stub/unbind; echo >devices/{pf}/driver_override; echo {pf} >drivers/nvme/bind"
    );
    let config = super::rules::pool(GPU, &crate::machine::CARDS[..1])
        + &format!("prepare = [\"/bin/sh\", \"-c\", {script:?}]\n");
    lab.spoiling_if_it_fails(|| {
        lab.offer(&config, &[(GPU, 1)])?;
        lab.run_pod("holder", GPU)?;
        equal(lab.sh("lsmod | grep -c ^dummy || true")?, "0")
    })
}
