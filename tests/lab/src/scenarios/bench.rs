//! The rows of `make bench` that need a real kernel. They print times, and fail on none.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::rules::{VF, bind, vf_pool};
use crate::expect::equal;
use crate::lab::Lab;
use crate::machine::{DRIVES, MANY_VFS, NICS};
use crate::pod::{TOOL, manifest};
use crate::wait;
use crate::witness::sysfs;

const RUNS: usize = 3;
const POD_RUNS: u32 = 20;
const SETTLE: Duration = Duration::from_secs(2);
/// How often the kubelet looks at its containers. It reports a start or an end only at the next look.
const KUBELET_TICK: Duration = Duration::from_secs(1);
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
fn by_hand(lab: &Lab) -> Result<f64> {
    let pf = sysfs(MANY_VFS);
    lab.sh("systemctl stop pcie-agent")?;
    // Each VF gets its queues and its interrupt, and comes online.
    let online = "nvme virt-mgmt $pf -c $id -r 0 -n 2 -a 8; nvme virt-mgmt $pf -c $id -r 1 -n 1 -a 8; nvme virt-mgmt $pf -c $id -a 9";
    let online = format!("pf=/dev/$(ls nvme); for id in $(seq {VFS}); do {online}; done");
    let create = format!("cd {pf}; echo 0 >sriov_drivers_autoprobe; echo {VFS} >sriov_numvfs");
    let bind_one = "echo vfio-pci >driver_override; echo $vf >/sys/bus/pci/drivers/vfio-pci/bind";
    let each = "for link in virtfn*; do cd -P $link; vf=${PWD##*/}";
    let time = timed(lab, &format!("{create}\n{online}\n{each}; {bind_one}; cd {pf}; done"))?;
    equal(on_vfio(lab)?, VFS)?;
    lab.sh(&format!("echo 0 >{pf}/sriov_numvfs; echo 1 >{pf}/sriov_drivers_autoprobe; udevadm settle"))?;
    lab.sh("systemctl start pcie-agent")?;
    Ok(time)
}

fn row(what: &str, time: f64, against: (&str, f64), limit: f64) {
    let (ratio, (name, floor)) = (time / against.1, against);
    let met = if ratio <= limit { "yes" } else { "**no**" };
    println!("| lab: {what} | {time:.2} s | {ratio:.2} × {name} ({floor:.2} s) | {limit} × | {met} |");
}

pub(super) fn bench_120_vfs_from_none_to_allocatable(lab: &Lab) -> Result<()> {
    let (mut ours, mut shell) = (Vec::new(), Vec::new());
    for _ in 0..RUNS {
        shell.push(by_hand(lab)?);
        ours.push(to_allocatable(lab, &[MANY_VFS], VFS)?);
        clear(lab)?;
    }
    row("120 NVMe VFs from none to allocatable", median(ours), ("a shell loop", median(shell)), 1.25);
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
    let (together, in_turn) = (median(together), median(in_turn));
    let ratio = together / in_turn;
    println!(
        "| lab: two PFs of 7 VFs at once | {together:.2} s | {ratio:.2} × one after the other ({in_turn:.2} s) | | |"
    );
    Ok(())
}

/// From a pod's creation until the API server shows it running, and from its deletion until the next one runs.
fn two_pods(lab: &Lab, resources: &[(&str, usize)], pause: Duration) -> Result<[f64; 2]> {
    let start = |name: &str| {
        let mut pod = manifest(name, resources);
        // What a workload does with its device is no part of the time.
        pod["spec"]["containers"][0]["command"] = serde_json::json!(["/pause", "-P"]);
        let pod = lab.submit(&pod)?;
        lab.kubectl(&["wait", "pod", name, "--for=jsonpath={.status.phase}=Running", "--timeout=150s"])
            .map(|_| pod)
    };
    std::thread::sleep(pause);
    let began = Instant::now();
    let first = start("first")?;
    let started = began.elapsed();
    // A pod that has only just started is slower to end.
    std::thread::sleep(pause);
    let began = Instant::now();
    first.delete()?;
    let second = start("second")?;
    let handed_over = began.elapsed();
    second.delete()?;
    lab.await_state(&crate::machine::vf(0, 0), "free")?;
    Ok([started, handed_over].map(|time| time.as_secs_f64()))
}

pub(super) fn bench_pods_with_a_vf_and_without(lab: &Lab) -> Result<()> {
    lab.offer(&vf_pool(1), &[(VF, 1)])?;
    let _warming_up = two_pods(lab, &[(VF, 1)], SETTLE)?;
    let (mut with, mut without) = (Vec::new(), Vec::new());
    for run in 0..POD_RUNS {
        // After equal pauses, all pods of one kind would meet the tick at the same point, early or late.
        let pause = SETTLE + KUBELET_TICK * run / POD_RUNS;
        with.push(two_pods(lab, &[(VF, 1)], pause)?);
        without.push(two_pods(lab, &[], pause)?);
    }
    // The mean, since a median of times that lie a tick apart jumps by a whole tick.
    let of = |runs: &[[f64; 2]], which: usize| {
        runs.iter().map(|run| run[which]).sum::<f64>() / f64::from(POD_RUNS)
    };
    row("a pod with a VF, from created to running", of(&with, 0), ("with none", of(&without, 0)), 1.1);
    row(
        "a pod's end to the next pod running on its unit",
        of(&with, 1),
        ("with no device", of(&without, 1)),
        1.25,
    );
    Ok(())
}

pub(super) fn bench_zeros_beside_dd(lab: &Lab) -> Result<()> {
    lab.spoil()?;
    lab.cut_power()?;
    std::fs::File::create(lab.path("drive-b.raw"))?.set_len(4 << 30)?;
    lab.power_cycle(&Default::default())?;
    let disk = "/dev/$(grep -l DRIVE-B /sys/block/nvme?n1/device/serial | cut -d/ -f4)";
    let (mut ours, mut dd) = (Vec::new(), Vec::new());
    for _ in 0..RUNS {
        wait::until(|| lab.sh(&format!("test -b {disk}; udevadm settle")))?;
        dd.push(timed(
            lab,
            &format!("dd if=/dev/zero of={disk} bs=4M count=1024 oflag=direct conv=fsync status=none"),
        )?);
        lab.configure(&bind(&DRIVES[1..]))?;
        ours.push(timed(lab, &format!("{TOOL} zeros {} {}", DRIVES[1], lab.group(DRIVES[1])?))?);
        clear(lab)?;
    }
    row("erase of 4 GiB by zeros", median(ours), ("`dd`", median(dd)), 1.2);
    Ok(())
}
