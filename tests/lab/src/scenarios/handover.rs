//! What happens to a unit between one holder and the next.

use anyhow::{Result, ensure};
use serde_json::json;

use super::rules::{VF, hooks, pool, sriov, vf_pool};
use crate::expect::equal;
use crate::lab::Lab;
use crate::machine::vf;
use crate::pod::{Running, TOOL, container, manifest};
use crate::wait;

/// Checks the steps since the last call, and that all came before `next` started.
fn steps_before(lab: &Lab, next: &Running<'_>, first: &[&str]) -> Result<()> {
    let steps = lab.steps(next.device()?)?;
    let prepare = format!("prepare {}", next.pod.uid);
    equal(steps.iter().map(|step| &*step.what).collect::<Vec<_>>(), [first, &["reset", &prepare]].concat())?;
    ensure!(steps.iter().all(|step| step.time < next.report.started), "it started before {steps:?}");
    lab.record_steps()
}

fn one_vf_with_hooks(lab: &Lab) -> Result<()> {
    lab.record_steps()?;
    lab.offer(&(vf_pool(1) + &hooks()), &[(VF, 1)])
}

pub(super) fn p3_release_one_reset_and_prepare_come_between_two_pods(lab: &Lab) -> Result<()> {
    one_vf_with_hooks(lab)?;
    let first = lab.run_pod("first", VF)?;
    steps_before(lab, &first, &[])?;

    // A forced deletion lets the kubelet hand the unit on while the old container still runs.
    let second = lab.submit(&manifest("second", &[(VF, 1)]))?;
    lab.kubectl(&["delete", "pod", "first", "--force"])?;
    let second = second.running()?;
    steps_before(lab, &second, &[&format!("release {}", first.pod.uid)])?;

    lab.defer("systemctl kill --signal=CONT pcie-agent")?;
    lab.sh("systemctl kill --signal=STOP pcie-agent")?;
    second.pod.delete()?;
    let third = lab.submit(&manifest("third", &[(VF, 1)]))?;
    lab.sh("systemctl kill --signal=KILL pcie-agent")?;
    steps_before(lab, &third.running()?, &[&format!("release {}", second.pod.uid)])
}

pub(super) fn p3_an_init_container_or_a_restart_costs_no_reset(lab: &Lab) -> Result<()> {
    one_vf_with_hooks(lab)?;
    let mut pod = manifest("staged", &[(VF, 1)]);
    pod["spec"]["initContainers"] = json!([container("init", &[TOOL, "touch"], &[(VF, 1)])]);
    let running = lab.submit(&pod)?.running()?;
    steps_before(lab, &running, &[])?;

    lab.sh(&format!("kill -KILL {}", running.pid))?;
    wait::until(|| equal(&running.pod.status()?["containerStatuses"][0]["restartCount"], 1))?;
    equal(lab.steps(running.pod.running()?.device()?)?.len(), 0)
}

pub(super) fn p3_a_finished_pod_that_is_kept_gives_its_unit_up(lab: &Lab) -> Result<()> {
    one_vf_with_hooks(lab)?;
    let mut job = manifest("job", &[(VF, 1)]);
    job["spec"]["containers"][0]["command"] = json!([TOOL, "touch"]);
    job["spec"]["restartPolicy"] = "Never".into();
    let job = lab.submit(&job)?;
    job.await_phase("Succeeded")?;
    let earlier = ["reset", &format!("prepare {}", job.uid), &format!("release {}", job.uid)];
    steps_before(lab, &lab.run_pod("next", VF)?, &earlier)
}

pub(super) fn a_hook_that_fails_or_hangs_keeps_the_container_from_starting(lab: &Lab) -> Result<()> {
    let (fails, hangs) = ("example.com/fails", "example.com/hangs");
    let config = sriov(0, 2)
        + &pool(fails, &[&vf(0, 0)])
        + "prepare = [\"/bin/sh\", \"-c\", \"echo no firmware $((6 * 7)) >&2; exit 1\"]\n"
        + &pool(hangs, &[&vf(0, 1)])
        + "prepare = [\"/bin/sleep\", \"infinity\"]\nhook_timeout = \"2s\"\n";
    lab.offer(&config, &[(fails, 1), (hangs, 1)])?;
    let pods =
        [lab.submit(&manifest("fails", &[(fails, 1)]))?, lab.submit(&manifest("hangs", &[(hangs, 1)]))?];
    for (pod, reason) in pods.iter().zip(["no firmware 42", "2s"]) {
        pod.await_event(reason)?;
        ensure!(pod.log().is_err(), "the container of {} has run", pod.name);
    }
    Ok(())
}
