//! `who` and `history` know every holder, however it came.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::rules::{GPU, VF, pool, vf_pool};
use crate::expect::{equal, list, mentions};
use crate::lab::Lab;
use crate::machine::{AUDIO, CARDS};
use crate::pod::{TOOL, manifest};
use crate::wait;

/// Waits until `who` gives one holder for a pod or a device, with all of these fields.
pub(super) fn await_holder(lab: &Lab, subject: &str, fields: &Value) -> Result<()> {
    wait::until(|| {
        let holders = lab.ctl(&format!("who {subject}"))?;
        equal(list(&holders).len(), 1)?;
        let mut fields = fields.as_object().into_iter().flatten();
        ensure!(fields.all(|(key, value)| holders[0][key] == *value), "who {subject} gives {holders}");
        Ok(())
    })
}

pub(super) fn who_names_a_pod_with_or_without_the_kubelet_and_history_keeps_it(lab: &Lab) -> Result<()> {
    lab.offer(&pool(GPU, &CARDS[..1]), &[(GPU, 1)])?;
    let pod = lab.run_pod("trainer", GPU)?.pod;
    let holder = json!({
        "resource": GPU, "device_id": CARDS[0], "addresses": [CARDS[0], AUDIO[0]],
        "namespace": "default", "pod": "trainer", "pod_uid": pod.uid, "container": "main",
    });
    for subject in ["trainer", "default/trainer", &pod.uid, CARDS[0], AUDIO[0]] {
        await_holder(lab, subject, &holder)?;
    }
    lab.sh("systemctl stop kubelet; systemctl restart pcie-agent pcie-shim")?;
    await_holder(lab, "trainer", &holder)?;

    lab.sh("systemctl start kubelet")?;
    pod.delete()?;
    lab.await_state(CARDS[0], "free")?;
    equal(lab.ctl("who")?, json!([]))?;
    let past = lab.ctl(&format!("history {}", pod.uid))?;
    equal([&past[0]["holder"]["pod"], &past[0]["holder"]["device_id"]], ["trainer", CARDS[0]])?;
    ensure!(past[0]["until"].is_string(), "the tenure has no end: {past}");
    Ok(())
}

pub(super) fn who_finds_a_static_pod_and_one_allocated_while_the_agent_was_down(lab: &Lab) -> Result<()> {
    lab.offer(&vf_pool(2), &[(VF, 2)])?;
    lab.sh("systemctl stop pcie-agent")?;
    let unseen = lab.submit(&manifest("unseen", &[(VF, 1)]))?;
    let checkpoint = "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint";
    wait::until(|| lab.sh(&format!("grep -q {} {checkpoint}", unseen.uid)))?;
    lab.sh("systemctl start pcie-agent")?;

    let file = "/etc/kubernetes/manifests/static.json";
    lab.defer(&format!("rm {file}"))?;
    lab.write(file, &manifest("static", &[(VF, 1)]).to_string())?;
    let unseen = unseen.running()?;
    await_holder(lab, unseen.device()?, &json!({ "pod": "unseen", "pod_uid": unseen.pod.uid }))?;
    await_holder(lab, "static-lab", &json!({ "resource": VF, "container": "main", "state": "prepared" }))
}

pub(super) fn a_host_process_makes_its_unit_unallocatable_until_it_closes(lab: &Lab) -> Result<()> {
    lab.offer(&pool(GPU, &CARDS), &[(GPU, 2)])?;
    let pid = lab.background("vm", &format!("{TOOL} hold {}", CARDS[0]))?;
    await_holder(lab, CARDS[0], &json!({ "pid": pid }))?;
    mentions(&lab.ctl("who")?[0]["command"], &["pcie-lab-guest"])?;
    lab.await_allocatable(GPU, 1)?;
    lab.sh("systemctl stop vm")?;
    lab.await_allocatable(GPU, 2)
}
