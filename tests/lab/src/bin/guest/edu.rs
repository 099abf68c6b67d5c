//! Drives the DMA engine of QEMU's `edu` device.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use vfio_bindings::bindings::vfio::{
    VFIO_PCI_BAR0_REGION_INDEX as BAR, VFIO_PCI_CONFIG_REGION_INDEX as CONFIG,
};

use crate::vfio::Device;

const ID: u32 = 0x11e8_1234;
const PCI_COMMAND: u64 = 4;
const MEMORY_AND_BUS_MASTER: u32 = 0b110;

const SOURCE: u64 = 0x80;
const DESTINATION: u64 = 0x88;
const COUNT: u64 = 0x90;
const COMMAND: u64 = 0x98;
const RUN: u32 = 1;
const TO_MEMORY: u32 = 2;
const OWN_BUFFER: u32 = 0x4_0000;

const IOVA: u32 = 0x10_0000;
const LENGTH: u32 = 1024;

pub(crate) fn is_edu(device: &Device) -> Result<bool> {
    Ok(device.read(CONFIG, 0)? == ID)
}

/// Has the device copy a pattern into its own buffer, and from there to other memory.
pub(crate) fn round_trip(device: &mut Device) -> Result<()> {
    let mut memory = device.map(IOVA, 4096)?;
    let pattern: Vec<u8> = (1..=251).cycle().take(LENGTH as usize).collect();
    memory[..pattern.len()].copy_from_slice(&pattern);
    device.write(CONFIG, PCI_COMMAND, MEMORY_AND_BUS_MASTER)?;
    copy(device, IOVA, OWN_BUFFER, RUN)?;
    copy(device, OWN_BUFFER, IOVA + LENGTH, RUN | TO_MEMORY)?;
    ensure!(memory[pattern.len()..].starts_with(&pattern), "other bytes came back");
    Ok(())
}

fn copy(device: &Device, from: u32, to: u32, command: u32) -> Result<()> {
    for (register, value) in [(SOURCE, from), (DESTINATION, to), (COUNT, LENGTH), (COMMAND, command)] {
        device.write(BAR, register, value)?;
    }
    for _ in 0..600 {
        if device.read(BAR, COMMAND)? & RUN == 0 {
            return Ok(());
        }
        sleep(Duration::from_millis(50));
    }
    bail!("the copy never ended")
}
