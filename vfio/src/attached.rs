//! What host drivers have made of each function: interfaces, serials and character devices.

use std::collections::BTreeMap;

use crate::root::{link, names, text};
use crate::{Address, Node, Root};

/// A network interface and all that is stacked on it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Netdev {
    pub name: String,
    pub uppers: Vec<Netdev>,
}

/// The kernel allows no deeper stack of interfaces.
const MAX_NESTING: u8 = 8;
const NVIDIA_MAJOR: u32 = 195;

impl Root {
    /// The entries of a class, with the function that each lies under.
    fn class(&self, folder: &str) -> impl Iterator<Item = (Address, String, String)> {
        let folder = self.join(folder);
        names(&folder).into_iter().filter_map(move |name| {
            let target = link(&folder.join(&name))?;
            Some((Address::owning(&target)?, name, target))
        })
    }

    /// The interfaces in this network namespace.
    pub fn netdevs(&self) -> BTreeMap<Address, Vec<Netdev>> {
        let mut found = BTreeMap::<_, Vec<_>>::new();
        for (address, name, _) in self.class("sys/class/net") {
            found.entry(address).or_default().push(self.netdev(name, MAX_NESTING));
        }
        found
    }

    fn netdev(&self, name: String, depth: u8) -> Netdev {
        let entries = if depth == 0 { Vec::new() } else { names(&self.join("sys/class/net").join(&name)) };
        let uppers = entries.iter().filter_map(|entry| entry.strip_prefix("upper_"));
        Netdev { uppers: uppers.map(|upper| self.netdev(upper.to_owned(), depth - 1)).collect(), name }
    }

    pub fn nvme_serials(&self) -> BTreeMap<Address, String> {
        let serial = |(address, name, _): (Address, String, String)| {
            let serial = text(&self.join("sys/class/nvme").join(name).join("serial"))?;
            (!serial.is_empty()).then_some((address, serial))
        };
        self.class("sys/class/nvme").filter_map(serial).collect()
    }

    /// The character devices of host drivers, each with its name.
    pub fn char_devices(&self) -> Vec<(Address, Node, String)> {
        let mut found: Vec<_> = self
            .class("sys/dev/char")
            .filter(|(_, _, target)| !target.contains("/vfio-dev/"))
            .filter_map(|(address, numbers, target)| {
                Some((address, Node::parse(false, &numbers)?, target.rsplit('/').next()?.to_owned()))
            })
            .collect();
        // NVIDIA's driver keeps its nodes out of sysfs.
        let gpus = self.join("proc/driver/nvidia/gpus");
        found.extend(names(&gpus).iter().filter_map(|gpu| {
            let about = text(&gpus.join(gpu).join("information"))?;
            let minor =
                about.lines().find_map(|line| line.strip_prefix("Device Minor:"))?.trim().parse().ok()?;
            Some((
                gpu.parse().ok()?,
                Node { block: false, major: NVIDIA_MAJOR, minor },
                format!("nvidia{minor}"),
            ))
        }));
        found
    }

    /// The names of each function's RDMA devices (`mlx5_2`) and of its nodes in `/dev/infiniband`.
    pub fn rdma_devices(&self) -> BTreeMap<Address, Vec<String>> {
        let mut found = BTreeMap::<_, Vec<_>>::new();
        for class in ["sys/class/infiniband", "sys/class/infiniband_verbs", "sys/class/infiniband_mad"] {
            for (address, name, _) in self.class(class) {
                found.entry(address).or_default().push(name);
            }
        }
        found
    }
}
