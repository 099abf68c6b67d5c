//! What raises no event, and so is polled: errors, dead devices, carriers and stuck workers.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{File, TryLockError};

use pcie_vfio::{Address, Function, Kernel};

use super::presence::Searches;
use crate::model::{Facts, Lock, Moment, Pulse, Watched, list};

/// VFs fail with their PF far more often than alone, so they take turns.
const VFS_PER_PULSE: usize = 8;

#[derive(Default)]
pub(crate) struct PulseTaker {
    pub(crate) watched: Watched,
    last: Pulse,
    turn: usize,
}

impl PulseTaker {
    pub(crate) fn take(&mut self, kernel: &dyn Kernel, facts: &Facts, now: Moment) -> Pulse {
        let root = kernel.root();
        // A reset locks config space until it ends, and one that hangs in a host driver never does.
        let locks_folder = root.join(Lock::FOLDER);
        let entries = std::fs::read_dir(locks_folder).into_iter().flatten().flatten();
        let busy: Vec<Address> =
            entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
        let vitals_of = |function: &Function| match busy.contains(&function.address) {
            true => self.last.vitals.get(&function.address).copied().unwrap_or_default(),
            false => root.vitals(function),
        };
        let (Watched { vfs, others }, present) = (&self.watched, |address| facts.functions.get(address));
        let mut pulse = Pulse { locks: locks(kernel, facts, now), ..Pulse::default() };
        for function in others.iter().filter_map(present) {
            pulse.vitals.insert(function.address, vitals_of(function));
            let interfaces = facts.labels.get(&function.address).map_or(&[][..], |labels| &labels.interfaces);
            if !interfaces.is_empty() && !interfaces.iter().any(|name| root.has_carrier(name)) {
                pulse.no_carrier.insert(function.address);
            }
        }
        let in_turn =
            vfs.iter().cycle().skip(self.turn % vfs.len().max(1)).take(VFS_PER_PULSE.min(vfs.len()));
        let ailing = self.last.vitals.keys().filter(|address| vfs.binary_search(address).is_ok());
        for vf in in_turn.chain(ailing).collect::<BTreeSet<_>>().into_iter().filter_map(present) {
            let vitals = vitals_of(vf);
            pulse.vitals.extend((vitals != pcie_vfio::Vitals::default()).then_some((vf.address, vitals)));
        }
        self.turn = self.turn.wrapping_add(VFS_PER_PULSE);
        self.last = pulse.clone();
        pulse
    }
}

/// A worker unlinks its lock when it is done, so the folder is empty on a healthy node.
fn locks(kernel: &dyn Kernel, facts: &Facts, now: Moment) -> BTreeMap<Address, Lock> {
    let searches = Searches::new(kernel);
    let entries = std::fs::read_dir(kernel.root().join(Lock::FOLDER)).into_iter().flatten().flatten();
    let held = entries.filter_map(|entry| {
        let address: Address = entry.file_name().to_str()?.parse().ok()?;
        let file = File::open(entry.path()).ok()?;
        let Err(TryLockError::WouldBlock) = file.try_lock_shared() else { return None };
        let mut lock: Lock = serde_json::from_reader(std::io::BufReader::new(file)).ok()?;
        if lock.deadline <= now {
            let function = facts.functions.get(&address);
            let vfs = function
                .iter()
                .flat_map(|function| &function.pf)
                .flat_map(|pf| &pf.vfs)
                .filter_map(|vf| facts.functions.get(vf));
            let nodes: Vec<_> =
                function.into_iter().chain(vfs).flat_map(|function| searches.nodes(function)).collect();
            let openers = searches.openers(&nodes).unwrap_or_default();
            lock.holders = (!openers.is_empty()).then(|| list(openers.iter().map(|(process, _)| process)));
        }
        (lock.deadline <= now || lock.agent != std::process::id()).then_some((address, lock))
    });
    held.collect()
}
