//! Writes that block in the kernel.

use anyhow::{Result, ensure};

use super::rules::{GPU, VF, pool, vf_pool};
use crate::expect::{equal, mentions};
use crate::lab::Lab;
use crate::machine::{CARDS, vf};
use crate::pod::TOOL;
use crate::wait;
use crate::witness::sysfs;

/// The agent unbinds no open device, so the unbind comes from outside. A reset queued behind it holds the
/// bridge's lock, and that blocks the agent's own reset of the neighbour beyond the reach of any signal.
pub(super) fn p8_an_unbind_blocked_in_the_kernel_stops_nothing_else(lab: &Lab) -> Result<()> {
    lab.defer("systemctl unset-environment PCIE_OP_TIMEOUT; systemctl restart pcie-agent")?;
    lab.sh("systemctl set-environment PCIE_OP_TIMEOUT=10s; systemctl restart pcie-agent")?;
    lab.offer(&(vf_pool(2) + &pool(GPU, &CARDS[..1])), &[(VF, 2), (GPU, 1)])?;
    let (held, neighbour) = (vf(0, 0), vf(0, 1));
    let holder = lab.background("vm", &format!("{TOOL} hold {held}"))?;
    wait::until(|| equal(lab.attribute(&held, "enable")?, "1"))?;
    for (value, file, blocked_in) in
        [(&*held, "driver/unbind", "vfio_unregister"), ("1", "reset", "reset_store")]
    {
        let pid = lab.sh(&format!("(echo {value} >{}/{file}) >/dev/null 2>&1 & echo $!", sysfs(&held)))?;
        wait::until(|| mentions(&lab.sh(&format!("cat /proc/{pid}/stack"))?, &[blocked_in]))?;
    }
    lab.sh(&format!("agentctl reset {neighbour} >/dev/null 2>&1 &"))?;

    equal(&lab.run_pod("elsewhere", GPU)?.report.dma, &[CARDS[0]])?;
    let reported = || {
        lab.await_state(&neighbour, "stuck")?;
        wait::until(|| mentions(&lab.ctl("status")?["problems"], &[&neighbour, &held, &holder.to_string()]))
    };
    reported()?;
    lab.await_allocatable(VF, 0)?;
    lab.sh("systemctl restart pcie-agent")?;
    reported()?;
    let workers =
        lab.sh("ps -o stat= -p $(paste -sd, /sys/fs/cgroup/system.slice/pcie-agent.service/cgroup.procs)")?;
    ensure!(workers.matches('D').count() == 1, "one worker should be blocked, and no more: {workers}");

    lab.sh("systemctl stop vm")?;
    lab.await_allocatable(VF, 2)?;
    equal(lab.driver(&held)?, "vfio-pci")
}
