//! What raises no event, and so is polled: errors, dead devices, carriers and stuck workers.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{File, TryLockError};
use std::ops::RangeInclusive;

use pcie_vfio::{Address, Function, Kernel, PciHealth, PcieLink, Root, sysfs};

use super::usage::Searches;
use crate::model::{HealthSample, HealthTargets, Inventory, Moment, WorkerLock, list};

/// VFs fail with their PF far more often than alone, so they take turns. Up to 1,280 are all read within 25 s.
const SAMPLES_PER_ROUND: usize = 10;
const VFS_PER_SAMPLE: RangeInclusive<usize> = 8..=128;
const SAMPLES_PER_LINK_CHECK: usize = 4;

#[derive(Default)]
pub(crate) struct HealthReader {
    watched: HealthTargets,
    /// Each watched function's incarnation, and the errors that it had when it was first read.
    baselines: BTreeMap<Address, (u64, u64)>,
    /// The links above each card, with the incarnation for which they were found.
    links: BTreeMap<Address, (u64, Vec<PcieLink>)>,
    last: HealthSample,
    turn: usize,
}

/// The functions at which a worker is in the kernel. A reset locks config space until it ends, and one that
/// hangs in a host driver never does.
pub(super) fn busy(root: &Root) -> Vec<Address> {
    let entries = std::fs::read_dir(root.join(WorkerLock::FOLDER)).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

impl HealthReader {
    pub(crate) fn watch(&mut self, watched: HealthTargets, root: &Root, inventory: &Inventory) {
        let functions =
            watched.vfs.iter().chain(&watched.others).filter_map(|address| inventory.functions.get(address));
        let first = |it: &Function| (it.incarnation, sysfs::error_count(root, it));
        let baseline = |it: &Function| self.baselines.get(&it.address).copied().unwrap_or_else(|| first(it));
        self.baselines = functions.map(|it| (it.address, baseline(it))).collect();
        self.watched = watched;
    }

    pub(crate) fn take(&mut self, kernel: &dyn Kernel, inventory: &Inventory, now: Moment) -> HealthSample {
        let (root, busy) = (kernel.root(), busy(kernel.root()));
        let health_of = |function: &Function| {
            if inventory.group_of(function).any(|member| busy.contains(&member.address)) {
                return self.last.functions.get(&function.address).copied().unwrap_or_default();
            }
            let baseline =
                self.baselines.get(&function.address).filter(|(of, _)| *of == function.incarnation);
            let health = sysfs::health(root, function);
            let errors = health.errors.saturating_sub(baseline.map_or(0, |(_, errors)| *errors));
            PciHealth { errors, ..health }
        };
        let (HealthTargets { vfs, others }, present) =
            (&self.watched, |address| inventory.functions.get(address));
        let mut sample = HealthSample { locks: locks(kernel, inventory, now), ..HealthSample::default() };
        for function in others.iter().filter_map(present) {
            sample.functions.insert(function.address, health_of(function));
            let interfaces =
                inventory.driver_info.get(&function.address).map_or(&[][..], |it| &it.interfaces);
            if !interfaces.is_empty() && !interfaces.iter().any(|name| sysfs::has_carrier(root, name)) {
                sample.no_carrier.insert(function.address);
            }
        }
        let count =
            vfs.len().div_ceil(SAMPLES_PER_ROUND).clamp(*VFS_PER_SAMPLE.start(), *VFS_PER_SAMPLE.end());
        let in_turn = vfs
            .iter()
            .cycle()
            .skip(self.turn.wrapping_mul(count) % vfs.len().max(1))
            .take(count.min(vfs.len()));
        let unhealthy = self.last.functions.keys().filter(|address| vfs.binary_search(address).is_ok());
        for vf in in_turn.chain(unhealthy).collect::<BTreeSet<_>>().into_iter().filter_map(present) {
            let health = health_of(vf);
            sample.functions.extend((health != PciHealth::default()).then_some((vf.address, health)));
        }
        // A reset locks the config space of the bridge above it.
        if busy.is_empty() {
            self.read_links(root, inventory);
        }
        sample.links = self.links.iter().map(|(address, (_, links))| (*address, links.clone())).collect();
        self.turn = self.turn.wrapping_add(1);
        self.last = sample.clone();
        sample
    }

    /// A card is woken for this once, and after that only read while it is awake.
    fn read_links(&mut self, root: &Root, inventory: &Inventory) {
        let cards =
            self.watched.others.iter().filter(|address| !address.is_mdev()).map(|address| address.card());
        let mut known = std::mem::take(&mut self.links);
        for card in inventory.present(BTreeSet::from_iter(cards)).iter().filter(|it| !it.class.is_bridge()) {
            let links = match known.remove(&card.address).filter(|(of, _)| *of == card.incarnation) {
                Some((_, mut links)) if self.turn.is_multiple_of(SAMPLES_PER_LINK_CHECK) => {
                    links.iter_mut().for_each(|link| link.refresh(root));
                    links
                }
                Some((_, links)) => links,
                None => sysfs::pcie_links(root, card),
            };
            self.links.insert(card.address, (card.incarnation, links));
        }
    }
}

/// A worker unlinks its lock when it is done, so the folder is empty on a healthy node.
fn locks(kernel: &dyn Kernel, inventory: &Inventory, now: Moment) -> BTreeMap<Address, WorkerLock> {
    let searches = Searches::new(kernel);
    let entries = std::fs::read_dir(kernel.root().join(WorkerLock::FOLDER)).into_iter().flatten().flatten();
    let held = entries.filter_map(|entry| {
        let address: Address = entry.file_name().to_str()?.parse().ok()?;
        let file = File::open(entry.path()).ok()?;
        let Err(TryLockError::WouldBlock) = file.try_lock_shared() else { return None };
        let mut lock: WorkerLock = serde_json::from_reader(std::io::BufReader::new(file)).ok()?;
        if lock.deadline <= now {
            let vfs = inventory.pf(address).into_iter().flat_map(|pf| pf.vfs.clone());
            let functions = inventory.present([address].into_iter().chain(vfs));
            let users = searches.users(functions.iter().map(|it| &**it)).unwrap_or_default();
            lock.holders = (!users.is_empty()).then(|| list(users));
        }
        (lock.deadline <= now || lock.agent != std::process::id()).then_some((address, lock))
    });
    held.collect()
}
