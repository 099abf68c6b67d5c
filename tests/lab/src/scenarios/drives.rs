//! NVMe drives for tenants. The client is QEMU's own NVMe driver, and the witness the file behind the drive.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::rules::{DISK, pool};
use crate::expect::{equal, list, mentions};
use crate::lab::Lab;
use crate::machine::{DRIVES, MANY_VFS, Machine};
use crate::pod::{Pod, TOOL, manifest};
use crate::witness::sysfs;
use crate::{monitor, wait};

const SECRET: u8 = 0x5e;
const BYTES: usize = 64 << 20;
const WRITE: &str = "write -P 0x5e 0 64M";
const FIND_SECRET: &str = "read -P 0x5e 0 64M";
const FIND_ZEROS: &str = "read -P 0 0 64M";
const WIPE: &str = "wipe = \"auto\"\n";
/// The resources of [`by_serial`].
const NAMES: [&str; 2] = ["example.com/nvme-DRIVE-A", "example.com/nvme-DRIVE-B"];

/// The docs' own rule, for the two drives of the lab.
fn by_serial() -> Result<String> {
    let blocks = include_str!("../../../../docs/drives.md").split("```toml\n");
    let block =
        blocks.filter_map(|rest| rest.split("```").next()).find(|it| it.contains("nvme-{serial}\"\n"));
    Ok(format!(
        "{}exclude = {{ address = {MANY_VFS:?} }}\n",
        block.context("the docs name no drive by its serial")?
    ))
}

/// How many bytes of the secret the drive `a`, `b` or `c` holds.
fn secret_on(lab: &Lab, drive: char) -> Result<usize> {
    let (bytes, secret) = (std::fs::read(lab.path(&format!("drive-{drive}.raw")))?, [SECRET; 512]);
    Ok(512 * bytes.chunks(512).filter(|block| *block == secret).count())
}

/// From the host's side, while it has the drive.
fn fill(lab: &Lab, address: &str) -> Result<()> {
    let disk = format!(
        "/dev/$(ls {}/nvme/*/ | sed -n 's/^\\(nvme[0-9]*\\)\\(c[0-9]*\\)*n1$/\\1n1/p')",
        sysfs(address)
    );
    let fill = format!(
        "head -c 1M /dev/zero | tr '\\0' '^' >/run/secret; for i in $(seq 64); do cat /run/secret; done >{disk}; sync"
    );
    wait::until(|| lab.sh(&format!("test -b {disk}")))?;
    lab.sh(&fill).map(drop)
}

/// A pod that runs these commands of `qemu-io` on its drive each time that it starts, and then stays.
fn submit<'a>(lab: &'a Lab, name: &str, resource: &str, commands: &[&str]) -> Result<Pod<'a>> {
    let lines = String::from_iter(commands.iter().map(|command| format!("qemu-io d \"{command}\"\\n")));
    let script = format!(
        "address=$(tr '\\0' '\\n' </proc/1/environ | sed -n 's/^PCI_RESOURCE_.*=//p')
         {TOOL} nvme-irq $address
         printf '{lines}quit\\n' | qemu-system-x86_64 -M none -nodefaults -display none -monitor stdio \
             -drive if=none,id=d,format=raw,file=nvme://$address/1 2>&1
         echo; echo \"done with $address in $(cat /proc/sys/kernel/random/boot_id)\"; exec {TOOL} idle"
    );
    let mut pod = manifest(name, &[(resource, 1)]);
    let container = &mut pod["spec"]["containers"][0];
    container["command"] = json!(["sh", "-c", script]);
    // Memory that is mapped for DMA counts as locked.
    container["securityContext"]["capabilities"]["add"] = json!(["IPC_LOCK"]);
    lab.submit(&pod)
}

/// Waits until the pod has run its commands in this boot. Gives its log, or None if the kubelet has rejected it.
fn outcome(lab: &Lab, pod: &Pod<'_>) -> Result<Option<String>> {
    let boot = lab.sh("cat /proc/sys/kernel/random/boot_id")?;
    wait::until(|| match pod.status()?["phase"] == "Failed" {
        true => Ok(None),
        false => pod.log().and_then(|log| mentions(&log, &[&boot]).map(|()| Some(log))),
    })
}

/// Waits until a pod has run the commands, all without a fault, on the drive at that address. As its controller
/// would, this makes a pod anew that has come to the node just as the drive was withdrawn for its erase.
fn await_client<'a>(
    lab: &'a Lab,
    mut pod: Pod<'a>,
    resource: &str,
    commands: &[&str],
    address: &str,
) -> Result<Pod<'a>> {
    for _ in 0..5 {
        if let Some(log) = outcome(lab, &pod)? {
            ensure!(!log.contains("failed"), "{log}");
            equal(log.matches("67108864/67108864 bytes").count(), commands.len())
                .with_context(|| log.clone())?;
            return mentions(&log, &[&format!("done with {address}")]).map(|()| pod);
        }
        mentions(&pod.status()?, &["UnexpectedAdmissionError"])?;
        pod.delete()?;
        lab.await_state(address, "free")?;
        pod = submit(lab, &pod.name, resource, commands)?;
    }
    anyhow::bail!("the kubelet keeps rejecting {}", pod.name)
}

fn run<'a>(lab: &'a Lab, name: &str, resource: &str, commands: &[&str], address: &str) -> Result<Pod<'a>> {
    await_client(lab, submit(lab, name, resource, commands)?, resource, commands, address)
}

fn last_erase(lab: &Lab, pod: &Pod<'_>) -> Result<Value> {
    let history = lab.ctl(&format!("history {}", pod.uid))?;
    Ok(list(&history)
        .iter()
        .rev()
        .map(|tenure| &tenure["erase"])
        .find(|it| it.is_object())
        .context("no erase")?
        .clone())
}

/// Has one pod of that pool fill the second drive, and waits until nothing of that is left.
pub(super) fn write_and_await_erase(lab: &Lab, resource: &str) -> Result<()> {
    let pod = run(lab, "tenant", resource, &[WRITE], DRIVES[1])?;
    equal(secret_on(lab, 'b')?, BYTES)?;
    pod.delete()?;
    wait::until(|| equal(&last_erase(lab, &pod)?["succeeded"], true))?;
    equal(secret_on(lab, 'b')?, 0)
}

pub(super) fn p10_a_drive_asked_for_by_serial_is_erased_between_two_pods(lab: &Lab) -> Result<()> {
    fill(lab, DRIVES[1])?;
    lab.write(crate::product::CONFIG, &by_serial()?)?;
    mentions(&lab.ctl_exits(0, "plan")?, &["(DRIVE-A) will be erased", "(DRIVE-B) will be erased"])?;
    lab.offer(&by_serial()?, &[(NAMES[0], 1), (NAMES[1], 1)])?;
    let first = run(lab, "first", NAMES[0], &[WRITE, FIND_SECRET], DRIVES[0])?;
    equal(secret_on(lab, 'a')?, BYTES)?;
    lab.untouched(&DRIVES, || {
        let second = submit(lab, "second", NAMES[0], &[FIND_ZEROS])?;
        first.delete()?;
        await_client(lab, second, NAMES[0], &[FIND_ZEROS], DRIVES[0])
    })?;
    equal([secret_on(lab, 'a')?, secret_on(lab, 'b')?], [0, BYTES])?;
    let erase = last_erase(lab, &first)?;
    equal([&erase["method"], &erase["succeeded"]], [&json!("format"), &json!(true)])
}

fn throttle(writes_a_second: u32) -> Result<()> {
    let limits = json!({ "device": "a", "bps": 0, "bps_rd": 0, "bps_wr": 0, "iops": 0, "iops_rd": 0, "iops_wr": writes_a_second });
    monitor::execute("block_set_io_throttle", &limits)
}

/// Deletes the pod, and waits until the erase of a drive that has been slowed down has made its first writes.
fn begin_erase(lab: &Lab, pod: &Pod<'_>) -> Result<()> {
    throttle(1)?;
    pod.delete()?;
    wait::until(|| {
        ensure!(secret_on(lab, 'a')? < BYTES, "nothing is written yet");
        mentions(
            &lab.ctl_exits(0, "status")?,
            &[&format!("erase {} after pod default/{} (format, 0 %)", DRIVES[0], pod.name)],
        )
    })
}

fn never_probed(lab: &Lab) -> Result<()> {
    let probed = lab.sh("dmesg | grep 'nvme.*pci function'")?;
    ensure!(probed.contains(DRIVES[1]) && !probed.contains(DRIVES[0]), "the kernel has probed {probed}");
    Ok(())
}

pub(super) fn p10_an_erase_is_done_again_after_a_kill_and_after_a_power_cut(lab: &Lab) -> Result<()> {
    lab.spoil()?;
    fill(lab, DRIVES[1])?;
    lab.offer(&(pool(DISK, &DRIVES[..1]) + WIPE), &[(DISK, 1)])?;
    let first = run(lab, "first", DISK, &[WRITE], DRIVES[0])?;
    let second = lab.untouched(&DRIVES, || {
        begin_erase(lab, &first)?;
        lab.await_allocatable(DISK, 0)?;
        let second = submit(lab, "second", DISK, &[FIND_ZEROS, WRITE])?;
        lab.sh("systemctl kill --signal=KILL pcie-agent")?;
        ensure!(secret_on(lab, 'a')? > BYTES / 2, "the erase was done before the kill");
        throttle(0)?;
        await_client(lab, second, DISK, &[FIND_ZEROS, WRITE], DRIVES[0])
    })?;

    // For the kubelet's and containerd's files. The agent has to make its own durable.
    lab.sh("sync")?;
    begin_erase(lab, &second)?;
    lab.cut_power()?;
    ensure!(secret_on(lab, 'a')? > BYTES / 2, "the erase was done before the power cut");
    lab.power_cycle(&Machine::default())?;
    run(lab, "third", DISK, &[FIND_ZEROS], DRIVES[0])?;
    equal([secret_on(lab, 'a')?, secret_on(lab, 'b')?], [0, BYTES])?;
    never_probed(lab)
}

pub(super) fn p10_data_outlasts_reboots_until_a_holder_has_gone_and_give_back_erases_first(
    lab: &Lab,
) -> Result<()> {
    lab.spoil()?;
    lab.enable_gate()?;
    DRIVES.iter().try_for_each(|drive| fill(lab, drive))?;
    lab.offer(
        &(pool(DISK, &DRIVES[..1]) + WIPE + &pool("example.com/idle", &DRIVES[1..]) + WIPE),
        &[(DISK, 1)],
    )?;
    let holder = run(lab, "holder", DISK, &[FIND_SECRET], DRIVES[0])?;
    lab.sh("sync")?;
    lab.power_cycle(&Machine::default())?;
    let log = outcome(lab, &holder)?.context("the pod has not survived the reboot")?;
    ensure!(!log.contains("failed"), "{log}");
    equal([secret_on(lab, 'a')?, secret_on(lab, 'b')?], [BYTES; 2])?;
    never_probed(lab)?;

    mentions(&lab.ctl_exits(5, "give-back --timeout 5s")?, &["default/holder"])?;
    begin_erase(lab, &holder)?;
    equal(lab.driver(DRIVES[0])?, "vfio-pci")?;
    throttle(0)?;
    lab.ctl_exits(0, "give-back --timeout 150s")?;
    equal([lab.driver(DRIVES[0])?, lab.driver(DRIVES[1])?], ["nvme"; 2])?;
    equal([secret_on(lab, 'a')?, secret_on(lab, 'b')?], [0, BYTES])
}

pub(super) fn p10_a_name_and_an_owed_erase_follow_a_drive_to_another_slot(lab: &Lab) -> Result<()> {
    lab.spoil()?;
    fill(lab, DRIVES[1])?;
    lab.offer(&by_serial()?, &[(NAMES[0], 1), (NAMES[1], 1)])?;
    let first = run(lab, "first", NAMES[0], &[WRITE], DRIVES[0])?;
    // What a tenant's file system would look like to udev.
    let mut drive = std::fs::File::options().write(true).open(lab.path("drive-a.raw"))?;
    std::io::Write::write_all(
        &mut drive,
        &[&[0; 1024][..], &[1, 0, 0, 0, 0xff, 0x3f], &[0; 3056], b"SWAPSPACE2"].concat(),
    )?;
    lab.sh("systemctl disable --now pcie-agent pcie-shim kubelet; sync")?;
    lab.kubectl(&["delete", "pod", &first.name, "--force"])?;

    lab.cut_power()?;
    lab.power_on(&Machine { swapped_drives: true, ..Machine::default() })?;
    lab.await_guest()?;
    let disk = wait::until(|| {
        lab.sh("udevadm settle; grep -l DRIVE-A /sys/block/nvme?n1/device/serial | cut -d/ -f4 | grep .")
    })?;
    mentions(&lab.sh(&format!("blkid -p /dev/{disk}"))?, &["swap"])?;
    let known = lab.sh(&format!("udevadm info /dev/{disk}"))?;
    ensure!(known.contains("SYSTEMD_READY=0") && !known.contains("ID_FS_TYPE"), "udev has read it: {known}");

    lab.sh("systemctl enable --now pcie-agent pcie-shim kubelet")?;
    DRIVES.iter().try_for_each(|drive| lab.await_state(drive, "free").map(drop))?;
    run(lab, "of-a", NAMES[0], &[FIND_ZEROS], DRIVES[1])?;
    run(lab, "of-b", NAMES[1], &[FIND_SECRET], DRIVES[0]).map(drop)
}

/// Every drive that QEMU emulates has a format, so the agent itself would never choose zeros here.
pub(super) fn p10_zeros_reach_every_block_through_a_real_queue(lab: &Lab) -> Result<()> {
    fill(lab, DRIVES[1])?;
    lab.configure(&super::rules::bind(&DRIVES[1..]))?;
    equal(lab.sh(&format!("{TOOL} zeros {} {}", DRIVES[1], lab.group(DRIVES[1])?))?, "zeros, 100 %")?;
    ensure!(std::fs::read(lab.path("drive-b.raw"))? == vec![0; BYTES], "something is left");
    Ok(())
}

pub(super) fn p6_nvme_vfs_come_online_carry_io_and_are_erased(lab: &Lab) -> Result<()> {
    let vf = "0000:07:00.1";
    let config = format!(
        "[[sriov]]\nmatch = {{ address = {MANY_VFS:?} }}\nvfs = 2\n\
         [[pool]]\nname = {DISK:?}\nmatch = {{ parent = {MANY_VFS:?}, vf = 0 }}\n{WIPE}"
    );
    lab.offer(&config, &[(DISK, 1)])?;
    let pf = lab.sh(&format!("ls {}/nvme", sysfs(MANY_VFS)))?;
    let online = || equal(lab.sh(&format!("nvme list-secondary /dev/{pf} | grep -c Online"))?, "2");
    online()?;
    lab.sh(&format!("echo 1 >/sys/class/nvme/{pf}/reset_controller"))?;
    wait::until(online)?;

    lab.sh(&format!("nvme attach-ns /dev/{pf} --namespace-id=1 --controllers=1"))?;
    let pod = run(lab, "tenant", DISK, &[WRITE, FIND_SECRET], vf)?;
    equal(secret_on(lab, 'c')?, BYTES)?;
    pod.delete()?;
    wait::until(|| equal(&last_erase(lab, &pod)?["succeeded"], true))?;
    equal(secret_on(lab, 'c')?, 0)
}
