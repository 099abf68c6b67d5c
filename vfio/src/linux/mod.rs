//! The running kernel.

mod events;
mod handles;
mod heap;
mod netlink;
mod network;
mod probe;
mod vfs;

use std::fs::OpenOptions;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

pub use heap::{limit_heap_arenas, trim_heap};

use crate::{Event, Handle, Kernel, Network, Op, OpError, Reply, Root};

pub struct Linux {
    root: Root,
}

impl Linux {
    pub fn host() -> Self {
        Self { root: Root::new("/") }
    }
}

impl Kernel for Linux {
    fn root(&self) -> &Root {
        &self.root
    }

    fn perform(&self, op: &Op) -> Result<Reply, OpError> {
        let root = &self.root;
        match op {
            Op::ReadOverride { address } => {
                let text = std::fs::read_to_string(root.device(*address).join("driver_override"))?;
                return Ok(Reply::Override(
                    Some(text.trim()).filter(|text| *text != "(null)").and_then(|text| text.parse().ok()),
                ));
            }
            Op::ReadVfs { pf } => return Ok(Reply::Vfs(vfs::read(root, *pf)?)),
            Op::Probe { group, functions } => return probe::probe(root, *group, functions).map(Reply::Probe),
            // A lone newline clears the override; an empty write would do nothing.
            Op::SetOverride { address, driver } => {
                let name = driver.as_ref().map_or("", |driver| driver.as_str());
                write(&root.device(*address).join("driver_override"), name)?;
            }
            Op::Unbind { address, driver } => write(&root.driver(driver).join("unbind"), address)?,
            Op::Bind { address, driver } => write(&root.driver(driver).join("bind"), address)?,
            Op::Reprobe { address } => write(&root.join("sys/bus/pci/drivers_probe"), address)?,
            Op::SetAutoprobe { pf, on } => {
                write(&root.device(*pf).join("sriov_drivers_autoprobe"), u8::from(*on))?
            }
            Op::SetVfCount { pf, count } => write(&root.device(*pf).join("sriov_numvfs"), count)?,
            Op::ConfigureVf { pf, index, settings } => vfs::configure(root, *pf, *index, *settings)?,
            Op::Reset { address } => write(&root.device(*address).join("reset"), 1)?,
            Op::ClaimDisk { name } => {
                // sysfs writes the slash of a name such as cciss/c0d0 as an exclamation mark.
                let node = root.join("dev").join(name.replace('!', "/"));
                OpenOptions::new().read(true).custom_flags(libc::O_EXCL | libc::O_NONBLOCK).open(node)?;
            }
            Op::SetOwner { node, owner } => {
                std::os::unix::fs::lchown(root.join(node), Some(owner.uid), Some(owner.gid))?
            }
        }
        Ok(Reply::Done)
    }

    fn network(&self) -> io::Result<Network> {
        network::read()
    }

    fn foreign_uppers(&self) -> std::collections::BTreeMap<String, String> {
        network::foreign_uppers()
    }

    fn handles(&self) -> io::Result<Vec<Handle>> {
        handles::read(&self.root)
    }

    fn watch(&self, sink: Box<dyn Fn(Event) + Send>) -> io::Result<()> {
        events::watch(self.root.clone(), sink)
    }
}

/// sysfs takes a value in one write.
fn write(path: &Path, value: impl std::fmt::Display) -> io::Result<()> {
    OpenOptions::new().write(true).open(path)?.write_all(format!("{value}\n").as_bytes())
}
