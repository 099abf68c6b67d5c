//! The owner of the host's own nodes.

use super::Work;
use super::pass::{Pass, step};
use crate::model::{Action, Inject, UnitRecord};
use pcie_vfio::{Address, Owner};
use std::time::Duration;

impl Pass<'_> {
    /// Returns whether the host's nodes have yet to get their owner. With CDI the runtime makes
    /// nodes of its own, and the host's stay root's.
    pub(super) fn set_owner(&mut self, id: Address, unit: &UnitRecord, leaving: bool) -> bool {
        const UDEV_SETTLES: Duration = Duration::from_secs(1);
        let terms = self.world.terms(&unit.home);
        let on_host = unit.home.pool().is_none() || terms.inject == Inject::Paths;
        let wanted = terms
            .owner
            .filter(|_| on_host && !unit.home.host_driver() && (!leaving || self.holders_of(id).is_some()));
        if wanted.is_none() && !unit.chowned {
            return false;
        }
        let (owner, primary) = (wanted.unwrap_or_default(), self.facts.functions[&id].clone());
        if primary.node == Some(owner) {
            self.world
                .state
                .units
                .edit(id, |unit| unit.chowned = owner != Owner::default() && (unit.chowned || leaving));
            return false;
        }
        let step =
            step(Action::SetOwner, id, format!("give the nodes of {id} to {}:{}", owner.uid, owner.gid));
        let again =
            self.world.live(id).chowned.map(|at| at + UDEV_SETTLES).filter(|again| *again > self.world.now);
        if let Some(again) = again {
            self.wake_at(again);
        } else if self.rests_after_failure(&step) {
            return false;
        } else if self.busy(unit.addresses()).is_none() {
            self.world.live(id).chowned = Some(self.world.now);
            self.world.state.units.edit(id, |unit| unit.chowned = true);
            let cdevs =
                self.present(unit.addresses()).into_iter().filter_map(|function| function.cdev_node());
            let nodes = primary.group.map(|group| group.node()).into_iter().chain(cdevs).collect();
            self.order(step, unit.addresses().collect(), Vec::new(), Work::SetOwner { nodes, owner });
        }
        true
    }
}
