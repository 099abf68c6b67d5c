//! How soon the agent notices what raises no event. Each figure is the worst of several.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::meter::Samples;
use crate::rig::{ONE_POOL, POOL, Rig, VFS};
use crate::sandbox::Sandbox;
use crate::table::Table;

fn until(mut done: impl FnMut() -> Result<bool>) -> Result<Duration> {
    let began = Instant::now();
    while !done()? {
        ensure!(began.elapsed() < Duration::from_secs(600), "it has not been noticed in ten minutes");
        std::thread::sleep(Duration::from_millis(50));
    }
    Ok(began.elapsed())
}

pub(crate) fn dead_and_ended(sandbox: &Sandbox, table: &mut Table) -> Result<()> {
    let rig = Rig::new(sandbox, VFS, ONE_POOL)?;
    let _daemons = rig.ours()?;
    let ids = rig.kubelet.healthy(POOL);
    let mut pods = rig.lease(&ids[..VFS / 2])?;
    // The shim asks often for a while after anything has happened.
    std::thread::sleep(Duration::from_secs(10));
    let releases = Samples::take(7, || {
        std::thread::sleep(Duration::from_millis(1300));
        let pod = pods.swap_remove(0);
        rig.kubelet.delete(&pod);
        until(|| Ok(rig.ask(&["show", &pod.ids[0], "-o", "json"])?.contains("\"state\": \"free\"")))
    })?;

    let dead = Vec::from_iter(ids.iter().step_by(16));
    dead.iter().for_each(|id| rig.kernel.set_dead(id, true));
    let noticed = until(|| Ok(rig.kubelet.healthy(POOL).len() == VFS - dead.len()))?;
    table.within("a dead VF is unhealthy", noticed, Duration::from_secs(30));
    table.within(
        "with 512 holders, an ended pod's unit is released",
        releases.percentile(99),
        Duration::from_secs(5),
    );
    Ok(())
}
