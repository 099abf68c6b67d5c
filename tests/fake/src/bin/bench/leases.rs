//! Starting a pod, and asking who has what.

use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::meter::Samples;
use crate::rig::{ONE_POOL, POOL, Rig, VFS};
use crate::sandbox::Sandbox;
use crate::table::{Table, time};

/// A unit is clean once it has had a holder and the reset that follows.
pub(crate) fn prestart(sandbox: &Sandbox, table: &mut Table) -> Result<()> {
    let rig = Rig::new(sandbox, VFS, ONE_POOL)?;
    let _daemons = rig.ours()?;
    let ids = &rig.kubelet.healthy(POOL)[..51];
    rig.release(&rig.lease(ids)?);
    let file = std::fs::File::create(rig.disk.path().join("fsync"))?;
    let (mut prestarts, mut fsyncs) = (Samples::default(), Samples::default());
    for (offset, id) in (0..).step_by(512).zip(ids) {
        let pod = rig.kubelet.admit(&format!("timed-{offset}"), POOL, &[id])?;
        // The kubelet makes the pod's sandbox in between.
        std::thread::sleep(Duration::from_millis(100));
        let began = Instant::now();
        rig.kubelet.prestart(&pod)?;
        prestarts.0.push(began.elapsed());

        std::thread::sleep(Duration::from_millis(100));
        let began = Instant::now();
        file.write_all_at(&[1; 512], offset)?;
        file.sync_all()?;
        fsyncs.0.push(began.elapsed());
    }
    table.beside("PreStart on a clean unit", prestarts.median(), ("one fsync", fsyncs.median()));
    Ok(())
}

/// The whole run of the program, with half of the units leased.
pub(crate) fn agentctl(sandbox: &Sandbox, table: &mut Table) -> Result<()> {
    let rig = Rig::new(sandbox, VFS, ONE_POOL)?;
    let _daemons = rig.ours()?;
    let ids = &rig.kubelet.healthy(POOL)[..VFS / 2];
    rig.lease(ids)?;
    std::thread::sleep(Duration::from_secs(3));
    let last = ids.last().context("a unit")?;
    for command in ["list", "who"] {
        let samples = Samples::take(21, || {
            let began = Instant::now();
            ensure!(rig.ask(&[command])?.contains(last), "agentctl {command} lacks {last}");
            Ok(began.elapsed())
        })?;
        table.note(&format!("`agentctl {command}`, half leased"), &time(samples.median()), "");
    }
    Ok(())
}
