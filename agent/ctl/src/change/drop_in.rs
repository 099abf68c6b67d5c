//! The file `conf.d/agentctl.toml`.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nix::fcntl::{Flock, FlockArg};

use crate::error::{Error, Result};
use crate::input;

pub(super) const NAME: &str = "agentctl.toml";

pub(super) struct DropIn {
    dir: PathBuf,
    /// `None` if there was no file.
    pub(super) text: Option<String>,
    _lock: Option<Flock<File>>,
}

impl DropIn {
    /// With a `lock` file, a second agentctl waits here until this one is dropped.
    pub(super) fn open(config: &Path, lock: Option<&Path>) -> Result<Self> {
        let lock = lock.map(|path| exclusive(path).map_err(|error| Error::file("lock", path, &error)));
        let mut drop_in = Self { _lock: lock.transpose()?, dir: config.with_file_name("conf.d"), text: None };
        let path = drop_in.path();
        if path.try_exists().map_err(|error| Error::file("read", &path, &error))? {
            drop_in.text = Some(input::read(&path)?);
        }
        Ok(drop_in)
    }

    pub(super) fn path(&self) -> PathBuf {
        self.dir.join(NAME)
    }

    pub(super) fn write(&self, text: &str) -> Result<()> {
        self.replace(text).map_err(|error| Error::file("write", &self.path(), &error))
    }

    /// Puts back what `open` found.
    pub(super) fn restore(&self) -> Result<()> {
        match &self.text {
            Some(text) => self.write(text),
            None => fs::remove_file(self.path()).map_err(|error| Error::file("remove", &self.path(), &error)),
        }
    }

    fn replace(&self, text: &str) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o755).create(&self.dir)?;
        // Its name does not end in .toml, so the agent never reads it.
        let mut file = tempfile::Builder::new().prefix(".agentctl").tempfile_in(&self.dir)?;
        file.write_all(text.as_bytes())?;
        file.as_file().set_permissions(Permissions::from_mode(0o644))?;
        file.as_file().sync_all()?;
        file.persist(self.path())?;
        File::open(&self.dir)?.sync_all()
    }
}

/// Whoever can open the file can hold the lock, so only its owner may.
fn exclusive(path: &Path) -> io::Result<Flock<File>> {
    let file = File::options().append(true).create(true).mode(0o600).open(path)?;
    Flock::lock(file, FlockArg::LockExclusive).map_err(|(_, errno)| errno.into())
}
