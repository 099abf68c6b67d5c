//! Allocate, on a quiet node and on a busy one.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::fcntl::AT_FDCWD;
use nix::sys::fanotify::{EventFFlags, Fanotify, InitFlags, MarkFlags, MaskFlags};
use nix::sys::stat::Mode;
use pcie_fake::{parsed, wait_until};
use pcie_shim::kubelet::device_plugin::{AllocateRequest, ContainerAllocateRequest};
use pcie_vfio::{Kernel, Op};

use crate::meter::{Samples, resident_mib};
use crate::rig::{NULL, ONE_POOL, POOL, Process, Rig, VFS, VFS_PER_CARD, card, card_address};
use crate::sandbox::Sandbox;
use crate::table::{Table, time};
use crate::uevents;

const CALLS: usize = 2000;
/// Ours and the null plugin take turns of this many calls, so that both meet the same noise.
const TURN: usize = 200;

/// One call after another, each for the next device.
fn allocate(rig: &Rig<'_>, resource: &str, from: usize, calls: usize) -> Result<Vec<Duration>> {
    let ids = rig.kubelet.healthy(resource);
    Ok(rig.kubelet.call(resource, |mut plugin| async move {
        let mut took = Vec::new();
        for id in ids.iter().cycle().skip(from).take(calls) {
            let container_requests = vec![ContainerAllocateRequest { devices_ids: vec![id.clone()] }];
            let began = Instant::now();
            plugin.allocate(AllocateRequest { container_requests }).await?;
            took.push(began.elapsed());
        }
        Ok(took)
    })?)
}

/// Ours, then the null plugin's.
fn in_turns(rig: &Rig<'_>) -> Result<[Samples; 2]> {
    let [mut ours, mut null] = [Samples::default(), Samples::default()];
    for from in (0..CALLS).step_by(TURN) {
        ours.0.extend(allocate(rig, POOL, from, TURN)?);
        null.0.extend(allocate(rig, NULL, from, TURN)?);
    }
    Ok([ours, null])
}

pub(crate) fn quiet_and_busy(sandbox: &Sandbox, table: &mut Table) -> Result<()> {
    let rig = Rig::new(sandbox, VFS, ONE_POOL)?;
    let (daemons, floor) = (rig.ours()?, rig.null()?);
    std::thread::sleep(Duration::from_secs(1));
    let [ours, null] = in_turns(&rig)?;
    let (resident, floor) = (resident_mib(&daemons)?, resident_mib(std::slice::from_ref(&floor))?);
    let against = format!("{:.1} × null ({floor:.1} MiB)", resident / floor);
    table.memory("agent and shim resident", resident, &against, 18.0);
    let rows = |during: &str, ours: Samples| {
        for percent in [50, 99] {
            table.beside(
                &format!("Allocate p{percent}{during}"),
                ours.percentile(percent),
                ("null", null.percentile(percent)),
            );
        }
    };
    rows("", ours);
    let [resize, null_in_resize] = during_resize(&rig)?;
    rows(", during a resize", resize);
    rows(", during a disk write that hangs", during_disk_write(&rig)?);
    let (busy, quiet) = (null_in_resize.percentile(99), null.percentile(99));
    let against = format!("{:.2} × its own when quiet", busy.div_duration_f64(quiet));
    table.note("the null plugin's p99, during that resize", &time(busy), &against);
    Ok(())
}

/// The agent's write to `sriov_numvfs`, a FIFO, hangs while the VFs appear, each with its uevents.
/// Ours, then the null plugin's, which shows what the load alone costs.
fn during_resize(rig: &Rig<'_>) -> Result<[Samples; 2]> {
    let index = VFS / usize::from(VFS_PER_CARD);
    let (address, kernel) = (card_address(index), &rig.kernel);
    uevents::forward(kernel)?;
    kernel.plug(card(index, 0).tune_sriov(|sriov| sriov.time_per_vf = Duration::from_millis(10)));
    let file = |name: &str| format!("sys/bus/pci/devices/{address}/{name}");
    nix::unistd::mkfifo(&kernel.path(file("sriov_numvfs")), Mode::S_IRWXU)?;
    rig.configure(&format!("{ONE_POOL}[[sriov]]\nmatch = {{ address = \"{address}\" }}\nvfs = \"max\"\n"))?;
    let _apply = Process::spawn(&mut rig.agentctl(&["apply"]))?;
    wait_until("the resize to begin", || {
        kernel.read(&file("sriov_drivers_autoprobe")).is_some_and(|on| on.starts_with('0'))
    });
    let resize = Op::SetVfCount { pf: parsed(&address), count: VFS_PER_CARD };
    let samples = std::thread::scope(|scope| {
        let (resizing, mut samples) = (scope.spawn(|| kernel.perform(&resize)), <[Samples; 2]>::default());
        while !resizing.is_finished() {
            for (samples, resource) in samples.iter_mut().zip([POOL, NULL]) {
                samples.0.extend(allocate(rig, resource, samples.0.len() % VFS, TURN)?);
            }
        }
        anyhow::Ok(samples)
    })?;
    ensure!(
        kernel.read(&file("sriov_numvfs")) == Some(format!("{VFS_PER_CARD}\n")),
        "the agent made no resize"
    );
    rig.listed(POOL, VFS + usize::from(VFS_PER_CARD));
    Ok(samples)
}

/// An open of a file in the state folder waits for a permission that is never given, so a commit never ends.
fn during_disk_write(rig: &Rig<'_>) -> Result<Samples> {
    std::thread::sleep(Duration::from_secs(1));
    let flags = InitFlags::FAN_CLASS_CONTENT | InitFlags::FAN_CLOEXEC | InitFlags::FAN_NONBLOCK;
    let gate = Fanotify::init(flags, EventFFlags::O_RDONLY)?;
    let opens = MaskFlags::FAN_OPEN_PERM | MaskFlags::FAN_EVENT_ON_CHILD;
    gate.mark(MarkFlags::FAN_MARK_ADD, opens, AT_FDCWD, Some(&rig.state))?;
    let mut cordon = Process::spawn(&mut rig.agentctl(&["cordon", &rig.kubelet.healthy(POOL)[0]]))?;
    wait_until("the commit to hang", || gate.read_events().is_ok());
    let samples = Samples(allocate(rig, POOL, 0, CALLS)?);
    ensure!(cordon.0.try_wait()?.is_none(), "the commit did not hang");
    Ok(samples)
}
