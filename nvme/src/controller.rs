//! A controller in user space: the admin queue and one I/O queue, both polled.

use std::collections::BTreeSet;
use std::io;
use std::time::Duration;

use crate::command::TIMEOUT;
use crate::error::Result;
use crate::replies::{MAX_BLOCK_BYTES, MAX_METADATA_BYTES, PAGE, u16_at};
use crate::{Admin, Command, Error, Nonsense, Opcode};

/// Where the device sees the memory that it shares with us: clear of the MSI windows of x86 and of Arm.
pub const DMA_ADDRESS: u64 = 0x1000_0000;
pub const DMA_BYTES: usize = ZEROS + ZERO_BYTES;

// The shared memory has a page for each half of the two queues, and then these.
const PAGE_LIST: usize = 4 * PAGE;
const METADATA: usize = PAGE_LIST + PAGE;
const DATA: usize = METADATA + MAX_METADATA_BYTES;
const ZEROS: usize = DATA + MAX_BLOCK_BYTES + MAX_METADATA_BYTES;
pub(crate) const ZERO_BYTES: usize = 512 << 10;

const CAPABILITIES: u64 = 0x00;
const CONFIGURATION: u64 = 0x14;
const STATUS: u64 = 0x1c;
const ADMIN_SIZES: u64 = 0x24;
const ADMIN_SUBMISSIONS: u64 = 0x28;
const ADMIN_COMPLETIONS: u64 = 0x30;
const DOORBELLS: u64 = 0x1000;

/// The most that a controller can ask for to start or to stop.
pub(crate) const MAX_START: Duration = Duration::from_secs(128);
const QUEUE_ENTRIES: u16 = 32;

/// A controller's registers, [`DMA_BYTES`] of zeroed memory that it can reach, and a clock.
pub trait Bus {
    fn register(&mut self, offset: u64) -> io::Result<u32>;
    fn set_register(&mut self, offset: u64, value: u32) -> io::Result<()>;
    fn read(&mut self, offset: usize, into: &mut [u8]);
    fn write(&mut self, offset: usize, from: &[u8]);
    fn pause(&mut self, time: Duration);
    /// Since the device was opened.
    fn elapsed(&self) -> Duration;
}

/// The data of a command, or of each of a batch.
pub(crate) enum Transfer<'a> {
    /// The drive gets them, and may replace them.
    Bytes(&'a mut [u8]),
    Zeros(usize),
    /// Where a new queue lies in the shared memory.
    Queue(usize),
}

#[derive(Clone, Copy)]
struct Queue {
    id: u16,
    entries: u16,
    next: u16,
    /// A completion is new if its phase bit is this, which changes with each round.
    phase: bool,
}

impl Queue {
    fn new(id: u16, entries: u16) -> Self {
        Self { id, entries, next: 0, phase: true }
    }

    fn submissions(self) -> usize {
        2 * usize::from(self.id) * PAGE
    }

    fn completions(self) -> usize {
        self.submissions() + PAGE
    }

    fn advanced(self) -> Self {
        let next = (self.next + 1) % self.entries;
        Self { next, phase: self.phase ^ (next == 0), ..self }
    }

    /// The one at `next`, if it has come. Its last dword has the command's ID, the phase bit and the status.
    fn completion(self, bus: &mut dyn Bus) -> Option<Completion> {
        let mut last = [0; 4];
        bus.read(self.completions() + 16 * usize::from(self.next) + 12, &mut last);
        let (id, status) = (u16_at(&last, 0), u16_at(&last, 2));
        ((status & 1 == 1) == self.phase).then_some(Completion { id, status: status >> 1 & 0x7ff })
    }
}

struct Completion {
    id: u16,
    status: u16,
}

pub(crate) struct Controller<'a> {
    pub(crate) bus: &'a mut dyn Bus,
    doorbell_stride: u64,
    queues: [Queue; 2],
    has_io_queue: bool,
    last_command: u16,
}

fn device_address(offset: usize) -> u64 {
    DMA_ADDRESS + offset as u64
}

pub(crate) fn halves(number: u64) -> [u32; 2] {
    [number & 0xffff_ffff, number >> 32].map(|half| u32::try_from(half).expect("it has 32 bits"))
}

impl<'a> Controller<'a> {
    /// Stops the controller, whatever it was doing, and starts it with our admin queue.
    pub(crate) fn start(bus: &'a mut dyn Bus) -> Result<Self> {
        let (low, high) = (bus.register(CAPABILITIES)?, bus.register(CAPABILITIES + 4)?);
        let most_entries = u16_at(&low.to_le_bytes(), 0).saturating_add(1);
        let (patience, smallest_page) =
            (Duration::from_millis(500) * ((low >> 24) + 1), PAGE << (high >> 16 & 0xf));
        if (low, high) == (u32::MAX, u32::MAX) {
            return Err(Error::Gone);
        } else if most_entries < 2 || smallest_page != PAGE {
            return Err(Nonsense::Capabilities.into());
        }
        let queues = [Queue::new(0, QUEUE_ENTRIES), Queue::new(1, QUEUE_ENTRIES.min(most_entries))];
        let doorbell_stride = 4 << (high & 0xf);
        let mut controller = Self { bus, doorbell_stride, queues, has_io_queue: false, last_command: 0 };
        controller.bus.set_register(CONFIGURATION, 0)?;
        controller.poll(patience, Error::NotReady, |it| Ok(it.status()? & 1 == 0))?;
        controller.bus.set_register(ADMIN_SIZES, u32::from(QUEUE_ENTRIES - 1) * 0x1_0001)?;
        let admin =
            [(ADMIN_SUBMISSIONS, queues[0].submissions()), (ADMIN_COMPLETIONS, queues[0].completions())];
        for (register, offset) in admin {
            let [low, high] = halves(device_address(offset));
            controller.bus.set_register(register, low)?;
            controller.bus.set_register(register + 4, high)?;
        }
        // Namespaces of other command sets, such as zoned ones, would otherwise stay out of sight.
        let command_sets = if high >> 11 & 1 == 1 { 6 } else { 0 };
        // Enabled, with submissions of 2^6 bytes and completions of 2^4.
        controller.bus.set_register(CONFIGURATION, 1 | command_sets << 4 | 6 << 16 | 4 << 20)?;
        controller.poll(patience, Error::NotReady, Self::is_ready)?;
        Ok(controller)
    }

    fn status(&mut self) -> Result<u32> {
        Some(self.bus.register(STATUS)?).filter(|status| *status != u32::MAX).ok_or(Error::Gone)
    }

    fn is_ready(&mut self) -> Result<bool> {
        Some(self.status()?)
            .filter(|status| status & 2 == 0)
            .map(|status| status & 1 == 1)
            .ok_or(Error::Fatal)
    }

    fn poll(
        &mut self,
        limit: Duration,
        late: Error,
        mut done: impl FnMut(&mut Self) -> Result<bool>,
    ) -> Result<()> {
        let began = self.bus.elapsed();
        while !done(self)? {
            let waited = self.bus.elapsed() - began;
            if waited > limit {
                return Err(late);
            }
            self.bus.pause((waited / 8).clamp(Duration::from_micros(20), Duration::from_secs(1)));
        }
        Ok(())
    }

    /// The most commands in one call of [`Self::io`].
    pub(crate) fn queue_depth(&self) -> u16 {
        self.queues[1].entries - 1
    }

    /// One or more of one opcode, which are in flight together.
    pub(crate) fn io(&mut self, commands: &[Command], transfer: Transfer<'_>) -> Result<()> {
        if !self.has_io_queue {
            self.create_io_queue()?;
        }
        self.run(1, commands, transfer)
    }

    fn create_io_queue(&mut self) -> Result<()> {
        const NUMBER_OF_QUEUES: u32 = 7;
        const CONTIGUOUS: u32 = 1;
        let queue = self.queues[1];
        let (id, size) = (u32::from(queue.id), u32::from(queue.entries - 1) << 16);
        self.admin(Command::new(Opcode::SetFeatures, 0, &[NUMBER_OF_QUEUES]), &mut [])?;
        let completions = Command::new(Opcode::CreateCompletionQueue, 0, &[id | size, CONTIGUOUS]);
        self.run(0, &[completions], Transfer::Queue(queue.completions()))?;
        let submissions = Command::new(Opcode::CreateSubmissionQueue, 0, &[id | size, CONTIGUOUS | id << 16]);
        self.run(0, &[submissions], Transfer::Queue(queue.submissions()))?;
        self.has_io_queue = true;
        Ok(())
    }

    /// A command's pointers to its metadata, to its first page, and to its second page or a list of all others.
    fn pointers(&mut self, opcode: Opcode, transfer: &Transfer<'_>) -> [u64; 3] {
        let (offset, length) = match transfer {
            Transfer::Bytes([]) => return [0; 3],
            Transfer::Queue(offset) => (*offset, PAGE),
            Transfer::Zeros(length) => (ZEROS, *length),
            Transfer::Bytes(bytes) => {
                self.bus.write(DATA, bytes);
                (DATA, bytes.len())
            }
        };
        let later_pages = Vec::from_iter((offset..offset + length).step_by(PAGE).skip(1).map(device_address));
        let second = match later_pages[..] {
            [] => 0,
            [only] => only,
            _ => {
                self.bus
                    .write(PAGE_LIST, &Vec::from_iter(later_pages.iter().flat_map(|it| it.to_le_bytes())));
                device_address(PAGE_LIST)
            }
        };
        let metadata = match opcode {
            Opcode::Read => device_address(METADATA),
            Opcode::Write => device_address(ZEROS),
            _ => 0,
        };
        [metadata, device_address(offset), second]
    }

    /// A drive can be ready before its media are, and each turn of an erase begins with a reset.
    fn run(&mut self, queue_id: u16, commands: &[Command], mut transfer: Transfer<'_>) -> Result<()> {
        /// Interrupted, media not ready, namespace not ready, and format in progress.
        const PASSING: [u16; 4] = [0x021, 0x024, 0x082, 0x084];
        let end = self.bus.elapsed() + TIMEOUT;
        loop {
            match self.run_once(queue_id, commands, &mut transfer) {
                Err(Error::Rejected(_, status)) if PASSING.contains(&status) && self.bus.elapsed() < end => {
                    self.bus.pause(Duration::from_millis(100))
                }
                result => return result,
            }
        }
    }

    /// Waits for all of them, even if one fails.
    fn run_once(&mut self, queue_id: u16, commands: &[Command], transfer: &mut Transfer<'_>) -> Result<()> {
        let (opcode, mut queue) = (commands[0].opcode, self.queues[usize::from(queue_id)]);
        let pointers = self.pointers(opcode, transfer).map(halves);
        let (mut ids, mut slots) = (BTreeSet::new(), Vec::new());
        for command in commands {
            let id = self.last_command % 0x7fff + 1;
            let head = [u32::from(opcode.number()) | u32::from(id) << 16, command.namespace, 0, 0];
            let dwords = head.into_iter().chain(pointers.into_iter().flatten()).chain(command.dwords);
            let entry = Vec::from_iter(dwords.flat_map(u32::to_le_bytes));
            self.bus.write(queue.submissions() + 64 * usize::from(queue.next), &entry);
            ids.insert(id);
            slots.push(queue);
            (queue, self.last_command) = (queue.advanced(), id);
        }
        self.queues[usize::from(queue_id)] = queue;
        let doorbell = DOORBELLS + 2 * u64::from(queue_id) * self.doorbell_stride;
        self.bus.set_register(doorbell, queue.next.into())?;

        let mut completions = Vec::new();
        self.poll(opcode.timeout(), Error::TimedOut(opcode), |it| {
            completions.extend(slots[completions.len()..].iter().map_while(|slot| slot.completion(it.bus)));
            let done = completions.len() == slots.len();
            if done || it.is_ready()? { Ok(done) } else { Err(Error::Fatal) }
        })?;
        self.bus.set_register(doorbell + self.doorbell_stride, queue.next.into())?;
        // They complete in any order.
        if ids != completions.iter().map(|it| it.id).collect() {
            return Err(Nonsense::Completion.into());
        } else if let Some(failed) = completions.iter().find(|it| it.status != 0) {
            return Err(Error::Rejected(opcode, failed.status));
        } else if let Transfer::Bytes(bytes) = transfer {
            self.bus.read(DATA, bytes);
        }
        Ok(())
    }
}

impl Admin for Controller<'_> {
    fn admin(&mut self, command: Command, data: &mut [u8]) -> Result<()> {
        self.run(0, &[command], Transfer::Bytes(data))
    }
}
