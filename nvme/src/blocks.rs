//! Reads and writes of one namespace.
//!
//! What erased blocks read as is mostly up to the drive. So a mark is written to a sample of them beforehand, and
//! must be gone afterwards.

use crate::command::{Subject, identify};
use crate::controller::{Controller, Transfer, ZERO_BYTES, halves};
use crate::error::Result;
use crate::replies::Geometry;
use crate::{Command, Error, Opcode};

const MARK: &[u8; 16] = b"not yet erased!\n";
const SAMPLES: u64 = 64;

pub(crate) struct Blocks<'a, 'b> {
    pub(crate) controller: &'a mut Controller<'b>,
    geometry: Geometry,
}

impl<'a, 'b> Blocks<'a, 'b> {
    pub(crate) fn of(controller: &'a mut Controller<'b>, id: u32) -> Result<Self> {
        let geometry = Geometry::parse(&*identify(controller, Subject::Namespace(id))?, id, true)?;
        Ok(Self { controller, geometry })
    }

    pub(crate) fn count(&self) -> u64 {
        self.geometry.namespace.blocks
    }

    /// Evenly spread, with the first and the last.
    fn sample(&self) -> impl Iterator<Item = u64> + use<> {
        let (last, gaps) = (self.count() - 1, SAMPLES.min(self.count()) - 1);
        (0..=gaps).map(move |number| last * number / gaps.max(1))
    }

    /// Room for a block with its metadata, wherever the drive looks for that.
    fn stride(&self) -> usize {
        self.geometry.block_bytes + self.geometry.metadata_bytes
    }

    /// What the data pointers must cover. The drive adds and strips protection information itself, and with
    /// it the metadata if that is all they hold.
    fn buffer_bytes(&self) -> usize {
        let format = self.geometry.namespace.format;
        let stripped = format.protection & 7 != 0 && self.geometry.metadata_bytes == 8;
        if format.extended && !stripped { self.stride() } else { self.geometry.block_bytes }
    }

    fn command(&self, opcode: Opcode, first: u64, count: u32, past_cache: bool) -> Command {
        let ([low, high], namespace) = (halves(first), self.geometry.namespace);
        let protected = namespace.format.protection & 7 != 0;
        let options = (count - 1) | u32::from(protected) << 29 | u32::from(past_cache) << 30;
        Command::new(opcode, namespace.id, &[low, high, options, 0, if protected { low } else { 0 }])
    }

    fn marked_block(&self) -> Vec<u8> {
        MARK.repeat(self.stride().div_ceil(MARK.len()))[..self.buffer_bytes()].into()
    }

    pub(crate) fn mark(&mut self) -> Result<()> {
        for block in self.sample() {
            let (command, mut data) = (self.command(Opcode::Write, block, 1, true), self.marked_block());
            self.controller.io(&[command], Transfer::Bytes(&mut data))?;
        }
        Ok(())
    }

    /// Fails if a mark is left or, with `zeros`, anything else.
    pub(crate) fn check(&mut self, zeros: bool) -> Result<()> {
        const UNWRITTEN: u16 = 0x287;
        for block in self.sample() {
            // The buffer is marked too, so that a read that brings nothing does not pass.
            let (command, mut data) = (self.command(Opcode::Read, block, 1, true), self.marked_block());
            match self.controller.io(&[command], Transfer::Bytes(&mut data)) {
                Err(Error::Rejected(_, UNWRITTEN)) => continue,
                other => other?,
            }
            let mut pieces = data[..self.geometry.block_bytes].chunks(MARK.len());
            if pieces.any(|piece| piece == MARK || (zeros && piece != [0; MARK.len()])) {
                return Err(Error::DataLeft { namespace: self.geometry.namespace.id, block });
            }
        }
        Ok(())
    }

    /// Writes as many blocks from `first` on as a queue full of equal commands can carry. Returns the first that is left.
    ///
    /// Write Zeroes would be quicker, but many drives get it wrong.
    pub(crate) fn write_zeros(&mut self, first: u64, transfer_bytes: usize) -> Result<u64> {
        let most = (transfer_bytes.min(ZERO_BYTES) / self.stride()).max(1);
        let left = self.count() - first;
        let each = u32::try_from(left.min(most as u64)).expect("a transfer has few blocks");
        let writes = (left / u64::from(each)).min(self.controller.queue_depth().into());
        let start = |write: u64| first + write * u64::from(each);
        let commands =
            Vec::from_iter((0..writes).map(|it| self.command(Opcode::Write, start(it), each, false)));
        self.controller.io(&commands, Transfer::Zeros(each as usize * self.buffer_bytes()))?;
        Ok(start(writes))
    }

    pub(crate) fn flush(&mut self) -> Result<()> {
        self.controller
            .io(&[Command::new(Opcode::Flush, self.geometry.namespace.id, &[])], Transfer::Bytes(&mut []))
    }
}
