//! The rules of a config, once parsed.

use std::sync::Arc;

use pcie_vfio::{Guid, Mac, VfSettings};

use super::{AddressPattern, Scope, Source};
use crate::model::{Assignment, Origin, PoolName, PoolSettings, Records, Resize};

#[derive(Debug, Default)]
pub(crate) struct Config {
    pub(crate) sources: Vec<Source>,
    pub(crate) sriov: Vec<Arc<SriovRule>>,
    pub(crate) rules: Vec<Arc<Rule>>,
    pub(crate) companions: Vec<CompanionRule>,
    /// The stored config is one that this release cannot read. That is not the same as having no rules.
    pub(crate) unknown: bool,
    pub(crate) metrics: Option<std::net::SocketAddr>,
    /// `[cluster] policies`, if a file has it.
    pub(crate) takes_policies: Option<bool>,
}

/// A `[[pool]]` or a `[[bind]]`.
#[derive(Debug, Clone)]
pub(crate) struct Rule {
    pub(crate) origin: Origin,
    pub(crate) assignment: Assignment,
    pub(crate) scope: Scope,
    pub(crate) whole_group: bool,
    pub(crate) force: Vec<AddressPattern>,
    pub(crate) settings: Arc<PoolSettings>,
    /// With this, the scope names the parents of its units.
    pub(crate) mediated: Option<Mediated>,
}

impl Rule {
    /// Whether a unit with that assignment has it from a placeholder in this rule's `name`.
    pub(crate) fn gave_name(&self, records: &Records, to: &Assignment) -> bool {
        let way = |it: &Assignment| (it.pool().map(|(_, serve)| serve), it.kind());
        self.settings.template.is_some()
            && way(&self.assignment) == way(to)
            && records.settings.get(&to.key()).is_some_and(|stored| stored.template == self.settings.template)
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Mediated {
    /// A name or an ID. Only slices that are found can be of any type.
    pub(crate) slice_type: Option<String>,
    pub(crate) count: SliceCount,
}

/// For each parent.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum SliceCount {
    Exactly(usize),
    Max,
    Found,
}

/// A `[[pool]]` with `companion_of`.
#[derive(Debug)]
pub(crate) struct CompanionRule {
    pub(crate) origin: Origin,
    pub(crate) name: PoolName,
    pub(crate) of: PoolName,
    pub(crate) scope: Scope,
}

#[derive(Debug)]
pub(crate) struct SriovRule {
    pub(crate) origin: Origin,
    pub(crate) id: String,
    pub(crate) scope: Scope,
    /// None for as many as the PF can have.
    pub(crate) vfs: Option<u16>,
    pub(crate) resize: Option<Resize>,
    /// Whether the PF is brought up and kept up.
    pub(crate) up: bool,
    pub(crate) mtu: Option<u32>,
    pub(crate) vf: VfRule,
}

#[derive(Debug, Default)]
pub(crate) struct VfRule {
    pub(crate) macs: Option<Addresses<Mac>>,
    pub(crate) guids: Option<Addresses<Guid>>,
    /// By VF index.
    pub(crate) vlans: Vec<u16>,
    pub(crate) mtu: Option<u32>,
    /// Those that are the same for all.
    pub(crate) settings: VfSettings,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Addresses<T> {
    Stable,
    /// By VF index.
    Listed(Vec<T>),
}
