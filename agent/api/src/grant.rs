//! The Allocate reply. The shim makes it too, when the agent does not answer.

use std::fmt;

use crate::{Grant, Pool};

/// The names of a pool's variables: KubeVirt's, DPDK's, and the one with details.
pub fn variables(pool: &str) -> [String; 3] {
    let name = pool.to_ascii_uppercase().replace(['/', '.'], "_");
    [format!("PCI_RESOURCE_{name}"), format!("PCIDEVICE_{name}"), format!("PCIDEVICE_{name}_INFO")]
}

#[derive(Debug, PartialEq, Eq)]
pub struct UnknownUnit {
    pool: String,
    id: String,
}

impl fmt::Display for UnknownUnit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} is not a unit of {}; `agentctl list` shows those that are", self.id, self.pool)
    }
}

impl std::error::Error for UnknownUnit {}

impl Pool {
    /// What a container gets for these units.
    ///
    /// An error here would kill the pod for good, so health is not looked at, and with CDI neither
    /// is membership: `Prepare`, which the kubelet retries, refuses what must not start.
    pub fn grant(&self, ids: &[String]) -> Result<Grant, UnknownUnit> {
        let [kubevirt, dpdk, info] = variables(&self.name);
        let mut grant = Grant::default();
        grant.variables.extend([(kubevirt, ids.join(",")), (dpdk, ids.join(","))]);
        if let Some(kind) = &self.cdi_kind {
            grant.cdi_names = ids.iter().map(|id| format!("{kind}={id}")).collect();
            return Ok(grant);
        }
        let mut entries = Vec::new();
        for id in ids {
            let unit = self.units.iter().find(|unit| unit.id == *id);
            let unit = unit.ok_or_else(|| UnknownUnit { pool: self.name.clone(), id: id.clone() })?;
            entries.push(format!("\"{}\":{}", unit.id, unit.info));
            for node in &unit.nodes {
                if !grant.nodes.contains(node) {
                    grant.nodes.push(node.clone());
                }
            }
        }
        entries.sort();
        grant.variables.insert(info, format!("{{{}}}", entries.join(",")));
        Ok(grant)
    }
}
