//! Every function of the host, reading only those that may have changed.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::fs::DirEntryExt;
use std::sync::Arc;

use crate::{Address, Function, Root, Vf};

type Functions = BTreeMap<Address, Arc<Function>>;

/// Fewer than this are not worth a thread.
const VFS_PER_THREAD: usize = 256;
const MAX_THREADS: usize = 4;

impl Root {
    /// Every function. One in `known` is read again only if it was replaced or is `stale`.
    pub fn scan(&self, known: &Functions, stale: impl Fn(&Function) -> bool) -> io::Result<Functions> {
        let mut listed = BTreeMap::new();
        for entry in std::fs::read_dir(self.join("sys/bus/pci/devices"))? {
            let entry = entry?;
            if let Some(address) = entry.file_name().to_str().and_then(|name| name.parse::<Address>().ok()) {
                listed.insert(address, entry.ino());
            }
        }
        // A PF lists its VFs, so it is out of date when any function has come or gone.
        let same_set = listed.keys().eq(known.keys());
        let iommufd = self.has_iommufd();
        let known_as = |address, incarnation| known.get(&address).filter(|it| it.incarnation == incarnation);
        let read = |address, incarnation, vf: Option<(Vf, &Function)>| {
            let before = known_as(address, incarnation);
            let function = self.read(address, incarnation, vf, before.map(|it| &**it), iommufd);
            before.filter(|before| ***before == function).cloned().unwrap_or_else(|| Arc::new(function))
        };
        let (mut found, mut unread) = (Functions::new(), Vec::new());
        // A VF's address follows its PF's, so its index is known by the time that it is met.
        let mut vfs = BTreeMap::new();
        for (address, incarnation) in listed {
            let before = known_as(address, incarnation);
            // While VFs are being removed, the PF's list ends at the first that has gone.
            let vf = vfs.get(&address).copied().or(before.and_then(|before| before.vf));
            let current = |before: &&Arc<Function>| {
                !stale(before) && before.vf == vf && (same_set || before.pf.is_none())
            };
            let function = match (before.filter(current), vf.filter(|vf| found.contains_key(&vf.parent))) {
                (Some(before), _) => before.clone(),
                (None, None) => read(address, incarnation, None),
                (None, Some(vf)) => {
                    unread.push((address, incarnation, vf));
                    continue;
                }
            };
            for (index, vf) in (0..).zip(function.pf.iter().flat_map(|pf| &pf.vfs)) {
                vfs.insert(*vf, Vf { parent: address, index });
            }
            found.insert(address, function);
        }
        let vfs = side_by_side(&unread, |&(address, incarnation, vf)| {
            (address, read(address, incarnation, Some((vf, &found[&vf.parent]))))
        });
        found.extend(vfs);
        Ok(found)
    }
}

/// `work` on each item, in order. A share whose thread cannot be started is done on this one.
fn side_by_side<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let threads = match items.len() / VFS_PER_THREAD {
        0 | 1 => 1,
        wanted => std::thread::available_parallelism().map_or(1, usize::from).min(wanted).min(MAX_THREADS),
    };
    let all = |share: &[T]| share.iter().map(&work).collect::<Vec<_>>();
    let mut shares = items.chunks(items.len().div_ceil(threads).max(1));
    std::thread::scope(|scope| {
        let own = shares.next().unwrap_or_default();
        let spawn = |share| std::thread::Builder::new().spawn_scoped(scope, move || all(share));
        let others: Vec<_> = shares.map(|share| (share, spawn(share))).collect();
        let mut done = all(own);
        for (share, thread) in others {
            done.extend(thread.ok().and_then(|thread| thread.join().ok()).unwrap_or_else(|| all(share)));
        }
        done
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_side_by_side_leaves_out_nothing_and_keeps_the_order() {
        for count in [0, 1, 511, 512, 513, 4099] {
            let items: Vec<usize> = (0..count).collect();
            assert_eq!(side_by_side(&items, |item| *item), items);
        }
    }
}
