//! From the last release to this build, and back.

use anyhow::{Context, Result};

use super::rules::{GPU, VF, hooks, pool, vf_pool};
use crate::expect::{equal, mentions};
use crate::lab::Lab;
use crate::machine::CARDS;
use crate::wait;

const MANUAL: &str = include_str!("../../../../docs/upgrading.md");

pub(super) fn p1_the_last_release_upgrades_under_a_pod_and_its_clients_work_with_this_agent(
    lab: &Lab,
) -> Result<()> {
    lab.sh("ls /lab/rpm/released").context("`make soak` builds the last release")?;
    lab.spoil()?;
    lab.uninstall()?;
    lab.sh("rm -r /var/lib/pcie-agent; rpm --install --nodeps /lab/rpm/released/*.rpm; systemctl enable --now pcie-agent pcie-shim
            mkdir -p /opt/old; cp /usr/bin/agentctl /usr/bin/pcie-shim /opt/old/")?;
    lab.offer(&(vf_pool(2) + &hooks() + &pool(GPU, &CARDS[..1])), &[(VF, 2), (GPU, 1)])?;
    let running = lab.run_pod("steady", VF)?;
    let (held, before) = (running.device()?, lab.ctl("who")?);
    let released = lab.ctl("status")?["version"].take();
    lab.record_steps()?;

    lab.untouched(&[held, CARDS[0]], || {
        lab.sh("rpm --upgrade --nodeps /lab/rpm/1/*.rpm")?;
        equal(&lab.ctl("status")?["version"], env!("CARGO_PKG_VERSION"))?;
        equal(&lab.ctl("who")?[0]["since"], &before[0]["since"])?;

        lab.write(
            "/etc/systemd/system/pcie-shim.service.d/old.conf",
            "[Service]\nExecStart=\nExecStart=/opt/old/pcie-shim\n",
        )?;
        lab.sh("systemctl daemon-reload; systemctl restart pcie-shim")?;
        // The kubelet rejects a pod while its plugin is away.
        wait::until(|| lab.ctl_exits(0, "check"))?;
        let served = lab.run_pod("by-the-old-shim", GPU)?;
        equal(&served.report.dma, &CARDS[..1])?;
        let old = "/opt/old/agentctl";
        mentions(
            &lab.sh(&format!("{old} apply; {old} who; {old} history; {old} check"))?,
            &["steady", "by-the-old-shim", "ok:"],
        )?;
        served.pod.delete()?;
        lab.await_state(CARDS[0], "free")?;
        lab.sh(&format!("{old} cordon {0}; {old} uncordon {0}; {old} probe {0}", CARDS[0]))?;

        let going_back = MANUAL
            .split("```sh\n")
            .last()
            .and_then(|rest| rest.split("```").next())
            .context("no commands")?;
        lab.sh(&format!(
            "cd /lab/rpm/released\n{}",
            going_back.replace("--oldpackage", "--oldpackage --nodeps")
        ))?;
        equal(&lab.ctl("status")?["version"], &released)?;
        equal(&lab.ctl("who")?[0]["pod_uid"], &*running.pod.uid)
    })?;
    equal(lab.steps(held)?.len(), 0)?;
    running.undisturbed()
}

pub(super) fn one_link_points_every_unit_at_another_kubelet_root(lab: &Lab) -> Result<()> {
    lab.spoil()?;
    lab.sh("systemctl stop kubelet; mkdir -p /data/kubelet; systemctl set-environment KUBELET_ARGS=--root-dir=/data/kubelet
            systemctl start kubelet")?;
    let advice = lab.ctl_exits(1, "doctor")?;
    let command =
        advice.split('`').find(|part| part.starts_with("ln ")).context("doctor names no command")?;
    lab.sh(&format!("{command}; systemctl restart pcie-shim"))?;
    lab.publish(&(vf_pool(1) + &pool(GPU, &CARDS[..1]) + super::claims::DRA), &CARDS[..1])?;
    lab.sh("systemctl restart pcie-dra")?;
    lab.claim_address("claimed", CARDS[0])?.running()?;
    lab.run_pod("plain", VF)?.pod.delete()?;
    lab.await_state(&crate::machine::vf(0, 0), "free")?;
    lab.ctl_exits(0, "check").map(drop)
}
