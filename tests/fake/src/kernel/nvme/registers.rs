//! One controller between an open and a close: its registers, its queues and its I/O commands.

use std::io;
use std::ops::Range;
use std::time::Duration;

use pcie_nvme::{Bus, DMA_ADDRESS, DMA_BYTES};

use super::admin::{self, INVALID_FIELD, INVALID_NAMESPACE, Outcome, SANITIZE_FAILED, SANITIZING};
use super::drive::{Flaw, NvmeDrive, Sanitize};

const PAGE: usize = 4096;
const OUT_OF_RANGE: u16 = 0x080;
const NOT_READY: u16 = 0x082;
/// So that even a small namespace takes several turns to be overwritten.
const WHOLE_NAMESPACE: Duration = Duration::from_secs(45);

/// Where its two halves lie in the memory, and how far the drive and the client have got in them.
#[derive(Default, Clone)]
struct Queue {
    submissions: usize,
    completions: usize,
    entries: usize,
    tail: usize,
    /// The slots of the commands that it has been told of, and has not begun.
    waiting: Vec<usize>,
    taken: usize,
    /// The first completion that the client has not acknowledged.
    head: usize,
}

pub struct Registers<'a> {
    drive: &'a mut NvmeDrive,
    controller: u16,
    opened: Duration,
    memory: Vec<u8>,
    status: u32,
    queues: [Queue; 2],
}

/// An address outside the shared memory is a fault of the client's, which the IOMMU would report.
fn offset(address: u64) -> usize {
    let offset = address.checked_sub(DMA_ADDRESS).and_then(|offset| usize::try_from(offset).ok());
    offset.filter(|offset| *offset < DMA_BYTES).unwrap_or_else(|| panic!("DMA to {address:#x}"))
}

impl<'a> Registers<'a> {
    pub fn of(drive: &'a mut NvmeDrive, controller: u16) -> Self {
        let offline = drive.secondaries.get(usize::from(controller).wrapping_sub(1)).is_some_and(|it| !it.0);
        let (opened, status) = (drive.clock, if offline { 2 } else { 0 });
        Self { drive, controller, opened, memory: vec![0; DMA_BYTES], status, queues: Default::default() }
    }

    fn number(&self, at: usize) -> u64 {
        u64::from_le_bytes(std::array::from_fn(|index| self.memory[at + index]))
    }

    /// The parts of the memory that a command's data pointers name. None if they name too little.
    fn pages(&self, entry: usize, length: usize) -> Option<Vec<Range<usize>>> {
        let address = |page: usize| match page {
            0 => self.number(entry + 24),
            _ if length <= 2 * PAGE || self.number(entry + 32) == 0 => self.number(entry + 32),
            _ => self.number(offset(self.number(entry + 32)) + 8 * (page - 1)),
        };
        let range = |page: usize| {
            let start = offset(Some(address(page)).filter(|address| *address != 0)?);
            Some(start..start + PAGE.min(length - page * PAGE))
        };
        (0..length.div_ceil(PAGE)).map(range).collect()
    }

    fn gather(&self, entry: usize, length: usize) -> Outcome {
        let pages = self.pages(entry, length).ok_or(INVALID_FIELD)?;
        Ok(pages.into_iter().map(|range| &self.memory[range]).collect::<Vec<_>>().concat())
    }

    /// The newest, since a drive may choose any order, and only if there is room for its completion.
    fn take_command(&mut self, queue_id: usize) {
        let Queue { submissions, completions, entries, taken, head, .. } = self.queues[queue_id];
        let can_complete = |_: &mut usize| self.status == 1 && (taken + 1) % entries != head;
        let Some(slot) = self.queues[queue_id].waiting.pop_if(can_complete) else { return };
        let entry = submissions + 64 * slot;
        let dword = |index: usize| {
            u32::from_le_bytes(std::array::from_fn(|byte| self.memory[entry + 4 * index + byte]))
        };
        let ([opcode, _, id_low, id_high], namespace) = (dword(0).to_le_bytes(), dword(1));
        let dwords: [u32; 6] = std::array::from_fn(|index| dword(10 + index));
        self.queues[queue_id].taken += 1;
        let outcome = match (queue_id, opcode, self.drive.flaw) {
            (0, _, Some(Flaw::Ignores(chosen))) if chosen == opcode => return,
            (1, _, Some(Flaw::TurnsFatal)) => return self.status = 3,
            (1, _, Some(Flaw::Vanishes)) => return self.status = u32::MAX,
            (1, _, Some(Flaw::SlowMedia(time))) if self.elapsed() < time => Err(NOT_READY),
            (0, 0x01 | 0x05, _) => {
                let place = offset(self.number(entry + 24));
                let queue = &mut self.queues[dwords[0] as usize & 0xffff];
                *if opcode == 0x01 { &mut queue.submissions } else { &mut queue.completions } = place;
                queue.entries = (dwords[0] >> 16) as usize + 1;
                Ok(Vec::new())
            }
            (0, ..) => self
                .gather(entry, if opcode == 0x15 { PAGE } else { 0 })
                .and_then(|data| admin::run(self.drive, self.controller, opcode, namespace, dwords, &data)),
            _ => self.io(entry, opcode, namespace, dwords),
        };
        let sent = outcome.and_then(|reply| {
            let pages = self.pages(entry, reply.len()).ok_or(INVALID_FIELD)?.into_iter();
            pages
                .zip(reply.chunks(PAGE))
                .for_each(|(range, bytes)| self.memory[range].copy_from_slice(bytes));
            Ok(())
        });
        let phase = u16::from((taken / entries).is_multiple_of(2));
        let [status_low, status_high] = (sent.err().unwrap_or(0) << 1 | phase).to_le_bytes();
        let id_low = id_low ^ u8::from(self.drive.flaw == Some(Flaw::WrongCommandId));
        self.write(completions + 16 * (taken % entries) + 12, &[id_low, id_high, status_low, status_high]);
    }

    fn io(&mut self, entry: usize, opcode: u8, id: u32, dwords: [u32; 6]) -> Outcome {
        match (self.drive.follow_sanitize(), self.drive.sanitize) {
            (Some(_), _) => return Err(SANITIZING),
            (_, Sanitize::Failed) => return Err(SANITIZE_FAILED),
            _ => {}
        }
        let namespace = self.drive.namespaces.get(&id).filter(|it| it.controllers.contains(&self.controller));
        let (namespace, blocks) = (namespace.ok_or(INVALID_NAMESPACE)?, (dwords[2] as usize & 0xffff) + 1);
        let (start, length) =
            (dwords[0] as usize * namespace.block_bytes(), blocks * namespace.block_bytes());
        let old = namespace.data.get(start..start + length).filter(|_| dwords[1] == 0).ok_or(OUT_OF_RANGE)?;
        match (opcode, self.drive.flaw) {
            _ if length > 32 * PAGE => return Err(INVALID_FIELD),
            (0x00, _) | (0x02, Some(Flaw::ReadsNothing)) => {}
            (0x02, _) => return Ok(old.into()),
            (0x01, Some(Flaw::DropsWrites)) if blocks > 1 => {}
            (0x01, Some(Flaw::RejectsOneWrite(block, status))) if blocks > 1 && block == dwords[0] => {
                self.drive.flaw = None;
                return Err(status);
            }
            (0x01, _) => {
                let (new, share) = (self.gather(entry, length)?, length as f64 / namespace.data.len() as f64);
                self.drive.namespace(id).data[start..start + length].copy_from_slice(&new);
                self.drive.clock += if blocks > 1 { WHOLE_NAMESPACE.mul_f64(share) } else { Duration::ZERO };
            }
            _ => return Err(INVALID_FIELD),
        }
        Ok(Vec::new())
    }
}

impl Bus for Registers<'_> {
    fn register(&mut self, register: u64) -> io::Result<u32> {
        let mut bytes = match register {
            // Queues of up to eight entries, and ten seconds to start.
            0x00 => [7, 0, 1, 20],
            // The NVM command set, and doorbells that lie 8 bytes apart.
            0x04 => [0x21, 0, 0, 0],
            0x1c => self.status.to_le_bytes(),
            _ => [0; 4],
        };
        if register < 8 {
            self.drive.add_noise(&mut bytes);
        }
        Ok(u32::from_le_bytes(bytes))
    }

    fn set_register(&mut self, register: u64, value: u32) -> io::Result<()> {
        match register {
            0x14 if self.status & 2 == 0 && self.drive.flaw != Some(Flaw::NeverReady) => {
                self.status = value & 1
            }
            0x24 => self.queues[0].entries = (value as usize & 0xfff) + 1,
            0x28 => self.queues[0].submissions = offset(value.into()),
            0x30 => self.queues[0].completions = offset(value.into()),
            0x1000 | 0x1010 => {
                let id = usize::from(register == 0x1010);
                let queue = &mut self.queues[id];
                while (value as usize) < queue.entries && queue.tail != value as usize {
                    queue.waiting.push(queue.tail);
                    queue.tail = (queue.tail + 1) % queue.entries;
                }
                self.take_command(id);
            }
            0x1008 | 0x1018 => self.queues[usize::from(register == 0x1018)].head = value as usize,
            0x2000.. => return Err(io::ErrorKind::InvalidInput.into()),
            _ => {}
        }
        Ok(())
    }

    fn read(&mut self, offset: usize, into: &mut [u8]) {
        into.copy_from_slice(&self.memory[offset..][..into.len()]);
    }

    fn write(&mut self, offset: usize, from: &[u8]) {
        self.memory[offset..][..from.len()].copy_from_slice(from);
    }

    fn pause(&mut self, time: Duration) {
        self.drive.clock += time;
        self.take_command(1);
    }

    fn elapsed(&self) -> Duration {
        self.drive.clock - self.opened
    }
}
