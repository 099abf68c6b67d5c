//! Real clients, in unprivileged pods.

use anyhow::Result;
use serde_json::json;

use super::holders::await_holder;
use super::rules::{GPU, VF, pool, vf_pool};
use crate::expect::{equal, mentions};
use crate::lab::Lab;
use crate::machine::{CARDS, vf};
use crate::pod::{TOOL, manifest};

/// Runs a shell command to its end in a pod with one unit, and returns its log.
pub(super) fn run_client(lab: &Lab, resource: &str, script: &str) -> Result<String> {
    let mut pod = manifest(&resource.replace("example.com/", "client-"), &[(resource, 1)]);
    pod["spec"]["restartPolicy"] = "Never".into();
    let container = &mut pod["spec"]["containers"][0];
    container["command"] = json!(["sh", "-c", script]);
    // Memory that is mapped for DMA counts as locked.
    container["securityContext"]["capabilities"]["add"] = json!(["IPC_LOCK"]);
    let pod = lab.submit(&pod)?;
    pod.await_phase("Succeeded")?;
    pod.log()
}

pub(super) fn a_pod_that_is_not_root_gets_units_of_two_pools(lab: &Lab) -> Result<()> {
    let owner = "owner = \"1000:1000\"\n";
    let config = vf_pool(1) + owner + &pool(GPU, &CARDS) + owner + "inject = \"paths\"\n";
    lab.offer(&config, &[(VF, 1), (GPU, 2)])?;
    let mut pod = manifest("user", &[(VF, 1), (GPU, 2)]);
    pod["spec"]["securityContext"] = json!({ "runAsUser": 1000, "runAsGroup": 1000 });
    let report = lab.submit(&pod)?.running()?.report;
    equal(report.uid, 1000)?;
    equal(&report.opened, &[&vf(0, 0), CARDS[0], CARDS[1]])?;
    equal(&report.dma, &CARDS)?;
    let mut listed: Vec<_> = report.variables["PCI_RESOURCE_EXAMPLE_COM_GPU"].split(',').collect();
    listed.sort_unstable();
    equal(listed, CARDS)
}

/// containerd's `device_ownership_from_security_context` is off here, as by default.
pub(super) fn cdi_gives_a_node_with_no_owner_to_the_containers_user(lab: &Lab) -> Result<()> {
    lab.offer(&pool(GPU, &CARDS[..1]), &[(GPU, 1)])?;
    let mut pod = manifest("user", &[(GPU, 1)]);
    pod["spec"]["securityContext"] = json!({ "runAsUser": 1234, "runAsGroup": 5678 });
    let running = lab.submit(&pod)?.running()?;
    equal(&running.report.dma, &CARDS[..1])?;
    let node = format!("/proc/{}/root/dev/vfio/{}", running.pid, lab.group(CARDS[0])?);
    equal(lab.sh(&format!("stat -c '%u:%g %a' {node}"))?, "1234:5678 660")
}

pub(super) fn a_host_driver_vf_stays_listed_while_its_netdev_is_in_a_pod(lab: &Lab) -> Result<()> {
    let (address, network) = (vf(0, 0), "/etc/cni/net.d/05-vf.conflist");
    lab.offer(&(vf_pool(1) + "driver = \"host\"\n"), &[(VF, 1)])?;
    equal(lab.driver(&address)?, "igbvf")?;

    let ipam = json!({ "type": "static", "addresses": [{ "address": "192.0.2.9/24" }] });
    let plugin = json!({ "type": "host-device", "pciBusID": address, "ipam": ipam });
    lab.defer(&format!("rm {network}"))?;
    lab.write(network, &json!({ "cniVersion": "1.0.0", "name": "vf", "plugins": [plugin] }).to_string())?;
    let mut pod = manifest("netdev", &[(VF, 1)]);
    pod["spec"]["hostNetwork"] = false.into();
    pod["spec"]["containers"][0]["command"] = json!([TOOL, "idle"]);
    let running = lab.submit(&pod)?.running()?;
    mentions(&lab.sh(&format!("nsenter -n -t {} ip -details link", running.pid))?, &[&address])?;

    lab.sh("systemctl restart pcie-agent")?;
    equal(&lab.await_state(&address, "leased")?["healthy"], true)?;
    await_holder(lab, &address, &json!({ "pod": "netdev" }))?;
    lab.await_allocatable(VF, 1)?;
    running.pod.delete()?;
    lab.await_state(&address, "free").map(drop)
}
