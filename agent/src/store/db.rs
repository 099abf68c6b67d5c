//! sled, used so that a commit survives a power cut and a crash cannot keep it from opening.

use std::cell::Cell;
use std::fs::File;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use pcie_agent_api::files::check_size;
use sled::IVec;

use super::Rows;
use super::paths::lock_soon;

const SEQUENCE: &str = "#sequence";
/// Each start reads the whole log, so it is kept short.
const SLACK_BYTES: u64 = 4 << 20;
/// The agent lets no file grow to this, so a larger one is damaged.
const MAX_BYTES: u64 = 1 << 30;

pub(super) struct Db {
    /// Always there until the drop.
    db: Option<sled::Db>,
    log: File,
}

thread_local! {
    static GUARDED: Cell<bool> = const { Cell::new(false) };
}

/// sled panics on some damage and on some errors of the disk.
fn guarded<T>(work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let outer = GUARDED.replace(true);
    let result = catch_unwind(AssertUnwindSafe(work));
    GUARDED.set(outer);
    result.unwrap_or_else(|_| Err(io::Error::other("sled has panicked")))
}

/// Whether a panic on this thread would be caught and taken for an error of the store.
pub(crate) fn is_in_sled() -> bool {
    GUARDED.get()
}

/// sled frees a replaced node only as later operations pass by, and an idle agent makes none.
pub(crate) fn free_garbage() {
    (0..256).for_each(|_| sled::pin().flush());
}

impl Db {
    /// With the number of its last commit, and its rows.
    pub(super) fn open(folder: &Path) -> io::Result<(Self, u64, Rows)> {
        // sled tries its lock only once, and that failure cannot be told from damage.
        if let Some(log) = File::open(folder.join("db")).ok().filter(lock_soon) {
            log.unlock()?;
        }
        for entry in std::fs::read_dir(folder)?.flatten() {
            check_size(entry.metadata()?.len(), MAX_BYTES)?;
            // A snapshot that was being written when the last agent died would be taken for the newest.
            if entry.path().extension().is_some_and(|it| it == "generating") {
                std::fs::remove_file(entry.path())?;
            }
        }
        guarded(|| {
            // The rows are in memory already, and without the flusher an idle agent writes nothing.
            let db = sled::Config::new().path(folder).cache_capacity(64 << 10).flush_every_ms(None).open()?;
            let (mut sequence, mut rows) = (0, Rows::new());
            for row in db.iter() {
                let (key, value) = row?;
                match str::from_utf8(&key).map_err(io::Error::other)? {
                    SEQUENCE => sequence = serde_json::from_slice(&value)?,
                    key => drop(rows.insert(key.into(), value)),
                }
            }
            Ok((Self { db: Some(db), log: File::open(folder.join("db"))? }, sequence, rows))
        })
    }

    /// A new one with these rows, in place of whatever is there.
    pub(super) fn create(folder: &Path, sequence: u64, rows: &Rows) -> io::Result<Self> {
        let _absent = std::fs::remove_dir_all(folder).or_else(|_| std::fs::remove_file(folder));
        std::fs::create_dir_all(folder)?;
        let (db, ..) = Self::open(folder)?;
        // One batch would hold every replaced node until its end. Without its number, which comes
        // last, a database that is half filled counts as older than any copy.
        let tree = db.db.as_ref().ok_or(io::ErrorKind::NotConnected)?;
        guarded(|| rows.iter().try_for_each(|(key, value)| Ok(tree.insert(key, value).map(drop)?)))?;
        db.write(sequence, &[])?;
        for path in [&folder.join("conf"), folder, folder.parent().unwrap_or(folder)] {
            File::open(path)?.sync_all()?;
        }
        Ok(db)
    }

    pub(super) fn write(&self, sequence: u64, changes: &[(String, Option<IVec>)]) -> io::Result<()> {
        let mut batch = sled::Batch::default();
        batch.insert(SEQUENCE, sequence.to_string().as_bytes());
        for (key, value) in changes {
            match value {
                Some(value) => batch.insert(key.as_bytes(), value),
                None => batch.remove(key.as_bytes()),
            }
        }
        let db = self.db.as_ref().ok_or(io::ErrorKind::NotConnected)?;
        guarded(|| Ok(db.apply_batch(batch).and_then(|()| db.flush())?))?;
        // sled's flush calls sync_file_range, which commits neither metadata nor the drive's cache.
        self.log.sync_data()
    }

    pub(super) fn is_bloated(&self, live_bytes: u64) -> bool {
        self.log.metadata().is_ok_and(|log| log.len() > SLACK_BYTES + 8 * live_bytes)
    }
}

impl Drop for Db {
    fn drop(&mut self) {
        let _ = guarded(|| Ok(self.db.take().map(drop)));
    }
}
