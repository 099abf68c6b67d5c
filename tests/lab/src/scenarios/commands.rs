//! Changes made with agentctl instead of an editor.

use anyhow::Result;

use crate::expect::{equal, mentions};
use crate::lab::Lab;
use crate::machine::{DRIVES, NIC_NAMES, NICS};

pub(super) fn p9_bind_and_vfs_are_undone_to_the_letter(lab: &Lab) -> Result<()> {
    let (before, nic) = (lab.hardware()?, NIC_NAMES[1]);
    mentions(&lab.ctl(&format!("bind --dry-run {}", DRIVES[0]))?["pending"], &["take", DRIVES[0]])?;
    equal(lab.hardware()?, &*before)?;

    cycle_a_drive(lab, 1)?;
    lab.ctl(&format!("vfs {nic} 2"))?;
    equal(lab.attribute(NICS[1], "sriov_numvfs")?, "2")?;
    equal(&lab.ctl(&format!("vfs {nic} 2"))?["changed"], false)?;
    lab.ctl(&format!("vfs {nic} unset"))?;
    equal(lab.hardware()?, before)
}

pub(super) fn p9_a_drive_cycles_10_times_and_its_twin_never_moves(lab: &Lab) -> Result<()> {
    cycle_a_drive(lab, 10)
}

fn cycle_a_drive(lab: &Lab, times: usize) -> Result<()> {
    let [drive, twin] = DRIVES;
    lab.untouched(&[twin], || {
        for _ in 0..times {
            lab.ctl(&format!("bind {drive}"))?;
            equal(lab.driver(drive)?, "vfio-pci")?;
            lab.ctl(&format!("unbind {drive}"))?;
            equal([lab.driver(drive)?, lab.attribute(drive, "driver_override")?], ["nvme", "(null)"])?;
        }
        Ok(())
    })
}
