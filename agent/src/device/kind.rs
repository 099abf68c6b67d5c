//! Each question that the controllers have for a kind of unit.

use std::sync::Arc;

use pcie_vfio::{Address, Function, ParseError};

use super::{Acquire, Host, Neighbour, Readiness, ResetPlan, host_driver, slice, vfio_pci};
use crate::model::*;

/// The ID of a unit whose primary function this is. Other device plugins name a function the same way.
pub(crate) fn function_id(address: Address) -> UnitId {
    address.to_string().parse().expect("an address has at most 36 characters")
}

/// The function that an ID names, if it names one.
pub(crate) fn function_of(id: UnitId) -> Option<Address> {
    id.as_str().parse().ok()
}

/// An ID from outside, in the one spelling that the agent uses. It fails for text that no kind has for an ID.
pub(crate) fn parse_id(text: &str) -> Result<UnitId, ParseError> {
    match text.strip_prefix("pci-") {
        // Its name as a DRA device.
        Some(name) => {
            name.parse().or_else(|_| name.replacen('-', ":", 2).replace('-', ".").parse()).map(function_id)
        }
        None => text.parse().map(function_id),
    }
}

/// `expected_vfs` is the count that its PF is about to have. `given` is set once the kubelet has picked it.
pub(crate) fn readiness(
    host: Host<'_>,
    health: &HealthSample,
    unit: &UnitRecord,
    settings: &PoolSettings,
    expected_vfs: u16,
    given: bool,
) -> Readiness {
    let unmade =
        (unit.assignment.kind() == Kind::Slice).then(|| slice::absence(host, unit.primary())).flatten();
    if let Some(fault) =
        unmade.or_else(|| unit.functions.iter().find_map(|it| absence(host, it, expected_vfs)))
    {
        return fault;
    }
    let primary = &host.inventory.functions[&unit.primary()];
    let unbound = |pf: &Function| health.functions.get(&pf.address).is_some_and(|pf| pf.pf_unbound);
    match (primary.vf.and_then(|vf| host.inventory.functions.get(&vf.parent)), unit.assignment.kind()) {
        (Some(pf), _) if unbound(pf) => Readiness::Broken(Reason::PfUnbound(pf.address)),
        (Some(pf), Kind::VfioPci) if pf.on_vfio() => Readiness::Broken(Reason::PfOnVfio(pf.address)),
        (_, Kind::VfioPci) => vfio_pci::readiness(host.inventory, primary, unit, settings),
        (_, Kind::HostDriver) => host_driver::readiness(host, primary, given),
        (_, Kind::Slice) => slice::readiness(primary),
    }
}

fn absence(host: Host<'_>, known: &Fingerprint, expected_vfs: u16) -> Option<Readiness> {
    let Some(function) = host.inventory.functions.get(&known.address) else {
        return Some(match known.vf.and_then(|vf| Some((vf, host.inventory.pf(vf.parent)?))) {
            Some((vf, _)) if vf.index < expected_vfs => Readiness::Repairing(Reason::NoSuchVf(vf)),
            // Whoever made its VFs may yet make them again.
            Some((vf, pf)) if pf.vfs.is_empty() => Readiness::Broken(Reason::NoSuchVf(vf)),
            _ => Readiness::Lost(Reason::Gone(known.address)),
        });
    };
    match host.records.functions.get(&known.address).filter(|_| function.readable) {
        Some(record) if record.fingerprint.matches(known) => None,
        Some(record) => {
            Some(Readiness::Lost(Reason::Replaced([known.clone(), record.fingerprint.clone()].into())))
        }
        None => Some(Readiness::Broken(Reason::Unreadable(known.address))),
    }
}

impl Kind {
    /// Whether the agent keeps its functions on vfio-pci or a variant. They are then whole IOMMU groups.
    pub(crate) fn is_on_vfio(self) -> bool {
        self == Self::VfioPci
    }

    /// Whether its holder opens it through VFIO. Nothing has then reset it when it is found.
    pub(crate) fn has_vfio_nodes(self) -> bool {
        self != Self::HostDriver
    }

    /// Whether its holder takes its network interface into a namespace.
    pub(crate) fn lends_interface(self) -> bool {
        self == Self::HostDriver
    }

    /// Why the function cannot be such a unit, whatever the host does with it.
    pub(crate) fn refusal(
        self,
        inventory: &Inventory,
        function: &Function,
        settings: &PoolSettings,
        role: &dyn Fn(&Function) -> Neighbour,
    ) -> Option<Refusal> {
        match self {
            Self::VfioPci => vfio_pci::refusal(inventory, function, settings, role),
            Self::HostDriver => host_driver::refusal(function, role(function)),
            Self::Slice => slice::refusal(inventory, function),
        }
    }

    pub(crate) fn acquire(
        self,
        host: Host<'_>,
        functions: &[Arc<Function>],
        settings: &PoolSettings,
    ) -> Acquire {
        match self {
            Self::VfioPci => vfio_pci::acquire(functions, settings),
            Self::HostDriver => host_driver::acquire(host, &functions[0]),
            Self::Slice => Acquire::Nothing,
        }
    }

    pub(crate) fn reset_plan(
        self,
        host: Host<'_>,
        functions: &[Arc<Function>],
        policy: ResetPolicy,
    ) -> ResetPlan {
        match self {
            _ if policy == ResetPolicy::Never || functions.is_empty() => ResetPlan::None,
            Self::VfioPci => vfio_pci::reset_plan(host, functions),
            Self::HostDriver => host_driver::reset_plan(&functions[0], policy),
            Self::Slice => slice::reset_plan(host, &functions[0]),
        }
    }
}
