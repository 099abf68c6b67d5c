//! The rows of `make bench` that need a real kernel. They print times, and fail on none.

use anyhow::Result;

use crate::expect::equal;
use crate::lab::Lab;
use crate::machine::{MANY_VFS, NICS};
use crate::witness::sysfs;

const RUNS: usize = 3;
const VFS: usize = 120;
const CONFIG: &str = "/etc/pcie-agent/config.toml";
const CHECKPOINT: &str = "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint";

/// By the guest's own clock, in seconds.
fn timed(lab: &Lab, script: &str) -> Result<f64> {
    let times = lab.sh(&format!("date +%s.%N\n{{ {script}\n}} >/dev/null\ndate +%s.%N"))?;
    let times = times.lines().map(str::parse).collect::<Result<Vec<f64>, _>>()?;
    Ok(times[1] - times[0])
}

fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

fn on_vfio(lab: &Lab) -> Result<usize> {
    Ok(lab.sh("ls /sys/bus/pci/drivers/vfio-pci")?.lines().filter(|name| name.contains(':')).count())
}

fn rules(pfs: &[&str]) -> String {
    let pfs = format!("{pfs:?}");
    format!(
        "[[sriov]]\nmatch = {{ address = {pfs} }}\nvfs = \"max\"\n\
         [[pool]]\nname = \"example.com/vf\"\nmatch = {{ parent = {pfs} }}\n"
    )
}

/// From `agentctl apply` until the kubelet has written down that many healthy devices.
fn to_allocatable(lab: &Lab, pfs: &[&str], vfs: usize) -> Result<f64> {
    lab.write(CONFIG, &rules(pfs))?;
    let listed = format!("[ $(grep -o '\"0000:' {CHECKPOINT} | wc -l) = {vfs} ]");
    let time = timed(lab, &format!("agentctl apply --timeout 5m\nuntil {listed}; do sleep 0.02; done"))?;
    equal(on_vfio(lab)?, vfs)?;
    Ok(time)
}

fn clear(lab: &Lab) -> Result<()> {
    lab.write(CONFIG, "")?;
    lab.sh("agentctl apply --timeout 5m; udevadm settle").map(drop)
}

/// With the agent stopped, so that it takes nothing from the others' time.
fn by_hand(lab: &Lab, bind_one: &str) -> Result<f64> {
    let pf = sysfs(MANY_VFS);
    lab.sh("systemctl stop pcie-agent")?;
    let create = format!("cd {pf}; echo 0 >sriov_drivers_autoprobe; echo {VFS} >sriov_numvfs");
    let each = "for link in virtfn*; do cd -P $link; vf=${PWD##*/}";
    let time = timed(lab, &format!("{create}\n{each}; {bind_one}; cd {pf}; done"))?;
    equal(on_vfio(lab)?, VFS)?;
    lab.sh(&format!("echo 0 >{pf}/sriov_numvfs; echo 1 >{pf}/sriov_drivers_autoprobe; udevadm settle"))?;
    lab.sh("systemctl start pcie-agent")?;
    Ok(time)
}

fn row(what: &str, time: f64, against: (&str, f64), limit: f64, more: &str) {
    let (ratio, (name, floor)) = (time / against.1, against);
    let met = if ratio <= limit { "yes" } else { "**no**" };
    println!("| lab: {what} | {time:.2} s | {ratio:.2} × {name} ({floor:.2} s){more} | {limit} × | {met} |");
}

pub(super) fn bench_120_vfs_from_none_to_allocatable(lab: &Lab) -> Result<()> {
    let (mut ours, mut shell) = (Vec::new(), Vec::new());
    for _ in 0..RUNS {
        shell.push(by_hand(
            lab,
            "echo vfio-pci >driver_override; echo $vf >/sys/bus/pci/drivers/vfio-pci/bind",
        )?);
        ours.push(to_allocatable(lab, &[MANY_VFS], VFS)?);
        clear(lab)?;
    }
    let driverctl =
        format!("; `driverctl` takes {:.1} s", by_hand(lab, "driverctl --nosave set-override $vf vfio-pci")?);
    row(
        "120 NVMe VFs from none to allocatable",
        median(ours),
        ("a shell loop", median(shell)),
        1.25,
        &driverctl,
    );
    Ok(())
}

pub(super) fn bench_two_pfs_at_once(lab: &Lab) -> Result<()> {
    let (mut together, mut in_turn) = (Vec::new(), Vec::new());
    for _ in 0..RUNS {
        together.push(to_allocatable(lab, &NICS, 14)?);
        clear(lab)?;
        in_turn.push(to_allocatable(lab, &NICS[..1], 7)? + to_allocatable(lab, &NICS, 14)?);
        clear(lab)?;
    }
    row("two PFs of 7 VFs at once", median(together), ("one after the other", median(in_turn)), 0.8, "");
    Ok(())
}
