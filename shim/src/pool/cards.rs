//! Cards whose functions are in several pools. The kubelet takes those for separate devices. Pure.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use pcie_agent_api::Pool;

use super::listing::unit;
use super::prefer;
use crate::checkpoint::{Checkpoint, Entry};

pub(super) fn has_cards(pool: &Pool) -> bool {
    pool.units.iter().any(|unit| unit.card.is_some())
}

pub(super) fn card_of<'a>(pool: &'a Pool, id: &str) -> Option<&'a str> {
    unit(pool, id)?.card.as_deref()
}

/// What the checkpoint has of each card: the entry, and the ID in it.
fn holders<'a>(
    pools: &'a [Arc<Pool>],
    checkpoint: &'a Checkpoint,
) -> BTreeMap<&'a str, Vec<(&'a Entry, &'a String)>> {
    let mut all = BTreeMap::<_, Vec<_>>::new();
    for pool in pools {
        for (entry, id) in checkpoint.held().filter(|(entry, _)| entry.resource == pool.name) {
            card_of(pool, id).inspect(|card| all.entry(*card).or_default().push((entry, id)));
        }
    }
    all
}

/// The IDs that no pod has, on cards of which a pod has another function.
///
/// Each pool asks at each new checkpoint, so the other pools are fetched only if they matter.
pub(super) fn blocked(
    pool: &Pool,
    pools: impl FnOnce() -> Vec<Arc<Pool>>,
    checkpoint: &Checkpoint,
) -> BTreeSet<String> {
    if !has_cards(pool) {
        return BTreeSet::new();
    }
    let pools = pools();
    let holders = holders(&pools, checkpoint);
    let is_blocked = |unit: &&pcie_agent_api::Unit| {
        unit.card
            .as_deref()
            .and_then(|card| holders.get(card))
            .is_some_and(|held| held.iter().all(|it| *it.1 != unit.id))
    };
    pool.units.iter().filter(is_blocked).map(|unit| unit.id.clone()).collect()
}

pub(super) struct Choice<'a> {
    pub(super) pool: &'a Pool,
    pub(super) pools: &'a [Arc<Pool>],
    pub(super) checkpoint: &'a Checkpoint,
    /// The cards that the pod has just been given in other pools.
    pub(super) own: &'a BTreeSet<String>,
}

impl Choice<'_> {
    /// First the pod's own cards, then those of which the kubelet could give it every function, then any.
    pub(super) fn choose(&self, available: &[String], must_include: &[String], size: usize) -> Vec<String> {
        let holders = holders(self.pools, self.checkpoint);
        let functions = |card| {
            self.pools.iter().flat_map(|it| &it.units).filter(|it| it.card.as_deref() == Some(card)).count()
        };
        let rank = |id: &String| match card_of(self.pool, id).map(|card| (card, holders.get(card))) {
            Some((card, _)) if self.own.contains(card) => 0,
            None | Some((_, None)) => 1,
            // A pod that had it all has ended, or this ID would not be available. After one that had a part,
            // the rest is still listed unhealthy.
            Some((card, Some(held))) => {
                let whole = BTreeSet::from_iter(held.iter().map(|it| it.1)).len() == functions(card);
                if whole && held.iter().all(|it| it.0.pod_uid == held[0].0.pod_uid) { 1 } else { 2 }
            }
        };
        let mut chosen = must_include.to_vec();
        for wanted in 0..3 {
            let ids = Vec::from_iter(available.iter().filter(|id| rank(id) == wanted).cloned());
            chosen = prefer::choose(
                self.pool,
                &ids,
                &chosen,
                size.min(chosen.len() + ids.iter().filter(|id| !chosen.contains(id)).count()),
            );
        }
        chosen
    }
}
