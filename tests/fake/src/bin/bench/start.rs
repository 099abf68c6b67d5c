//! How soon the kubelet has its first list, after our start and after its own.

use std::time::{Duration, Instant};

use anyhow::Result;
use pcie_fake::wait_until;

use crate::meter::Samples;
use crate::rig::{NULL, ONE_POOL, POOL, Rig, VFS, VFS_PER_CARD};
use crate::sandbox::Sandbox;
use crate::table::Table;

const RUNS: usize = 9;
/// Lets the work that follows a first list end.
const PAUSE: Duration = Duration::from_millis(400);

/// From the first `exec` to a list with every VF healthy.
fn ours(rig: &Rig<'_>, keep_store: bool) -> Result<Duration> {
    let samples = Samples::take(RUNS, || {
        wait_until("the last shim to be gone", || rig.kubelet.list(POOL).is_none());
        if !keep_store && rig.state.exists() {
            std::fs::remove_dir_all(&rig.state)?;
        }
        let began = Instant::now();
        let _daemons = rig.spawn_ours()?;
        std::thread::sleep(PAUSE);
        Ok(rig.listed(POOL, rig.vfs) - began)
    })?;
    wait_until("the last shim to be gone", || rig.kubelet.list(POOL).is_none());
    Ok(samples.median())
}

pub(crate) fn first_list(sandbox: &Sandbox, table: &mut Table) -> Result<()> {
    let rig = Rig::new(sandbox, VFS, ONE_POOL)?;
    let null = Samples::take(RUNS, || {
        std::thread::sleep(PAUSE);
        let began = Instant::now();
        let _null = rig.null()?;
        Ok(rig.listed(NULL, VFS) - began)
    })?;
    table.beside("start to first list, empty store", ours(&rig, false)?, ("null", null.median()));
    table.beside("start to first list, warm store", ours(&rig, true)?, ("null", null.median()));
    Ok(())
}

/// Until the last of the resources is listed.
fn restarts(rig: &mut Rig<'_>, resources: &[String]) -> Result<Duration> {
    let each = rig.vfs / resources.len();
    let samples = Samples::take(2 * RUNS, || {
        rig.kubelet.stop();
        std::thread::sleep(PAUSE);
        let began = rig.kubelet.start();
        std::thread::sleep(PAUSE / 4);
        Ok(resources.iter().map(|resource| rig.listed(resource, each) - began).max().unwrap_or_default())
    });
    Ok(samples?.median())
}

pub(crate) fn new_kubelet(sandbox: &Sandbox, table: &mut Table) -> Result<()> {
    let mut rig = Rig::new(sandbox, VFS, ONE_POOL)?;
    let process = rig.null()?;
    let null = ("null", restarts(&mut rig, &[NULL.into()])?);
    drop(process);

    let daemons = rig.ours()?;
    table.beside("new `kubelet.sock` to first list", restarts(&mut rig, &[POOL.into()])?, null);
    drop(daemons);

    let (mut rig, names) = Rig::with_pools(sandbox, VFS, VFS_PER_CARD)?;
    let _daemons = rig.spawn_ours()?;
    table.beside("new `kubelet.sock` to the last list of 16 pools", restarts(&mut rig, &names)?, null);
    Ok(())
}
