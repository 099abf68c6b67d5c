//! What the outside is shown: the pools for the kubelet's side, and what the generated files need.

use std::collections::BTreeMap;
use std::sync::Arc;

use pcie_vfio::{Address, Class, DeviceId, Driver, Vf};

use super::{Grant, Standing, World};
use crate::model::{Fingerprint, PoolName, Serve, Terms, UnitRecord, digest};

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Offer {
    /// Every configured pool, even an empty one, and every pool that still has a unit.
    pub(crate) pools: Vec<PoolOffer>,
    /// The functions that udev keeps from their host drivers at boot, each with its VFIO driver.
    pub(crate) early: Vec<(Fingerprint, Driver)>,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct PoolOffer {
    pub(crate) name: PoolName,
    pub(crate) serve: Serve,
    pub(crate) terms: Arc<Terms>,
    /// In the order of their IDs.
    pub(crate) units: Vec<UnitOffer>,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct UnitOffer {
    pub(crate) id: Address,
    pub(crate) unwell: Option<String>,
    pub(crate) lost: bool,
    pub(crate) grant: Option<Grant>,
    /// The units of the container that was given it last, if that has several.
    pub(crate) together: Vec<Address>,
    pub(crate) numa: Option<u32>,
    pub(crate) path: Option<(Arc<str>, Arc<[Address]>)>,
    pub(crate) model: (DeviceId, Class),
    pub(crate) vf: Option<Vf>,
    pub(crate) serial: Option<String>,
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

    pub(crate) fn unit(&self, id: Address) -> Option<&UnitOffer> {
        self.units.binary_search_by_key(&id, |unit| unit.id).ok().map(|at| &self.units[at])
    }
}

pub(super) fn offer(world: &World, standings: &[Standing]) -> Offer {
    let mut pools = BTreeMap::new();
    let mut early = Vec::new();
    let homes = world.layout.rules.keys().chain(world.layout.terms.keys());
    for (home, (name, serve)) in homes.filter_map(|home| Some((home, home.pool()?))) {
        pools.entry((name, serve)).or_insert_with(|| PoolOffer {
            name: name.clone(),
            serve,
            terms: world.terms(home),
            units: Vec::new(),
        });
    }
    for (standing, unit) in
        standings.iter().filter_map(|standing| Some((standing, world.state.units.get(&standing.id)?)))
    {
        if let Some(pool) = unit.home.pool().and_then(|key| pools.get_mut(&key)) {
            pool.units.push(unit_offer(world, pool, standing, unit));
        }
        // Without its host driver, a drive that moved here could not be told from the one that left.
        if world.terms(&unit.home).early
            && !standing.lost
            && !unit.functions.iter().any(Fingerprint::needs_host_driver)
        {
            let own = unit.functions.iter().filter(|function| function.vf.is_none());
            early.extend(own.map(|function| (function.clone(), vfio_driver(world, function.address))));
        }
    }
    Offer { pools: pools.into_values().collect(), early }
}

fn vfio_driver(world: &World, address: Address) -> Driver {
    let facts = &world.facts;
    let bound =
        facts.functions.get(&address).and_then(|function| function.driver.clone()).filter(Driver::is_vfio);
    let variant = || {
        facts.variants.get(&address).map(|module| facts.vfio_drivers.get(module).unwrap_or(module).clone())
    };
    bound.or_else(variant).unwrap_or_else(Driver::vfio_pci)
}

fn unit_offer(world: &World, pool: &PoolOffer, standing: &Standing, unit: &UnitRecord) -> UnitOffer {
    let (id, known) = (standing.id, &unit.functions[0]);
    let function = world.facts.functions.get(&id).filter(|_| !standing.lost);
    // A container is made right after its request, and some seconds after its Allocate.
    let asking =
        world.requests.iter().rev().find(|request| request.ids.len() > 1 && request.ids.contains(&id));
    let marked = world.units.get(&id).and_then(|live| live.mark.as_ref()).map(|mark| &mark.together);
    let together =
        asking.map(|request| &request.ids).or(marked).or(unit.lease.as_ref().map(|lease| &lease.together));
    UnitOffer {
        id,
        unwell: standing.unwell.clone(),
        lost: standing.lost,
        grant: standing.grant.clone(),
        together: together.cloned().unwrap_or_default(),
        numa: function.and_then(|function| function.numa).filter(|_| pool.terms.topology),
        path: function.map(|function| (function.root_bus.clone(), function.bridges.clone())),
        model: (known.id, function.map(|function| function.class).unwrap_or_default()),
        vf: known.vf,
        serial: if pool.serve == Serve::Dra { known.serials().next() } else { None },
    }
}
