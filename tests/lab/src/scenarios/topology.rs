//! NUMA nodes and bridges.

use anyhow::{Result, ensure};
use serde_json::json;

use super::rules::{GPU, VF, pool, sriov};
use crate::expect::equal;
use crate::lab::Lab;
use crate::machine::{CARDS, NICS, ON_NODE_0, ON_NODE_1, ON_NODE_1_SWITCH};
use crate::pod::{TOOL, container, manifest};

const PLACED: [&str; 4] = [ON_NODE_0, ON_NODE_1, ON_NODE_1_SWITCH[0], ON_NODE_1_SWITCH[1]];

pub(super) fn pods_run_under_single_numa_node_with_and_without_a_known_node(lab: &Lab) -> Result<()> {
    let unplaced = "example.com/unplaced";
    equal([lab.attribute(ON_NODE_1, "numa_node")?, lab.attribute(CARDS[0], "numa_node")?], ["1", "-1"])?;
    lab.defer("systemctl unset-environment KUBELET_ARGS; systemctl restart kubelet")?;
    lab.sh("systemctl set-environment KUBELET_ARGS=--topology-manager-policy=single-numa-node
            systemctl restart kubelet")?;
    lab.offer(&(pool(GPU, &PLACED[..2]) + &pool(unplaced, &CARDS[..1])), &[(GPU, 2), (unplaced, 1)])?;

    // Only a kubelet that was told the nodes can see that these two are apart.
    let straddling = lab.submit(&manifest("straddling", &[(GPU, 2)]))?;
    equal(&straddling.await_phase("Failed")?["reason"], "TopologyAffinityError")?;
    let pods =
        [lab.submit(&manifest("placed", &[(GPU, 1)]))?, lab.submit(&manifest("unplaced", &[(unplaced, 1)]))?];
    pods.into_iter().try_for_each(|pod| equal(pod.running()?.report.dma.len(), 1))
}

pub(super) fn a_request_stays_on_one_numa_node_and_under_the_nearest_bridge(lab: &Lab) -> Result<()> {
    let vfs = format!("[[pool]]\nname = {VF:?}\nmatch = {{ parent = {NICS:?} }}\n");
    lab.offer(&(pool(GPU, &PLACED) + &sriov(0, 3) + &sriov(1, 3) + &vfs), &[(GPU, 4), (VF, 6)])?;

    // The kubelet must include the init container's units in the main container's.
    let mut pod = manifest("near", &[(GPU, 3), (VF, 3)]);
    pod["spec"]["initContainers"] = json!([container("init", &[TOOL, "touch"], &[(GPU, 2), (VF, 1)])]);
    let running = lab.submit(&pod)?.running()?;
    let (vfs, cards) = running.report.opened.split_at(3);
    equal(cards, &PLACED[1..])?;
    let bus = |address: &str| address[..7].to_owned();
    ensure!(vfs.iter().all(|vf| bus(vf) == bus(&vfs[0])), "{vfs:?} are of two PFs");

    let log = lab.sh(&format!("cut -d' ' -f4- /var/log/pods/*_{}/init/0.log", running.pod.uid))?;
    let init: pcie_lab::Report = serde_json::from_str(&log)?;
    equal(&init.opened[1..], ON_NODE_1_SWITCH)?;
    ensure!(vfs.contains(&init.opened[0]), "{vfs:?} leave out the init container's {}", init.opened[0]);
    Ok(())
}
