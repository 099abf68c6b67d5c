//! The life of a unit: it is formed when its hardware is right, tended, and taken away.

use std::time::Duration;

use pcie_vfio::{Address, Owner};

use super::hardware::{Found, Hardware};
use super::layout::Want;
use super::pass::{Pass, step};
use super::withdraw::Departure;
use super::{Depth, Work};
use crate::model::{Action, EventKind, Home, Inject, Problem, ProblemKind, Step, UnitRecord, Wear};

impl Pass<'_> {
    pub(super) fn tend_units(&mut self) {
        let units: Vec<_> = self.world.state.units.iter().map(|(id, unit)| (*id, unit.clone())).collect();
        self.plan.outlook.standings.reserve(units.len());
        for (id, unit) in units {
            self.tend(id, &unit);
        }
    }

    fn tend(&mut self, id: Address, unit: &UnitRecord) {
        let (config, layout) = (self.config.clone(), self.layout.clone());
        let want = layout.wants.get(&id).filter(|want| config.rules[want.rule].home.is_like(&unit.home));
        let (mut hardware, unbound) = match self.hardware(id, unit) {
            Found::Is(hardware) => (hardware, false),
            Found::Unbound(why) => (Hardware::Broken(why), true),
        };
        let leaving = self.reason_to_leave(id, unit, &hardware);
        self.note_readiness(id, unit, &hardware, unbound);
        self.look_for_strangers(id, unit, &hardware);
        if let Some(why) = hardware.fault().filter(|_| unbound && (leaving.is_none() || unit.lease.is_some()))
        {
            hardware = match want.and_then(|want| want.refusal.as_ref()) {
                Some(refusal) => Hardware::Broken(format!("{why}, and cannot be taken: {}", refusal.reason)),
                None => {
                    self.take_again(id, unit, want.map(|want| &config.rules[want.rule].origin), why.into())
                }
            };
        }
        if let Some(home) = want.map(|want| &config.rules[want.rule].home).filter(|home| **home != unit.home)
        {
            self.world.state.units.edit(id, |unit| unit.home = home.clone());
            self.world.stale = true;
        }
        self.tend_lease(id, &hardware);

        let unit = self.world.state.units[&id].clone();
        let owner_due = hardware == Hardware::Ready && self.set_owner(id, &unit, leaving.is_some());
        let cordoned = unit.addresses().any(|address| self.world.state.node.cordons.contains(&address));
        match &leaving {
            Some(why) => {
                let step = step(Action::Withdraw, id, format!("take {id} out of {}, {why}", unit.home));
                match self.departure(id, &unit, &hardware) {
                    Departure::Now if !owner_due => {
                        self.world.tell(
                            EventKind::Done(Action::Withdraw),
                            id,
                            format!("done: {}", step.summary),
                        );
                        return self.world.remove_unit(id);
                    }
                    Departure::Now | Departure::Checking => self.plan.outlook.steps.push(step),
                    Departure::WaitsFor(whom) => self.wait(step, whom),
                }
            }
            None => {
                let live = self.world.live(id);
                (live.withdrawn, live.withheld) = (None, None);
                if let Some(holders) = cordoned.then(|| self.holders_of(id)).flatten() {
                    let step = step(Action::Withdraw, id, format!("take {id} out of service"));
                    self.wait(Step { from_config: false, ..step }, holders);
                }
            }
        }
        self.judge(id, &unit, &hardware, leaving, cordoned);
    }

    /// An unbind of an open device drops the driver link at once, and then holds the device's lock
    /// until it is closed. Any op would hang behind it.
    fn take_again(
        &mut self,
        id: Address,
        unit: &UnitRecord,
        rule: Option<&crate::model::Origin>,
        why: String,
    ) -> Hardware {
        let functions = self.present(unit.addresses());
        if functions
            .iter()
            .any(|function| function.driver.is_none() && function.enabled > self.world.idle_count(function))
        {
            let since = self.world.disturbed.get(&id).copied().unwrap_or(self.world.started);
            let fresh = self.presence(id, unit, since, Depth::Thorough);
            match self.world.units[&id].seen.as_ref().map(|seen| seen.presence.clone()) {
                Some(presence) if presence.open => {
                    let holders = self.holders_of(id).unwrap_or_else(|| super::pass::openers(&presence));
                    let reason = format!("an unbind is blocked in the kernel while {holders} has it open");
                    let help = "end that holder; the agent then binds it again by itself";
                    self.problem(
                        Problem::new(ProblemKind::Stuck, format!("{id} is stuck"), &reason, help).at(id),
                    );
                    return Hardware::Broken(reason);
                }
                _ if fresh.is_none() => return Hardware::Restoring(why),
                _ => {}
            }
        }
        self.take(id, &functions, rule, why)
    }

    fn note_readiness(&mut self, id: Address, unit: &UnitRecord, hardware: &Hardware, unbound: bool) {
        let ready = *hardware == Hardware::Ready;
        let was_ready = std::mem::replace(&mut self.world.live(id).was_ready, ready);
        if ready {
            self.settle_moves(unit.addresses());
            if !was_ready {
                self.world.disturbed.remove(&id);
                // A serial may have come to light since.
                let functions = unit
                    .addresses()
                    .map(|address| self.world.state.functions[&address].fingerprint.clone())
                    .collect();
                self.world.state.units.edit(id, |unit| unit.functions = functions);
            }
        } else if unbound || !self.facts.functions.contains_key(&id) {
            if was_ready && unbound {
                self.world.disturbed.insert(id, self.world.now);
            }
            // Whatever `prepare` set up has gone with the binding.
            self.world.state.units.edit(id, |unit| {
                unit.wear = Wear::Unknown;
                if let Some(lease) = &mut unit.lease {
                    lease.prepared = None;
                }
            });
        }
    }

    /// Looks when something hints at an open, and from then on for as long as a stranger is there.
    fn look_for_strangers(&mut self, id: Address, unit: &UnitRecord, hardware: &Hardware) {
        let live = self.world.live(id);
        let open = !live.strangers.is_empty()
            || (unit.lease.is_none() && live.seen.as_ref().is_some_and(|seen| seen.presence.open));
        let Some(since) = live.suspect.or(open.then_some(live.touched)) else { return };
        if !matches!(hardware, Hardware::Lost(_)) && !self.world.busy.contains_key(&id) {
            if live_is_current(self, id, since) && !open {
                self.world.live(id).suspect = None;
            } else {
                self.presence(id, unit, since, Depth::Thorough);
            }
        }
    }

    /// Returns whether the host's nodes have yet to get their owner. With CDI the runtime makes
    /// nodes of its own, and the host's stay root's.
    fn set_owner(&mut self, id: Address, unit: &UnitRecord, leaving: bool) -> bool {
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

    pub(super) fn form_units(&mut self) {
        let layout = self.layout.clone();
        for (id, want) in &layout.wants {
            if let Some(refusal) = &want.refusal {
                self.problem(refusal.clone());
            } else if !want.functions.iter().any(|address| layout.unit_of.contains_key(address)) {
                self.form(*id, want);
            }
        }
    }

    fn form(&mut self, id: Address, want: &Want) {
        let config = self.config.clone();
        let (rule, functions) = (&config.rules[want.rule], self.present(want.functions.iter().copied()));
        if functions[0].vf.is_some_and(|vf| self.resizing.contains_key(&vf.parent)) {
            return;
        }
        for function in &functions {
            if self.world.state.functions[&function.address].bound_to.is_none() {
                self.world
                    .state
                    .functions
                    .edit(function.address, |record| record.bound_to = function.driver.clone());
            }
        }
        let right = if rule.home.host_driver() {
            self.is_fit_for_host_pool(id, &functions[0], rule)
        } else {
            functions.iter().all(|function| function.on_vfio())
        };
        if !right {
            if let Some(why) = self.quarantine(want.functions.iter().copied()) {
                self.report_quarantine(id, &why);
            } else if !rule.home.host_driver() {
                self.take(id, &functions, Some(&rule.origin), String::new());
            }
            return;
        }
        if self.busy(want.functions.iter().copied()).is_some() {
            return;
        }
        self.settle_moves(want.functions.iter().copied());
        let records =
            want.functions.iter().map(|address| self.world.state.functions[address].fingerprint.clone());
        let (home, functions) = (rule.home.clone(), records.collect());
        let summary = match &home {
            Home::Pool { name, .. } => format!("offer {id} in {name}"),
            Home::Bind { .. } => format!("keep {id} on VFIO"),
        };
        let unit = UnitRecord {
            home,
            functions,
            offered: false,
            inherited: true,
            chowned: false,
            wear: Wear::Unknown,
            lease: None,
        };
        self.world.state.units.put(id, unit);
        self.world.tell(EventKind::Done(Action::Offer), id, format!("done: {summary}"));
        self.world.stale = true;
    }

    fn is_fit_for_host_pool(
        &mut self,
        id: Address,
        function: &pcie_vfio::Function,
        rule: &crate::config::Rule,
    ) -> bool {
        let ours = self.world.state.functions[&id].found.is_some();
        let new = function
            .vf
            .and_then(|vf| self.world.state.pfs.get(&vf.parent))
            .is_some_and(|pf| pf.autoprobe.is_some());
        let lacking = |reason: String| {
            let help = "load its driver and clear any override, or remove driver = \"host\"";
            Problem::new(ProblemKind::Host, format!("cannot offer {id}"), reason, help).at(id)
        };
        let problem = match (&function.driver, self.host_use(function, false)) {
            _ if ours => return false,
            (None, _) if new => return false,
            (None, _) => lacking("it has no host driver".into()),
            (Some(driver), _) if driver.is_vfio() => {
                lacking(format!("it was found on {driver}, not on its host driver"))
            }
            (_, Some(used)) => self.in_use(id, id, &used),
            _ => return true,
        };
        self.problem(problem.of(Some(&rule.origin)));
        false
    }
}

fn live_is_current(pass: &Pass<'_>, id: Address, since: crate::model::Moment) -> bool {
    pass.world.units[&id]
        .seen
        .as_ref()
        .is_some_and(|seen| seen.presence.began >= since && seen.depth >= Depth::Thorough)
}

impl super::World {
    pub(super) fn remove_unit(&mut self, id: Address) {
        self.state.units.remove(&id);
        self.units.remove(&id);
        self.disturbed.remove(&id);
        self.stale = true;
    }
}
