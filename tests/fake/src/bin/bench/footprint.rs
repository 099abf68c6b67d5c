//! Memory and CPU: at rest, and over many pods.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};

use crate::meter::{bytes_written, cpu_time, resident_mib};
use crate::rig::{ONE_POOL, POOL, Rig, VFS};
use crate::sandbox::Sandbox;
use crate::table::Table;

/// Long enough to hold every periodic task of both daemons. The rarest is the full scan, every 155 s.
const IDLE: Duration = Duration::from_secs(160);
const CYCLES_VARIABLE: &str = "PCIE_BENCH_CYCLES";
const CYCLES: usize = 100_000;
const PODS_AT_ONCE: usize = 32;

pub(crate) fn idle(sandbox: &Sandbox, table: &mut Table) -> Result<()> {
    let rig = Rig::new(sandbox, VFS, ONE_POOL)?;
    let daemons = rig.ours()?;
    for pod in rig.lease(&rig.kubelet.healthy(POOL)[..VFS / 2])? {
        rig.kernel.open_group(rig.kernel.spawn_in_pod(&pod.uid), rig.kernel.group(&pod.ids[0]))?;
    }
    std::thread::sleep(Duration::from_secs(15));
    // A write to a page that is dirty already is not counted.
    nix::unistd::syncfs(std::fs::File::open(&rig.state)?)?;
    let (cpu, written) = (cpu_time(&daemons)?, bytes_written(&daemons)?);
    std::thread::sleep(IDLE);
    let share = (cpu_time(&daemons)? - cpu).div_duration_f64(IDLE) * 100.0;
    let written = bytes_written(&daemons)? - written;
    table.row("idle CPU, half leased", &format!("{share:.3} % of a core"), "", "0.2 %", share < 0.2);
    table.row("idle disk writes, half leased", &format!("{written} bytes"), "", "none", written == 0.0);
    Ok(())
}

/// Each cycle is a pod of its own: Allocate, PreStart, deletion, release and reset.
pub(crate) fn cycles(sandbox: &Sandbox, table: &mut Table) -> Result<()> {
    let cycles = std::env::var(CYCLES_VARIABLE).map_or(Ok(CYCLES), |count| count.parse())?;
    let rig = Rig::new(sandbox, VFS, ONE_POOL)?;
    let daemons = rig.ours()?;
    let (ids, began) = (rig.kubelet.healthy(POOL), Instant::now());
    let mut resident = Vec::new();
    for tenth in 0..10 {
        let numbers: Vec<_> = (cycles * tenth / 10..cycles * (tenth + 1) / 10).collect();
        for batch in numbers.chunks(PODS_AT_ONCE) {
            let admit =
                |number: &usize| rig.kubelet.admit(&format!("pod-{number}"), POOL, &[&ids[number % VFS]]);
            let pods = batch.iter().map(admit).collect::<Result<Vec<_>, _>>()?;
            std::thread::scope(|scope| {
                let starts: Vec<_> =
                    pods.iter().map(|pod| scope.spawn(|| rig.kubelet.prestart(pod))).collect();
                starts
                    .into_iter()
                    .try_for_each(|start| anyhow::Ok(start.join().map_err(|_| anyhow!("a panic"))??))
            })?;
            pods.iter().for_each(|pod| rig.kubelet.delete(pod));
        }
        rig.release(&[]);
        resident.push(resident_mib(&daemons)?);
        eprintln!(
            "{} cycles, {:.0?}: {:.1} MiB",
            cycles * (tenth + 1) / 10,
            began.elapsed(),
            resident[tenth]
        );
    }
    let (early, last) = (resident[1], resident[9]);
    let against = format!("{:.2} × that after a fifth ({early:.1} MiB)", last / early);
    let what = format!("agent and shim resident, after {cycles} pods");
    table.memory(&what, last, &against, 22.0);
    Ok(())
}
