//! Several writes in flight. The model takes 256 blocks in a command and 7 commands at once, and finishes them one by
//! one, the last first.

use pcie_fake::{Flaw, Registers};
use pcie_nvme::{Answer, DriveRequest, Erase, Error, Opcode};

use super::*;

/// Returns how many bytes are left that are not zero.
fn overwrite(blocks: usize, flaw: Option<Flaw>) -> Result<usize, Error> {
    let mut drive = NvmeDrive::new(OWN);
    (drive.sanitizes, drive.can_format, drive.flaw) = (0, false, flaw);
    drive.namespace(1).data = vec![SECRET; blocks * 512];
    let mut erase = Box::new(Erase::new(None, None, false, false));
    while !erase.is_done() {
        let answer = DriveRequest::Erase(erase).run(&mut Registers::of(&mut drive, 0))?;
        let Answer::Erase(further) = answer else { panic!("{answer:?}") };
        erase = further;
    }
    Ok(drive.namespace(1).data.iter().filter(|byte| **byte != 0).count())
}

#[test]
fn p10_zeros_reach_every_block_however_the_writes_fill_the_queue() {
    for blocks in [1, 255, 256, 257, 7 * 256, 8 * 256, 17 * 256 + 3] {
        assert_eq!(overwrite(blocks, None), Ok(0), "{blocks} blocks");
    }
}

#[test]
fn p10_any_write_of_a_full_queue_that_fails_is_repeated_or_ends_the_erase() {
    const NOT_READY: u16 = 0x082;
    const WRITE_FAULT: u16 = 0x280;
    for write in 0..8 {
        let failing = |status| overwrite(8 * 256, Some(Flaw::RejectsOneWrite(write * 256, status)));
        assert_eq!(failing(NOT_READY), Ok(0), "write {write}");
        assert_eq!(failing(WRITE_FAULT), Err(Error::Rejected(Opcode::Write, WRITE_FAULT)), "write {write}");
    }
}
