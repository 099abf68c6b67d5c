//! How the CPU that the daemons use grows with the VFs and the pools.

use std::time::Duration;

use anyhow::Result;

use crate::meter::{Samples, cpu_time, resident_mib};
use crate::rig::Rig;
use crate::sandbox::Sandbox;
use crate::table::Table;

const PER_CARD: u16 = 100;
const STARTS: usize = 3;
const PODS: u32 = 20;
/// Long enough for the report that follows a pod's start.
const BETWEEN_PODS: Duration = Duration::from_millis(700);

struct Costs {
    first_list: Duration,
    pod: Duration,
    resident: f64,
}

fn measure(sandbox: &Sandbox, vfs: usize) -> Result<Costs> {
    let (rig, pools) = Rig::with_pools(sandbox, vfs, PER_CARD)?;
    let mut daemons = None;
    let first_lists = Samples::take(STARTS, || {
        daemons = None;
        pcie_fake::wait_until("the last shim to be gone", || {
            pools.iter().all(|pool| rig.kubelet.list(pool).is_none())
        });
        if rig.state.exists() {
            std::fs::remove_dir_all(&rig.state)?;
        }
        let daemons = daemons.insert(rig.spawn_ours()?);
        pools.iter().for_each(|pool| _ = rig.listed(pool, vfs / pools.len()));
        cpu_time(daemons)
    })?;
    let daemons = daemons.expect("they have been started");
    std::thread::sleep(Duration::from_secs(5));
    let before = cpu_time(&daemons)?;
    for (number, pool) in (0..PODS).zip(&pools) {
        rig.kubelet.prestart(&rig.kubelet.admit(
            &format!("pod-{number}"),
            pool,
            &rig.kubelet.healthy(pool)[..1],
        )?)?;
        std::thread::sleep(BETWEEN_PODS);
    }
    let pod = (cpu_time(&daemons)? - before) / PODS;
    Ok(Costs { first_list: first_lists.median(), pod, resident: resident_mib(&daemons)? })
}

pub(crate) fn tenfold(sandbox: &Sandbox, table: &mut Table) -> Result<()> {
    const SMALL: &str = "1,000 in 20";
    let (small, large) = (measure(sandbox, 1000)?, measure(sandbox, 10_000)?);
    table.ratio(
        "10,000 VFs in 200 pools: CPU to the first list",
        large.first_list,
        (SMALL, small.first_list),
        11.0,
    );
    table.ratio("10,000 VFs in 200 pools: CPU for one pod's start", large.pod, (SMALL, small.pod), 3.0);
    let against = format!("{:.2} × {SMALL} ({:.1} MiB)", large.resident / small.resident, small.resident);
    table.note("10,000 VFs in 200 pools: resident", &format!("{:.1} MiB", large.resident), &against);
    Ok(())
}
