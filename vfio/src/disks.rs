//! Block devices, the functions behind them, and what the host does with them.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;

use crate::root::{link, names, text};
use crate::{Address, Node, Root};

/// A disk or a partition.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Disk {
    pub name: String,
    pub node: Option<Node>,
    /// More than one for an NVMe namespace with several paths.
    pub functions: Vec<Address>,
    pub used: Option<DiskUse>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum DiskUse {
    Mounted(String),
    Swap,
    /// Of a device-mapper, RAID, cache or loop device, or of a file system on several disks.
    Member(String),
}

impl Root {
    /// The disks of PCI functions. With `every_namespace`, the mounts of containers count too.
    pub fn disks(&self, every_namespace: bool) -> io::Result<Vec<Disk>> {
        let class = self.join("sys/class/block");
        let mut disks = Vec::new();
        let mut looped = Vec::new();
        for name in names(&class) {
            let folder = class.join(&name);
            if let Some(file) =
                name.starts_with("loop").then(|| text(&folder.join("loop/backing_file"))).flatten()
            {
                looped.push((file, name));
                continue;
            }
            let functions = self.functions_behind(&link(&folder).unwrap_or_default());
            if !functions.is_empty() {
                let node = text(&folder.join("dev")).and_then(|numbers| Node::parse(true, &numbers));
                let used = names(&folder.join("holders")).pop().map(DiskUse::Member);
                disks.push(Disk { name, node, functions, used });
            }
        }
        if disks.is_empty() {
            return Ok(disks);
        }
        let mounts = self.mount_tables(every_namespace)?;
        let swaps = text(&self.join("proc/swaps")).unwrap_or_default();
        let btrfs = self.join("sys/fs/btrfs");
        let pooled: Vec<_> =
            names(&btrfs).iter().flat_map(|id| names(&btrfs.join(id).join("devices"))).collect();
        for disk in &mut disks {
            let path = format!("/dev/{}", disk.name);
            let swap = || swaps.lines().any(|line| line.split_whitespace().next() == Some(&path));
            let looped = || looped.iter().find(|(file, _)| *file == path).map(|(_, name)| name.clone());
            disk.used = mount_point(&mounts, disk.node, &path)
                .map(DiskUse::Mounted)
                .or_else(|| swap().then_some(DiskUse::Swap))
                .or_else(|| {
                    pooled.contains(&disk.name).then(|| DiskUse::Member("a btrfs file system".into()))
                })
                .or_else(|| looped().map(DiskUse::Member))
                .or(disk.used.take());
        }
        Ok(disks)
    }

    /// With NVMe multipath a namespace lies under its subsystem, which links to its controllers.
    fn functions_behind(&self, target: &str) -> Vec<Address> {
        let Some(subsystem) = target.split("/nvme-subsystem/").nth(1).and_then(|rest| rest.split('/').next())
        else {
            return Address::owning(target).into_iter().collect();
        };
        let folder = self.join("sys/devices/virtual/nvme-subsystem").join(subsystem);
        let namespace = target.rsplit('/').find(|part| folder.join(part).join("multipath").is_dir());
        let paths = namespace.map_or(folder.clone(), |namespace| folder.join(namespace).join("multipath"));
        names(&paths).iter().filter_map(|name| Address::owning(&link(&paths.join(name))?)).collect()
    }

    fn mount_tables(&self, every_namespace: bool) -> io::Result<String> {
        let read =
            |path: &Path| std::fs::read(path).map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        // A sandbox hides some mounts from its own table, so init's comes first.
        let mut tables =
            read(&self.join("proc/1/mountinfo")).or_else(|_| read(&self.join("proc/self/mountinfo")))?;
        let mut seen = BTreeSet::new();
        for pid in if every_namespace { self.pids() } else { Vec::new() } {
            if link(&self.join(format!("proc/{pid}/ns/mnt"))).is_some_and(|namespace| seen.insert(namespace))
            {
                tables += &read(&self.join(format!("proc/{pid}/mountinfo"))).unwrap_or_default();
            }
        }
        Ok(tables)
    }
}

/// Some file systems show made-up device numbers, so the source's path counts too.
fn mount_point(mountinfo: &str, node: Option<Node>, path: &str) -> Option<String> {
    mountinfo.lines().find_map(|line| {
        let (mount, source) = line.split_once(" - ")?;
        let mut fields = mount.split(' ');
        let numbers = Node::parse(true, fields.nth(2)?);
        let ours = (node.is_some() && numbers == node)
            || source.split(' ').nth(1)?.split(':').any(|one| one == path);
        ours.then(|| fields.nth(1).map(|at| at.replace("\\040", " ")))?
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_is_found_by_numbers_or_by_source() {
        let table = "22 1 259:2 / / rw shared:1 - ext4 /dev/root rw\n\
                     31 22 0:33 / /my\\040data rw - bcachefs /dev/sda:/dev/sdb rw\n";
        assert_eq!(mount_point(table, Node::parse(true, "259:2"), "/dev/nvme0n1p2").as_deref(), Some("/"));
        assert_eq!(mount_point(table, Node::parse(true, "8:16"), "/dev/sdb").as_deref(), Some("/my data"));
        assert_eq!(mount_point(table, Node::parse(true, "8:1"), "/dev/sda1"), None);
    }
}
