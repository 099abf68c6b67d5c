//! No change needs a drain.

use anyhow::{Result, ensure};
use serde_json::json;

use super::rules::{GPU, VF, pool, sriov, vf_pool};
use crate::expect::{equal, mentions};
use crate::lab::Lab;
use crate::machine::{CARDS, NICS, vf};
use crate::product::CONFIG;

pub(super) fn p7_pools_change_and_the_rpm_upgrades_around_a_running_pod(lab: &Lab) -> Result<()> {
    let (held, free) = (vf(0, 0), vf(0, 1));
    let steady = sriov(0, 2) + &pool(VF, &[&held]);
    lab.offer(&(steady.clone() + &sriov(1, 1)), &[(VF, 1)])?;
    let running = lab.run_pod("steady", VF)?;

    lab.untouched(&[&held], || {
        let (old, new) = ("example.com/old", "example.com/new");
        let resized = steady.clone() + &sriov(1, 2);
        lab.offer(&(resized.clone() + &pool(old, &[&free, CARDS[0]])), &[(old, 2)])?;
        equal(lab.attribute(NICS[1], "sriov_numvfs")?, "2")?;
        // One unit goes with the renamed pool, and the other moves to a third.
        let renamed = resized + &pool(new, &[&free]) + &pool(GPU, &CARDS[..1]);
        lab.untouched(&[&free, CARDS[0]], || lab.offer(&renamed, &[(old, 0), (new, 1), (GPU, 1)]))?;

        let pids = || lab.sh("systemctl show --value --property=MainPID pcie-agent pcie-shim");
        let before = pids()?;
        lab.sh("rpm --upgrade --force --nodeps /lab/rpm/2/*.rpm")?;
        let after = pids()?;
        ensure!(
            after.split_whitespace().all(|pid| pid != "0" && !before.contains(pid)),
            "no restart: {after}"
        );
        equal(lab.sh(&format!("cat {CONFIG}"))?, renamed.trim_end())?;
        equal(&lab.ctl("who steady")?[0]["device_id"], &*held)
    })?;
    running.undisturbed()
}

pub(super) fn p7_a_change_to_a_held_unit_waits_for_its_pod_and_can_be_cancelled(lab: &Lab) -> Result<()> {
    lab.offer(&vf_pool(2), &[(VF, 2)])?;
    let running = lab.run_pod("tenant", VF)?;
    let waits = |config: &str| {
        lab.write(CONFIG, config)?;
        lab.ctl_exits(5, "apply --timeout 1s")?;
        lab.await_allocatable(VF, 0)?;
        mentions(&lab.ctl("status")?["pending"], &["default/tenant"])
    };
    lab.untouched(&[running.device()?], || {
        waits(&vf_pool(3))?;
        lab.offer(&vf_pool(2), &[(VF, 2)])?;
        equal(&lab.ctl("status")?["pending"], &json!([]))?;
        waits(&vf_pool(3).replace(VF, "example.com/renamed"))
    })?;
    running.undisturbed()?;

    running.pod.delete()?;
    lab.await_allocatable("example.com/renamed", 3)
}
