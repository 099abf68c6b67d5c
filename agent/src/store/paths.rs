//! Where the records are kept, and who has the right to them.

use std::collections::BTreeMap;
use std::fs::{DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::model::Unreadable;

/// Each record's JSON. sled's cache shares these bytes, so they are in memory once.
pub(super) type Rows = BTreeMap<String, sled::IVec>;

#[derive(Clone)]
pub(crate) struct Paths {
    pub(crate) folder: PathBuf,
    pub(crate) fallback: PathBuf,
}

impl Paths {
    pub(crate) fn new(root: &pcie_vfio::Root, folder: &Path) -> Self {
        Self { folder: folder.to_owned(), fallback: root.join("run/pcie-agent/state.json") }
    }

    pub(super) fn db(&self) -> PathBuf {
        self.folder.join("sled")
    }

    pub(super) fn copy(&self) -> PathBuf {
        self.folder.join("state.json")
    }
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("the state in {} is from a newer release: {why}\n  help: install that release again; nothing has been changed", path.display())]
    Newer { path: PathBuf, why: Unreadable },
    #[error("another agent has the state in {}\n  help: stop it, or give this one its own --state-dir", .0.display())]
    Taken(PathBuf),
    #[error("cannot use {}\n  help: check that it is a folder that this user can write to, or give --state-dir", path.display())]
    Folder { path: PathBuf, source: io::Error },
}

/// The right to a state folder.
pub(crate) struct FolderLock(#[expect(dead_code, reason = "held, never read")] File);

impl FolderLock {
    /// Locks the folder itself, which needs no room on the disk.
    pub(crate) fn take(folder: &Path) -> Result<Self, Error> {
        let open =
            DirBuilder::new().recursive(true).mode(0o750).create(folder).and_then(|()| File::open(folder));
        let file = open.map_err(|source| Error::Folder { path: folder.to_owned(), source })?;
        if lock_soon(&file) { Ok(Self(file)) } else { Err(Error::Taken(folder.to_owned())) }
    }
}

/// Waits for up to 2 s, since an agent that was just killed, or a child that it had forked, may not be quite gone.
pub(super) fn lock_soon(file: &File) -> bool {
    (0..200).any(|_| file.try_lock().inspect_err(|_| std::thread::sleep(Duration::from_millis(10))).is_ok())
}
