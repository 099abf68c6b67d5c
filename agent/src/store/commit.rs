//! Writes each commit to the best place that takes it.

use std::io;
use std::time::Duration;

use pcie_agent_api::service::chain;

use super::db::Db;
use super::open::{Integrity, Loaded, Opened, open};
use super::{Error, FolderLock, Paths, Rows, copy};
use crate::model::{Change, Issue, Problem, Records};

/// How far the copy may lag, for changes that the kubelet could tell of again.
const COPY_LAG: Duration = Duration::from_millis(250);
const DISK_RETRY: Duration = Duration::from_secs(5);

/// Where in a commit the store is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CommitPoint {
    Before,
    /// sled has it, and the copy has not.
    Between,
    After,
}

pub(crate) type Found = (Store, Records, Integrity);

pub(crate) struct Store {
    paths: Paths,
    _lock: FolderLock,
    db: Option<Db>,
    pub(super) rows: Rows,
    pub(super) sequence: u64,
    /// How soon to write the copy or, without a database, to try the disk again.
    due: Option<Duration>,
    damage: Option<Problem>,
    disk_error: Option<String>,
    /// The fallback has failed too, so no copy has the last commit.
    unsaved: bool,
    /// The format, commit number and rows that an earlier release left, until they are saved for going back.
    earlier: Option<(u32, u64, Rows)>,
    on_commit: fn(CommitPoint),
}

impl Store {
    pub(crate) fn open(paths: Paths, lock: FolderLock, on_commit: fn(CommitPoint)) -> Result<Found, Error> {
        let Opened { db, loaded: Loaded { sequence, rows, records, .. }, integrity, damage, copy_is_behind } =
            open(&paths)?;
        let earlier = records.migrated_from.map(|format| (format, sequence, rows.clone()));
        // A new database is made after the first commit, so that it has what follows from any damage.
        let due = db.is_none().then_some(DISK_RETRY);
        let mut store = Self {
            paths,
            _lock: lock,
            db,
            rows,
            sequence,
            due,
            damage,
            disk_error: None,
            unsaved: false,
            earlier,
            on_commit,
        };
        // Nothing is written to the disk in the new format until the records are saved in the old one.
        if let Err(error) = store.save_earlier() {
            store.fall_back(&error);
        }
        if copy_is_behind {
            store.write_copy();
        }
        Ok((store, records, integrity))
    }

    /// Returns whether these changes, and all before them, are safe from a crash of the agent.
    pub(crate) fn commit(&mut self, changes: Vec<Change>) -> bool {
        if changes.is_empty() {
            return !self.unsaved || self.write_fallback();
        }
        (self.on_commit)(CommitPoint::Before);
        self.sequence += 1;
        let urgent = !changes.iter().all(Records::is_recoverable);
        let changes: Vec<_> = changes.into_iter().map(|(key, value)| (key, value.map(Into::into))).collect();
        let written = self.db.as_ref().map(|db| db.write(self.sequence, &changes));
        for (key, value) in changes {
            match value {
                Some(value) => self.rows.insert(key, value),
                None => self.rows.remove(&key),
            };
        }
        let safe = match written {
            Some(Ok(())) => {
                (self.on_commit)(CommitPoint::Between);
                self.due = self.due.or(Some(COPY_LAG));
                if urgent {
                    self.write_copy();
                }
                !self.unsaved
            }
            Some(Err(error)) => self.fall_back(&error),
            None if self.disk_error.is_some() => self.write_fallback(),
            None => self.rebuild().map(|()| true).unwrap_or_else(|error| self.fall_back(&error)),
        };
        (self.on_commit)(CommitPoint::After);
        safe
    }

    /// How soon [`Self::sync`] should be called, if it has something to do.
    pub(crate) fn sync_within(&self) -> Option<Duration> {
        self.due
    }

    /// Brings the copy up to date, keeps the database small, and returns to a disk that was full.
    pub(crate) fn sync(&mut self) {
        if self.due.is_some() {
            self.write_copy();
        }
    }

    /// Has every commit so far outlive damage to the database. Without one, the fallback has them all.
    /// False if neither the copy nor the fallback has taken them.
    pub(crate) fn catch_up(&mut self) -> bool {
        if self.db.is_some() {
            self.sync();
        }
        !self.unsaved
    }

    fn write_copy(&mut self) {
        self.due = None;
        let live = self.rows.iter().map(|(key, value)| (key.len() + value.len()) as u64).sum();
        let written = match self.db.as_ref().filter(|db| !db.is_bloated(live)) {
            Some(_) => copy::write(&self.paths.copy(), self.sequence, false, &self.rows),
            None => self.rebuild(),
        };
        if let Err(error) = written {
            self.fall_back(&error);
        }
    }

    /// sled never shrinks, and is of no use after a failed write. A new one is made while an exact
    /// copy stands in for it.
    fn rebuild(&mut self) -> io::Result<()> {
        self.db = None;
        self.save_earlier()?;
        copy::write(&self.paths.copy(), self.sequence, true, &self.rows)?;
        let db = Db::create(&self.paths.db(), self.sequence, &self.rows)?;
        copy::write(&self.paths.copy(), self.sequence, false, &self.rows)?;
        let _ = std::fs::remove_file(&self.paths.fallback);
        (self.db, self.disk_error, self.due, self.unsaved) = (Some(db), None, None, false);
        Ok(())
    }

    fn save_earlier(&mut self) -> io::Result<()> {
        let Some((format, sequence, rows)) = &self.earlier else { return Ok(()) };
        let path = self.paths.folder.join(format!("state.format-{format}.json"));
        // Not exact, so that the release which reads it resets every free unit and looks for holders anew.
        copy::write_as(*format, &path, *sequence, false, rows).map(|()| self.earlier = None)
    }

    fn fall_back(&mut self, error: &io::Error) -> bool {
        (self.db, self.disk_error, self.due) = (None, Some(chain(error)), Some(DISK_RETRY));
        self.write_fallback()
    }

    fn write_fallback(&mut self) -> bool {
        let written = copy::write(&self.paths.fallback, self.sequence, true, &self.rows);
        self.unsaved = written.is_err();
        !self.unsaved
    }

    /// An operator has seen the damage.
    pub(crate) fn acknowledge(&mut self) {
        self.damage = None;
    }

    pub(crate) fn problems(&self) -> impl Iterator<Item = Problem> {
        let (Paths { folder, fallback }, fallback_works) = (self.paths.clone(), !self.unsaved);
        let full = |error| Issue::StoreUnwritable { folder, error, fallback, fallback_works }.general();
        self.damage.clone().into_iter().chain(self.disk_error.clone().map(full))
    }
}
