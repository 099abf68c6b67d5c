//! Pieces of config. A key appended to a rule's text belongs to that rule.

use anyhow::Result;

use crate::lab::Lab;
use crate::machine::NICS;
use crate::pod::TOOL;

pub(super) const VF: &str = "example.com/vf";
pub(super) const GPU: &str = "example.com/gpu";
pub(super) const DISK: &str = "example.com/disk";

pub(super) fn sriov(nic: usize, count: usize) -> String {
    format!("[[sriov]]\nmatch = {{ address = {:?} }}\nvfs = {count}\n", NICS[nic])
}

pub(super) fn pool(name: &str, addresses: &[&str]) -> String {
    format!("[[pool]]\nname = {name:?}\nmatch = {{ address = {addresses:?} }}\n")
}

pub(super) fn bind(addresses: &[&str]) -> String {
    format!("[[bind]]\nmatch = {{ address = {addresses:?} }}\n")
}

/// Makes VFs on the first NIC, and offers them all as `VF`.
pub(super) fn vf_pool(count: usize) -> String {
    format!("{}[[pool]]\nname = {VF:?}\nmatch = {{ parent = {:?} }}\n", sriov(0, count), NICS[0])
}

/// Hooks whose runs `Lab::steps` reads.
pub(super) fn hooks() -> String {
    format!("prepare = [{TOOL:?}, \"note\", \"prepare\"]\nrelease = [{TOOL:?}, \"note\", \"release\"]\n")
}

impl Lab {
    /// Applies a config, and waits until the node has these counts.
    pub(super) fn offer(&self, config: &str, counts: &[(&str, usize)]) -> Result<()> {
        self.configure(config)?;
        counts.iter().try_for_each(|&(resource, count)| self.await_allocatable(resource, count))
    }
}
