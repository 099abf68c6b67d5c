//! What the scheduler and the kubelet are told of the units.

use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};

use super::claims::{DRA, addresses};
use super::rules::{GPU, VF, pool, sriov};
use crate::expect::{equal, mentions};
use crate::lab::Lab;
use crate::machine::{CARDS, HOTPLUG, NICS};
use crate::{monitor, wait};

/// The NVMe controller that has 120 VFs.
const MANY: &str = "0000:07:00.0";

pub(super) fn p6_dra_a_pulled_or_cordoned_unit_leaves_its_slice(lab: &Lab) -> Result<()> {
    lab.publish(&(pool(GPU, &[CARDS[0], HOTPLUG]) + DRA), &[CARDS[0]])?;
    let pull = || monitor::execute("device_del", &json!({ "id": "claimable" }));
    wait::until(|| {
        monitor::execute("device_add", &json!({ "driver": "edu", "bus": "spare", "id": "claimable" }))
    })?;
    let plugged = lab.await_published(&[CARDS[0], HOTPLUG]);
    wait::until(pull)?;
    plugged?;
    lab.await_published(&[CARDS[0]])?;

    lab.defer(&format!("agentctl uncordon {}", CARDS[0]))?;
    lab.try_sh(&format!("agentctl cordon {}", CARDS[0]))?;
    lab.await_state(CARDS[0], "cordoned")?;
    lab.await_published(&[])?;
    lab.ctl(&format!("uncordon {}", CARDS[0]))?;
    lab.await_published(&[CARDS[0]])
}

pub(super) fn dra_health_reaches_the_kubelet(lab: &Lab) -> Result<()> {
    lab.defer("systemctl unset-environment KUBELET_ARGS; systemctl restart kubelet")?;
    lab.sh("systemctl set-environment KUBELET_ARGS=--feature-gates=ResourceHealthStatus=true
            systemctl restart kubelet")?;
    lab.publish(&(pool(GPU, &CARDS[..1]) + DRA), &CARDS[..1])?;
    let health = |expected: &str| {
        wait::until(|| {
            mentions(&lab.sh("cat /var/lib/kubelet/dra_health_state")?, &["pci-0000-03-00-0", expected])
        })
    };
    health(r#""Healthy""#)?;
    lab.defer(&format!("agentctl uncordon {}", CARDS[0]))?;
    lab.try_sh(&format!("agentctl cordon {}", CARDS[0]))?;
    health(r#""Unhealthy""#)
}

pub(super) fn dra_134_units_span_two_slices_and_an_idle_node_writes_nothing(lab: &Lab) -> Result<()> {
    lab.start_dra()?;
    let parents = [NICS[0], NICS[1], MANY];
    let many = format!("[[sriov]]\nmatch = {{ address = {MANY:?} }}\nvfs = 120\n");
    let all = format!("[[pool]]\nname = {VF:?}\nmatch = {{ parent = {parents:?} }}\n{DRA}");
    lab.configure(&(sriov(0, 7) + &sriov(1, 7) + &many + &all))?;
    let slices = wait::until(|| {
        let slices = lab.slices()?;
        equal(slices.iter().map(|slice| addresses(slice).count()).collect::<Vec<_>>(), [128, 6])?;
        Ok(slices)
    })?;
    let pools: Vec<&Value> = slices.iter().map(|slice| &slice["spec"]["pool"]).collect();
    equal(pools[0], pools[1])?;
    equal(&pools[0]["resourceSliceCount"], 2)?;
    let mut units = lab.published()?;
    units.dedup();
    equal(units.len(), 134)?;

    // The scheduler takes a device only from a pool that it finds whole.
    let last = &units[133];
    equal(lab.claim_address("last", last)?.running()?.device()?, last)?;

    // Longer than every timer of the driver's, the renewal of its watches included.
    let writes = lab.slice_writes()?;
    sleep(Duration::from_secs(80));
    equal(lab.slice_writes()?, writes)
}
