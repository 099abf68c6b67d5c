//! What the outside is shown: the pools for the kubelet's side, and what the generated files need.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use pcie_vfio::{Address, Class, DeviceId, Driver, Function, Slice, Vf};

use crate::controller::{NodeStatus, UnitStatus};
use crate::device::{ClaimedUnits, Grant, function_id, holds_data, vfio_driver};
use crate::model::*;
use crate::planner::Planner;

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Offer {
    /// Every configured pool, even an empty one, and every pool that still has a unit.
    pub(crate) pools: Vec<PoolOffer>,
    /// The functions that udev keeps from their host drivers at boot, each with its VFIO driver.
    pub(crate) early: Vec<(Fingerprint, Driver)>,
    pub(crate) unerased: Unerased,
    /// The VFs that udev keeps from the host's network manager.
    pub(crate) for_pods: BTreeSet<Address>,
}

/// The drives that hold a tenant's data, which udev keeps from the host.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Unerased {
    /// Each with its VFIO driver. Whatever then turns up there is asked for its serial through VFIO.
    pub(crate) functions: Vec<(Fingerprint, Driver)>,
    pub(crate) serials: BTreeSet<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct PoolOffer {
    pub(crate) name: PoolName,
    pub(crate) serve: Serve,
    pub(crate) settings: Arc<PoolSettings>,
    /// In the order of their IDs.
    pub(crate) units: Vec<UnitOffer>,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct UnitOffer {
    pub(crate) id: UnitId,
    pub(crate) unhealthy: Option<Reason>,
    pub(crate) lost: bool,
    pub(crate) grant: Option<Arc<Grant>>,
    /// The units of the container that was given it last, if that has several.
    pub(crate) together: Vec<UnitId>,
    pub(crate) numa: Option<u32>,
    pub(crate) path: Option<(Arc<str>, Arc<[Address]>)>,
    pub(crate) model: (DeviceId, Class),
    pub(crate) vf: Option<Vf>,
    pub(crate) serial: Option<String>,
    pub(crate) is_mdev: bool,
    pub(crate) slice: Option<Slice>,
    /// The unit's own ID, for a companion and for a unit that has one.
    pub(crate) card: Option<UnitId>,
}

impl UnitOffer {
    pub(crate) fn unit(&self) -> UnitId {
        self.card.unwrap_or(self.id)
    }

    fn companion(
        &self,
        records: &Records,
        pool: &PoolName,
        address: Address,
        function: Option<&Function>,
    ) -> Self {
        let of_others =
            self.together.iter().filter_map(|id| records.units.get(id)).flat_map(|it| &it.companions);
        Self {
            id: function_id(address),
            grant: self
                .grant
                .as_ref()
                .zip(function)
                .map(|(grant, function)| grant.for_companion(function).into()),
            together: of_others.filter(|(own, _)| own == pool).map(|(_, at)| function_id(*at)).collect(),
            ..self.clone()
        }
    }
}

impl PoolOffer {
    /// Kata finds a device by `<resource>=<ID>`, so the kind is the pool's name wherever CDI allows
    /// it. CDI wants a letter first, and its library breaks on a part of one character.
    pub(crate) fn cdi_kind(&self) -> String {
        let allowed = |part: &str| part.len() > 1 && part.starts_with(|c: char| c.is_ascii_alphabetic());
        match self.name.as_str() {
            name if name.split('/').all(allowed) => name.into(),
            name => format!("pcie-agent.io/pool-{}", digest(name)),
        }
    }

    pub(crate) fn granted(&self) -> impl Iterator<Item = (&UnitOffer, &Grant)> {
        self.units.iter().filter_map(|unit| Some((unit, unit.grant.as_deref()?)))
    }

    pub(crate) fn unit(&self, id: UnitId) -> Option<&UnitOffer> {
        self.units.binary_search_by_key(&id, |unit| unit.id).ok().map(|at| &self.units[at])
    }

    fn offer(&self, planner: &Planner, id: UnitId, status: &UnitStatus, unit: &UnitRecord) -> UnitOffer {
        let (known, lost) = (&unit.functions[0], status.readiness.is_lost());
        let function = planner.node.inventory.functions.get(&known.address).filter(|_| !lost);
        UnitOffer {
            id,
            unhealthy: status.unhealthy.clone(),
            lost,
            grant: status.grant.clone(),
            together: planner.together(id).into(),
            numa: function.and_then(|function| function.numa).filter(|_| self.settings.topology),
            path: function.map(|function| (function.root_bus.clone(), function.bridges.clone())),
            model: (known.id, function.map(|function| function.class).unwrap_or_default()),
            vf: known.vf,
            serial: if self.serve == Serve::Dra { known.serials().next() } else { None },
            is_mdev: known.address.is_mdev(),
            slice: function.and_then(|function| function.slice.clone()),
            card: (!unit.companions.is_empty()).then_some(id),
        }
    }
}

impl Offer {
    pub(crate) fn of(planner: &Planner, status: &NodeStatus) -> Self {
        let (node, mut pools, mut early) = (&planner.node, BTreeMap::new(), Vec::new());
        let (mut unerased, claimed) = (Unerased::default(), ClaimedUnits::of(&node.records));
        for assignment in node.desired.rules.keys().chain(node.desired.settings.keys()) {
            let Some((name, serve)) = assignment.pool() else { continue };
            let settings = node.desired.settings_of(assignment);
            let empty = PoolOffer { name: name.clone(), serve, settings, units: Vec::new() };
            pools.entry((name, serve)).or_insert(empty);
        }
        for (name, of) in node.companion_pools() {
            let (serve, settings) = (Serve::DevicePlugin, node.desired.settings_of(of));
            pools.entry((name, serve)).or_insert(PoolOffer {
                name: name.clone(),
                serve,
                settings,
                units: Vec::new(),
            });
        }
        for (id, unit, status) in status.units_in(&node.records) {
            if let Some(pool) = unit.assignment.pool().and_then(|key| pools.get_mut(&key)) {
                let together = unit.lease.as_ref().and_then(|lease| claimed.together(lease));
                let own = pool.offer(planner, id, status, unit);
                let own = UnitOffer { together: together.unwrap_or(own.together), ..own };
                for (name, address) in &unit.companions {
                    let function = node.inventory.functions.get(address).map(|it| &**it);
                    let companion = own.companion(&node.records, name, *address, function);
                    pools.entry((name, Serve::DevicePlugin)).and_modify(|pool| pool.units.push(companion));
                }
                unit.assignment.pool().map(|key| pools.entry(key).and_modify(|pool| pool.units.push(own)));
            }
            // Without its host driver, a drive that moved here could not be told from the one that left.
            let settings = node.desired.settings_of(&unit.assignment);
            let own =
                unit.functions.iter().filter(|function| function.vf.is_none() && !status.readiness.is_lost());
            let own = own.map(|it| (it.clone(), early_driver(&node.inventory, it.address, &settings)));
            if settings.early && !unit.functions.iter().any(Fingerprint::needs_host_driver) {
                early.extend(own);
            } else if unit.assignment.kind().is_on_vfio() && holds_data(node.host(), unit) {
                unerased.functions.extend(own);
            }
        }
        pools.values_mut().for_each(|pool| pool.units.sort_unstable_by_key(|unit| unit.id));
        // The serial of a drive with other controllers is also that of disks which may be the host's.
        let written =
            node.records.drives.values().filter(|it| it.owed.is_some()).filter_map(|it| it.found.as_ref());
        unerased.serials = written.filter(|drive| drive.alone).map(|drive| drive.serial.clone()).collect();
        Self {
            pools: pools.into_values().collect(),
            early,
            unerased,
            for_pods: node.desired.for_pods.clone(),
        }
    }
}

fn early_driver(inventory: &Inventory, address: Address, settings: &PoolSettings) -> Driver {
    let bound = inventory.functions.get(&address).and_then(|it| it.driver.clone()).filter(Driver::is_vfio);
    bound.unwrap_or_else(|| vfio_driver(inventory, address, settings).unwrap_or_else(|module| module))
}
