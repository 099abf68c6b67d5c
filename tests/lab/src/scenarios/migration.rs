//! Taking over from another device plugin.

use anyhow::{Result, ensure};
use serde_json::json;

use super::holders::await_holder;
use super::rules::VF;
use crate::expect::equal;
use crate::lab::Lab;
use crate::machine::{NIC_NAMES, NICS, vf};
use crate::pod::{TOOL, manifest};
use crate::witness::sysfs;

pub(super) fn a_pod_of_the_old_plugin_keeps_its_vf_through_a_migration(lab: &Lab) -> Result<()> {
    lab.spoiling_if_it_fails(|| {
        let (pf, vfs) = (sysfs(NICS[0]), [vf(0, 0), vf(0, 1)]);
        lab.sh(&format!("echo 0 >{pf}/sriov_drivers_autoprobe; echo 2 >{pf}/sriov_numvfs"))?;
        for vf in &vfs {
            lab.sh(&format!(
                "echo vfio-pci >{}/driver_override; echo {vf} >/sys/bus/pci/drivers_probe",
                sysfs(vf)
            ))?;
        }
        lab.untouched(&[&vfs[0], &vfs[1]], || migrate(lab, &vfs))?;

        lab.kubectl(&["delete", "pods", "--all", "--timeout=150s"])?;
        lab.configure("")?;
        equal(lab.driver(&vfs[0])?, "vfio-pci")?;
        lab.sh(&format!("echo 0 >{pf}/sriov_numvfs; echo 1 >{pf}/sriov_drivers_autoprobe")).map(drop)
    })
}

fn migrate(lab: &Lab, vfs: &[String]) -> Result<()> {
    lab.background("old-plugin", &format!("{TOOL} old-plugin {VF} {}", vfs.join(" ")))?;
    lab.await_allocatable(VF, 2)?;
    let old = lab.run_pod("old", VF)?;
    lab.record_steps()?;
    lab.sh("systemctl stop old-plugin; rm /var/lib/kubelet/device-plugins/old-plugin.sock")?;
    lab.await_allocatable(VF, 0)?;

    let selectors = json!({ "devices": ["10ca"], "drivers": ["vfio-pci"], "pfNames": [NIC_NAMES[0]] });
    let theirs = json!({ "resourceList": [{ "resourceName": "vf", "selectors": selectors }] });
    lab.write("/run/pcidp.json", &theirs.to_string())?;
    lab.offer(&lab.sh("agentctl import sriov-dp --prefix example.com /run/pcidp.json")?, &[(VF, 2)])?;
    await_holder(lab, old.device()?, &json!({ "pod": "old", "pod_uid": old.pod.uid }))?;

    ensure!(lab.run_pod("new", VF)?.device()? != old.device()?, "two pods have one VF");
    lab.submit(&manifest("extra", &[(VF, 1)]))?.await_event(&format!("Insufficient {VF}"))?;
    equal(lab.steps(old.device()?)?.len(), 0)?;
    old.undisturbed()
}
