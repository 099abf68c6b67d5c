//! Any party may stop at any moment.

use anyhow::{Context, Result, ensure};

use super::rules::{VF, pool, vf_pool};
use crate::expect::mentions;
use crate::lab::Lab;
use crate::machine::{HOTPLUG, vf};
use crate::pod::manifest;

pub(super) fn p1_restarting_or_killing_any_party_disturbs_no_pod(lab: &Lab) -> Result<()> {
    lab.offer(&vf_pool(2), &[(VF, 2)])?;
    let running = lab.run_pod("steady", VF)?;
    let held = running.device()?;
    let spare = vf(0, usize::from(held == vf(0, 0)));
    lab.defer(&format!("agentctl uncordon {spare}"))?;
    lab.record_steps()?;

    let mut disruptions = Vec::new();
    for unit in ["pcie-agent", "pcie-shim", "kubelet"] {
        disruptions.push(format!("systemctl restart {unit}"));
        disruptions.push(format!("systemctl kill --signal=KILL {unit}"));
    }
    disruptions.push("find /var/lib/kubelet/device-plugins -type s ! -name kubelet.sock -delete".to_owned());
    lab.untouched(&[held, &spare], || {
        // The node's old count proves nothing, so each round has a change reach the scheduler.
        let changes = [("cordon", 1), ("uncordon", 2)].into_iter().cycle();
        for (disruption, (command, count)) in disruptions.iter().zip(changes) {
            lab.sh(disruption)?;
            lab.await_agent()?;
            lab.try_sh(&format!("agentctl {command} {spare}"))?;
            let recovered = lab.await_allocatable(VF, count).and_then(|()| running.undisturbed());
            recovered.with_context(|| format!("after `{disruption}`"))?;
        }
        Ok(())
    })?;
    let steps = lab.steps(held)?;
    ensure!(steps.is_empty(), "the held VF was reset: {steps:?}");
    Ok(())
}

pub(super) fn pods_created_while_the_agent_restarts_all_start(lab: &Lab) -> Result<()> {
    lab.offer(&vf_pool(3), &[(VF, 3)])?;
    let mut pods = Vec::new();
    for command in ["kill --signal=KILL", "restart --no-block", "reload-or-restart --no-block"] {
        lab.sh(&format!("systemctl {command} pcie-agent"))?;
        pods.push(lab.submit(&manifest(&format!("pod-{}", pods.len()), &[(VF, 1)]))?);
    }
    pods.into_iter().try_for_each(|pod| pod.running()?.device().map(drop))
}

pub(super) fn an_empty_pool_rejects_a_pod_that_skips_the_scheduler(lab: &Lab) -> Result<()> {
    let name = "example.com/absent";
    lab.offer(&pool(name, &[HOTPLUG]), &[(name, 0)])?;
    let mut bound = manifest("bound", &[(name, 1)]);
    bound["spec"]["nodeName"] = crate::cluster::NODE.into();
    let pod = lab.submit(&bound)?;
    mentions(&pod.await_phase("Failed")?["message"], &[name])?;
    ensure!(pod.log().is_err(), "its container has run");
    Ok(())
}
