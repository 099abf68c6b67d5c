//! Claims through restarts, an outage and a reboot.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::claims::DRA;
use super::rules::{hooks, vf_pool};
use crate::expect::{equal, mentions};
use crate::lab::Lab;
use crate::machine::{Machine, vf};
use crate::{daemon, wait};

pub(super) fn p1_dra_restarts_and_an_api_server_outage_disturb_no_pod(lab: &Lab) -> Result<()> {
    let (held, free) = (&vf(0, 0), &vf(0, 1));
    lab.publish(&(vf_pool(2) + DRA + &hooks()), &[held, free])?;
    let running = lab.claim_address("steady", held)?.running()?;
    let registered = |yes| wait::until(|| equal(&lab.ctl("status")?["pools"][0]["registered"], yes));
    lab.record_steps()?;
    lab.untouched(&[held, free], || {
        let writes = lab.slice_writes()?;
        ensure!(writes > 0, "the API server has counted no write at all");
        for command in ["restart pcie-dra", "kill --signal=KILL pcie-dra", "restart pcie-agent"] {
            lab.sh(&format!("systemctl {command}"))?;
            wait::until(|| lab.sh("systemctl is-active pcie-dra"))?;
            registered(true)?;
        }
        equal(lab.slice_writes()?, writes)?;

        // A kubelet that starts wipes its node's slices.
        let old = lab.slices()?[0]["metadata"]["uid"].clone();
        lab.sh("systemctl restart kubelet")?;
        wait::until(|| {
            ensure!(lab.slices()?.iter().any(|slice| slice["metadata"]["uid"] != old), "no new slice");
            Ok(())
        })?;
        lab.await_published(&[held, free])?;

        daemon::stop(&lab.directory, "kube-apiserver")?;
        let outage = registered(false).and_then(|()| {
            lab.sh("systemctl restart pcie-dra")?;
            mentions(&lab.ctl("who steady")?, &[held])
        });
        lab.start_api_server()?;
        outage?;
        registered(true)
    })?;
    running.undisturbed()?;
    equal(lab.steps(held)?.len(), 0)?;
    equal(lab.claim_address("later", free)?.running()?.device()?, free)
}

pub(super) fn p2_dra_after_a_reboot_a_pod_waits_for_a_late_driver_and_gets_the_same_unit(
    lab: &Lab,
) -> Result<()> {
    lab.spoil()?;
    let address = &vf(0, 1);
    lab.publish(&(vf_pool(2) + DRA + &hooks()), &[&vf(0, 0), address])?;
    let before = lab.claim_address("same", address)?.running()?;
    let old_group = lab.group(address)?;
    // For the kubelet's and containerd's files.
    lab.sh("sync")?;

    // Neither the gate nor the driver is enabled. The delay counts from the kubelet's first try.
    lab.power_cycle(&Machine { shifted_groups: true, ..Machine::default() })?;
    before.pod.await_event("is not registered")?;
    sleep(Duration::from_secs(30));
    equal(lab.try_sh("systemctl is-active pcie-gate pcie-dra")?.stdout, "inactive\ninactive\n")?;
    equal(before.pod.log()?.matches("boot_id").count(), 1)?;
    lab.sh("systemctl start pcie-dra")?;

    let (again, group) = (before.pod.running()?, lab.group(address)?);
    ensure!(again.report.boot_id != before.report.boot_id && group != old_group, "this is the old boot");
    equal(again.device()?, address)?;
    equal(&again.report.nodes, &[&*group, "vfio"])?;
    let steps = lab.steps(address)?;
    let prepared = steps.iter().filter(|step| step.time < again.report.started).map(|step| &step.what);
    equal(prepared.collect::<Vec<_>>(), [&format!("prepare {}", again.pod.uid)])
}
