use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use nix::fcntl::{AtFlags, OFlag, open, openat};
use nix::sys::stat::Mode;
use nix::unistd::{AccessFlags, faccessat};

use crate::{Address, Driver};

/// The folder that holds `sys`, `proc` and `dev`: `/`, or a captured or made-up tree.
#[derive(Debug, Clone)]
pub struct Root(PathBuf);

impl Root {
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self(path.into())
    }

    /// Where a path of the host lies under this root.
    pub fn join(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = path.as_ref();
        self.0.join(path.strip_prefix("/").unwrap_or(path))
    }

    pub(crate) fn device(&self, address: Address) -> PathBuf {
        self.join(format!("sys/bus/pci/devices/{address}"))
    }

    pub(crate) fn driver(&self, driver: &Driver) -> PathBuf {
        self.join("sys/bus/pci/drivers").join(driver.as_str())
    }

    pub fn has_driver(&self, driver: &Driver) -> bool {
        self.driver(driver).is_dir()
    }

    pub fn boot_id(&self) -> Option<String> {
        text(&self.join("proc/sys/kernel/random/boot_id"))
    }

    pub fn machine_id(&self) -> Option<String> {
        text(&self.join("etc/machine-id")).filter(|id| !id.is_empty())
    }
}

/// A whole file, trimmed. Attributes come and go with their devices, so absence is no error.
pub(crate) fn text(path: &Path) -> Option<String> {
    std::fs::read(path).ok().map(|bytes| String::from_utf8_lossy(&bytes).trim().to_owned())
}

/// The names in a folder, in order.
pub(crate) fn names(path: &Path) -> Vec<String> {
    let entries = std::fs::read_dir(path).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    names.sort();
    names
}

pub(crate) fn link(path: &Path) -> Option<String> {
    std::fs::read_link(path).ok().map(|target| target.to_string_lossy().into_owned())
}

/// An open folder of short attributes. A scan reads thousands, and walks the path only once.
pub(crate) struct Folder(OwnedFd);

impl Folder {
    pub(crate) fn open(path: &Path) -> nix::Result<Self> {
        open(path, OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC, Mode::empty()).map(Self)
    }

    pub(crate) fn file(&self, name: &str) -> Option<File> {
        // A FIFO in a captured tree must not stop the scan.
        let flags = OFlag::O_RDONLY | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK;
        openat(self.0.as_fd(), name, flags, Mode::empty()).ok().map(File::from)
    }

    pub(crate) fn read<T>(&self, name: &str, parse: impl FnOnce(&str) -> Option<T>) -> Option<T> {
        let mut buffer = [0; 1024];
        let length = self.file(name)?.read(&mut buffer).ok()?;
        parse(str::from_utf8(&buffer[..length]).ok()?.trim())
    }

    pub(crate) fn number<T: std::str::FromStr>(&self, name: &str) -> Option<T> {
        self.read(name, |text| text.parse().ok())
    }

    /// The last part of a link's target.
    pub(crate) fn target<T: std::str::FromStr>(&self, name: &str) -> Option<T> {
        // nix would take 4 KiB for each, from an allocator that the threads of a scan share.
        let target = rustix::fs::readlinkat(&self.0, name, Vec::new()).ok()?;
        Path::new(target.to_str().ok()?).file_name()?.to_str()?.parse().ok()
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        faccessat(self.0.as_fd(), name, AccessFlags::F_OK, AtFlags::empty()).is_ok()
    }
}
