//! The host's processes, as files under `/proc`.

use crate::root::{names, text};
use crate::{Address, Root};

impl Root {
    pub fn pids(&self) -> Vec<u32> {
        names(&self.join("proc")).iter().filter_map(|name| name.parse().ok()).collect()
    }

    /// Its short name. The command line may hold secrets, and reading it can block.
    pub fn command(&self, pid: u32) -> Option<String> {
        text(&self.join(format!("proc/{pid}/comm")))
    }

    pub fn cgroups(&self, pid: u32) -> Option<String> {
        text(&self.join(format!("proc/{pid}/cgroup")))
    }

    /// Whether a function's interface is in the network namespace of a process, going by the sysfs
    /// that the process has mounted.
    pub fn sees_netdev(&self, pid: u32, address: Address) -> bool {
        !names(&self.join(format!("proc/{pid}/root/sys/bus/pci/devices/{address}/net"))).is_empty()
    }
}
