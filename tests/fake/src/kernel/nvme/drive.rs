//! What a drive has, keeps and gets wrong.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// The sizes of a block in the formats 0 and 1.
pub(super) const BLOCK_BYTES: [usize; 2] = [512, 4096];

#[derive(Debug, Clone, PartialEq)]
pub struct NvmeNamespace {
    pub data: Vec<u8>,
    pub format: u8,
    /// The PF is controller 0, and a VF has its number.
    pub controllers: BTreeSet<u16>,
    pub shareable: bool,
    pub zoned: bool,
}

impl NvmeNamespace {
    /// Empty, and a little longer than two of the largest transfers.
    pub fn of(controllers: &[u16]) -> Self {
        Self {
            data: vec![0; 264 << 10],
            format: 0,
            controllers: controllers.iter().copied().collect(),
            shareable: false,
            zoned: false,
        }
    }

    pub(super) fn block_bytes(&self) -> usize {
        BLOCK_BYTES[usize::from(self.format)]
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Flaw {
    SanitizeFails,
    SanitizeStalls,
    /// Sanitize and Format report success and do nothing.
    ErasesNothing,
    /// It takes a write of more than one block, and drops it.
    DropsWrites,
    /// The first write of several blocks that begins at that block ends with that status.
    RejectsOneWrite(u32, u16),
    /// A read reports success and brings no data.
    ReadsNothing,
    /// The admin command with that opcode never completes.
    Ignores(u8),
    /// The admin command with that opcode ends with that status.
    Rejects(u8, u16),
    NeverReady,
    /// For that long after each reset, its namespaces are not ready.
    SlowMedia(Duration),
    /// At the first I/O it reports a fatal status, or with the other falls off the bus.
    TurnsFatal,
    Vanishes,
    WrongCommandId,
    /// Every reply to Identify with that code is this byte throughout.
    Fills(u8, u8),
    /// From that seed, some bytes of the replies and registers are random.
    Noise(u64),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Sanitize {
    Never,
    Since(Duration),
    Done,
    Failed,
}

#[derive(Debug, Clone)]
pub struct NvmeDrive {
    pub serial: String,
    /// The bits of SANICAP and of FNA.
    pub sanitizes: u8,
    pub format_attributes: u8,
    pub can_format: bool,
    pub manages_namespaces: bool,
    /// Those beside the PF and its VFs, such as that of a second port.
    pub other_controllers: Vec<u16>,
    pub namespaces: BTreeMap<u32, NvmeNamespace>,
    pub flaw: Option<Flaw>,
    /// Each Sanitize and Format that it has carried out, in words.
    pub erases: Vec<String>,
    /// The queues and interrupts that it can lend, and how many of them the PF has now and after its next reset.
    pub flexible: [u16; 2],
    pub pf_share: [u16; 2],
    pub(super) next_pf_share: [u16; 2],
    /// For each VF, whether it is online, and what it has been lent.
    pub secondaries: Vec<(bool, [u16; 2])>,
    pub(super) sanitize: Sanitize,
    pub(super) clock: Duration,
}

impl NvmeDrive {
    const SANITIZE_TIME: Duration = Duration::from_secs(100);

    /// With one namespace, and a secure format but no sanitize.
    pub fn new(serial: &str) -> Self {
        Self {
            serial: serial.into(),
            sanitizes: 0,
            format_attributes: 0,
            can_format: true,
            manages_namespaces: true,
            other_controllers: Vec::new(),
            namespaces: [(1, NvmeNamespace::of(&[0]))].into(),
            flaw: None,
            erases: Vec::new(),
            flexible: [0; 2],
            pf_share: [0; 2],
            next_pf_share: [0; 2],
            secondaries: Vec::new(),
            sanitize: Sanitize::Never,
            clock: Duration::ZERO,
        }
    }

    /// As it leaves the factory: the PF has all that can be lent.
    pub fn add_vfs(&mut self, count: usize, flexible: [u16; 2]) {
        (self.flexible, self.pf_share, self.next_pf_share) = (flexible, flexible, flexible);
        self.secondaries = vec![(false, [0; 2]); count];
    }

    pub fn namespace(&mut self, id: u32) -> &mut NvmeNamespace {
        self.namespaces.get_mut(&id).expect("a namespace")
    }

    pub fn begin_sanitize(&mut self) {
        self.sanitize = Sanitize::Since(self.clock);
    }

    /// How far it is, in parts of 65,536, if a sanitize runs.
    pub(super) fn follow_sanitize(&mut self) -> Option<u16> {
        let Sanitize::Since(began) = self.sanitize else { return None };
        let parts = (self.clock - began).as_millis() * 65_536 / Self::SANITIZE_TIME.as_millis();
        match (u16::try_from(parts), self.flaw) {
            (Ok(parts), _) => return Some(parts),
            (_, Some(Flaw::SanitizeStalls)) => return Some(u16::MAX),
            (_, Some(Flaw::SanitizeFails)) => self.sanitize = Sanitize::Failed,
            _ => {
                self.sanitize = Sanitize::Done;
                Vec::from_iter(self.namespaces.keys().copied()).into_iter().for_each(|id| self.erase(id));
            }
        }
        None
    }

    /// As under a new key, the blocks read as anything but zeros.
    pub(super) fn erase(&mut self, id: u32) {
        if self.flaw != Some(Flaw::ErasesNothing) {
            self.namespace(id).data.fill(0xe5);
        }
    }

    pub(super) fn stop_vfs(&mut self) {
        self.secondaries.fill((false, [0; 2]));
    }

    pub(in crate::kernel) fn reset(&mut self) {
        self.stop_vfs();
        self.pf_share = self.next_pf_share;
    }

    pub(super) fn controllers(&self) -> Vec<u16> {
        (0..).take(1 + self.secondaries.len()).chain(self.other_controllers.iter().copied()).collect()
    }

    /// Changes a few of the bytes that matter, in one reply of eight.
    pub(super) fn add_noise(&mut self, bytes: &mut [u8]) {
        let Some(Flaw::Noise(seed)) = &mut self.flaw else { return };
        let mut random = || {
            *seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            seed.to_be_bytes()
        };
        if bytes.is_empty() || random()[0] % 8 != 0 {
            return;
        }
        const FIELDS: [usize; 20] =
            [0, 1, 2, 3, 4, 5, 7, 25, 26, 29, 30, 76, 77, 128, 129, 130, 256, 328, 512, 524];
        for [place, value, ..] in [random(), random()] {
            bytes[FIELDS[usize::from(place) % FIELDS.len()] % bytes.len()] = value;
        }
    }
}
