//! The main job: from a config to a pod with an open device.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use serde_json::Value;

use super::rules::{GPU, VF, pool, sriov};
use crate::expect::{equal, list, mentions};
use crate::lab::Lab;
use crate::machine::{AUDIO, BRIDGE, BRIDGED_NICS, CARDS, NIC_NAMES, vf};
use crate::pod::manifest;
use crate::product::CONFIG;

pub(super) fn a_scheduled_pod_opens_its_vf_and_sees_no_other_group(lab: &Lab) -> Result<()> {
    let nic = NIC_NAMES[0];
    let events = lab.uevents()?.len();
    let config = sriov(0, 7) + "vf = { mac = \"stable\", vlan = 100 }\n";
    lab.offer(&format!("{config}[[pool]]\nname = {VF:?}\nmatch = {{ parent = {nic:?} }}\n"), &[(VF, 7)])?;
    ensure!(!lab.uevents()?[events..].contains("unbind"), "the VFs met their host driver on the way to VFIO");

    let link: Value = serde_json::from_str(&lab.sh(&format!("ip -json link show {nic}"))?)?;
    let settings = list(&link[0]["vfinfo_list"]);
    equal(settings.iter().map(|vf| vf["address"].to_string()).collect::<BTreeSet<_>>().len(), 7)?;
    settings.iter().try_for_each(|vf| equal(&vf["vlan_list"][0]["vlan"], 100))?;

    let running = lab.run_pod("dpdk", VF)?;
    let address = running.device()?;
    equal(&running.report.nodes, &[&*lab.group(address)?, "vfio"])?;
    equal(&running.report.variables["PCI_RESOURCE_EXAMPLE_COM_VF"], address)?;

    let idle = vf(0, usize::from(address == vf(0, 0)));
    let probe = lab.ctl(&format!("probe {idle}"))?;
    equal(probe["probe"]["iommu_group"].to_string(), lab.group(&idle)?)?;
    ensure!(probe["probe"]["dma_bytes"].as_u64() > Some(0), "no DMA was mapped: {probe}");
    lab.record_steps()?;
    lab.ctl(&format!("reset {idle}"))?;
    mentions(&lab.ctl_exits(3, &format!("reset {address}"))?, &["dpdk"])?;
    equal((lab.steps(&idle)?.len(), lab.steps(address)?.len()), (1, 0))
}

pub(super) fn p5_a_card_moves_whole_does_dma_and_gets_its_drivers_back(lab: &Lab) -> Result<()> {
    let before = lab.hardware()?;
    equal(lab.driver(AUDIO[0])?, "snd_hda_intel")?;
    lab.untouched(&[CARDS[1], AUDIO[1]], || lab.offer(&pool(GPU, &CARDS[..1]), &[(GPU, 1)]))?;
    equal([lab.driver(CARDS[0])?, lab.driver(AUDIO[0])?], ["vfio-pci"; 2])?;

    let running = lab.run_pod("gpu", GPU)?;
    equal(&running.report.dma, &[CARDS[0]])?;
    running.pod.delete()?;

    lab.configure("")?;
    equal(lab.hardware()?, before)
}

pub(super) fn devices_that_share_a_group_are_one_unit(lab: &Lab) -> Result<()> {
    let name = "example.com/legacy";
    lab.untouched(&[BRIDGE], || lab.offer(&pool(name, &BRIDGED_NICS), &[(name, 1)]))?;
    let first = lab.run_pod("first", name)?;
    equal(first.device()?, BRIDGED_NICS[0])?;
    equal(&lab.ctl("who first")?[0]["addresses"], &Value::from(BRIDGED_NICS.to_vec()))?;
    lab.submit(&manifest("second", &[(name, 1)]))?.await_event(&format!("Insufficient {name}"))
}

pub(super) fn a_broken_config_leaves_the_running_one_in_force(lab: &Lab) -> Result<()> {
    let good = pool(GPU, &CARDS[..1]);
    lab.configure(&good)?;
    lab.untouched(&[CARDS[0], AUDIO[0]], || {
        lab.write(CONFIG, &format!("{good}rest = \"never\"\n"))?;
        mentions(&lab.ctl_exits(2, "apply")?, &[&format!("{CONFIG}:4"), "reset"])?;
        lab.sh("systemctl restart pcie-agent")?;
        let status = lab.ctl("status")?;
        equal(&status["pools"][0]["free"], 1)?;
        mentions(&status["problems"], &[CONFIG, "rest"])
    })?;

    lab.write(CONFIG, &pool(GPU, &CARDS))?;
    lab.sh("systemctl reload pcie-agent")?;
    lab.await_allocatable(GPU, 2)
}
