//! The race between a starting kubelet and the first device list, and the gate that ends it.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::rules::{VF, vf_pool};
use crate::expect::{equal, mentions};
use crate::lab::Lab;
use crate::pod::{Running, TOOL, container, manifest};
use crate::wait;

const LATE: Duration = Duration::from_secs(10);

impl Lab {
    pub(super) fn enable_gate(&self) -> Result<()> {
        self.defer("systemctl disable --now pcie-gate")?;
        self.sh("systemctl enable pcie-gate").map(drop)
    }
}

/// Takes the kubelet down the same admission path as a reboot, in less time. A late shim's delay counts
/// from the kubelet's socket, since an emulated kubelet takes longer than that to make it.
fn cold_start(lab: &Lab, late_shim: bool) -> Result<()> {
    let socket = "/var/lib/kubelet/device-plugins/kubelet.sock";
    let shim = if late_shim { "pcie-shim" } else { "" };
    lab.sh(&format!(
        "systemctl stop kubelet {shim}; rm -f {socket}; echo 1 >/sys/fs/cgroup/kubepods.slice/cgroup.kill"
    ))?;
    wait::until(|| equal(lab.sh("ctr -n k8s.io tasks list --quiet")?, ""))?;
    lab.sh("systemctl start kubelet")?;
    if late_shim {
        wait::until(|| lab.sh(&format!("test -S {socket}")))?;
        sleep(LATE);
        lab.sh("systemctl start pcie-shim")?;
    }
    Ok(())
}

fn survive(lab: &Lab, starts: usize) -> Result<()> {
    lab.enable_gate()?;
    lab.offer(&vf_pool(2), &[(VF, 2)])?;
    let mut staged = manifest("staged", &[(VF, 1)]);
    staged["spec"]["initContainers"] = json!([container("init", &[TOOL, "touch"], &[(VF, 1)])]);
    let pods = [lab.submit(&staged)?, lab.submit(&manifest("cordoned", &[(VF, 1)]))?];
    let mut pods = pods.into_iter().map(|pod| pod.running()).collect::<Result<Vec<_>>>()?;
    let devices = [pods[0].device()?.to_owned(), pods[1].device()?.to_owned()];
    lab.defer(&format!("agentctl uncordon {}", devices[1]))?;
    lab.ctl_exits(5, &format!("cordon {}", devices[1]))?;
    lab.await_allocatable(VF, 1)?;

    for start in 1..=starts {
        cold_start(lab, true)?;
        let again = pods.into_iter().map(|old| old.pod.running()).collect::<Result<Vec<_>>>();
        pods = again.with_context(|| format!("in cold start {start}"))?;
        equal([pods[0].device()?, pods[1].device()?], [&devices[0], &devices[1]])?;
    }
    println!("with the gate and a late shim, both pods survived {starts} of {starts} cold starts");
    Ok(())
}

pub(super) fn with_the_gate_pods_survive_a_cold_start_and_a_late_shim(lab: &Lab) -> Result<()> {
    survive(lab, 1)
}

pub(super) fn with_the_gate_pods_survive_4_more_cold_starts(lab: &Lab) -> Result<()> {
    survive(lab, 4)
}

/// The control: it shows that the scenarios above can fail, and measures the race.
pub(super) fn without_the_gate_a_late_shim_loses_pods(lab: &Lab) -> Result<()> {
    lab.offer(&vf_pool(1), &[(VF, 1)])?;
    let survivals = |late_shim, starts| {
        let (mut survived, mut running) = (0, None);
        for _ in 0..starts {
            let pod = running.map_or_else(|| replace_pod(lab), Ok)?.pod;
            cold_start(lab, late_shim)?;
            running = pod.fate()?;
            survived += usize::from(running.is_some());
        }
        let shim = if late_shim { "late" } else { "waiting" };
        println!(
            "without the gate and with a {shim} shim, the pod survived {survived} of {starts} cold starts"
        );
        anyhow::Ok(survived)
    };
    survivals(false, 5)?;
    ensure!(survivals(true, 2)? < 2, "a late shim lost no pod, so these starts do not test the gate");
    Ok(())
}

fn replace_pod(lab: &Lab) -> Result<Running<'_>> {
    lab.kubectl(&["delete", "pods", "--all", "--timeout=150s"])?;
    wait::until(|| equal(&lab.ctl("status")?["pools"][0]["free"], 1))?;
    lab.await_allocatable(VF, 1)?;
    lab.run_pod("racer", VF)
}

pub(super) fn the_gate_opens_when_killed_or_when_the_shim_never_comes(lab: &Lab) -> Result<()> {
    lab.enable_gate()?;
    lab.offer(&vf_pool(1), &[(VF, 1)])?;
    let running = lab.run_pod("steady", VF)?;
    let set = "systemctl set-property --runtime kubelet";
    lab.defer(&format!("{set} IPAddressAllow= IPAddressDeny="))?;
    lab.sh(&format!(
        "{set} IPAddressAllow=10.0.2.0/24 IPAddressDeny=192.0.2.0/24; systemctl stop pcie-shim"
    ))?;
    let filter = || lab.sh("systemctl show kubelet --property=IPAddressAllow,IPAddressDeny");
    let admins = filter()?;

    for ending in ["systemctl kill --signal=KILL pcie-gate", "true"] {
        wait::until(|| lab.sh("! systemctl is-active pcie-gate | grep -x -e active -e deactivating"))?;
        lab.sh("systemctl restart kubelet")?;
        mentions(&filter()?, &["0.0.0.0/0"])?;
        lab.sh(ending)?;
        wait::until(|| equal(filter()?, &*admins))?;
    }
    running.undisturbed()
}
