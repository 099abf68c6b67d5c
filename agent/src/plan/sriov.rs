//! The number of VFs on each PF.

use std::collections::BTreeSet;

use pcie_vfio::{Address, Function, Pf};

use super::Work;
use super::pass::{Pass, step};
use crate::model::{Action, PfRecord, Problem, ProblemKind, Resize, Step, list};

fn count(pf: &Pf) -> u16 {
    pf.vfs.len().try_into().unwrap_or(u16::MAX)
}

impl Pass<'_> {
    pub(super) fn set_vf_counts(&mut self) {
        let (facts, layout) = (self.facts.clone(), self.layout.clone());
        for address in layout.pfs.keys().chain(self.world.state.pfs.keys()).copied().collect::<BTreeSet<_>>()
        {
            let function = facts.functions.get(&address);
            let seen = self.world.state.functions.get(&address).map(|record| record.fingerprint.clone());
            let pfs = &mut self.world.state.pfs;
            let ruled = |record: &PfRecord| {
                self.world.config_unknown || self.config.sriov.iter().any(|rule| rule.place == record.place)
            };
            match (function.and_then(|function| Some((function, function.pf.as_ref()?))), seen) {
                (Some((function, pf)), Some(seen)) => {
                    pfs.retain(|at, record| *at != address || record.fingerprint.matches(&seen));
                    if let Some((wanted, ruled)) = self.wanted_vfs(function, pf, seen) {
                        self.set_vf_count(function, pf, wanted, ruled);
                    }
                }
                _ => pfs.retain(|at, record| *at != address || ruled(record)),
            }
        }
    }

    /// The count to have, and whether that is a rule's wish rather than what was found.
    fn wanted_vfs(
        &mut self,
        function: &Function,
        pf: &Pf,
        seen: crate::model::Fingerprint,
    ) -> Option<(u16, bool)> {
        let (address, config, layout) = (function.address, self.config.clone(), self.layout.clone());
        let known = self.world.state.pfs.get(&address).cloned();
        let as_it_was =
            known.as_ref().and_then(|record| record.applied.as_ref()).map(|(_, count)| (*count, true));
        let rules: Vec<_> =
            layout.pfs.get(&address).into_iter().flatten().map(|rule| &config.sriov[*rule]).collect();
        let problem = match rules[..] {
            [] if layout.idle_sriov.contains(&known.as_ref()?.place) => return as_it_was,
            [] => return Some((known?.found_vfs, false)),
            [rule] if rule.vfs.is_some_and(|vfs| vfs > pf.max_vfs) => {
                let reason = format!("it can have at most {}", pf.max_vfs);
                let help = "lower `vfs`, write vfs = \"max\", or raise the limit in the card's firmware";
                Problem::new(
                    ProblemKind::Host,
                    format!("cannot make {} VFs on {address}", rule.vfs?),
                    reason,
                    help,
                )
            }
            [rule] => {
                let (place, resize) = (rule.place.clone(), rule.resize);
                let record = match known {
                    Some(known) => PfRecord { fingerprint: seen, place, resize, ..PfRecord::clone(&known) },
                    None => PfRecord {
                        fingerprint: seen,
                        place,
                        resize,
                        found_vfs: count(pf),
                        applied: None,
                        autoprobe: None,
                    },
                };
                self.world.state.pfs.put(address, record);
                return Some((rule.vfs.unwrap_or(pf.max_vfs), true));
            }
            _ => {
                let reason = format!("the rules at {} name it", list(rules.iter().map(|rule| &rule.origin)));
                let summary = format!("more than one [[sriov]] rule wants {address}");
                Problem::new(
                    ProblemKind::Conflict,
                    summary,
                    reason,
                    "narrow one `match`; until then it stays as it is",
                )
            }
        };
        self.problem(problem.at(address).of(Some(&rules[0].origin)));
        as_it_was
    }

    fn set_vf_count(&mut self, function: &Function, pf: &Pf, wanted: u16, ruled: bool) {
        let (address, actual, boot) = (function.address, count(pf), self.facts.boot.clone());
        self.world
            .state
            .pfs
            .edit(address, |record| record.autoprobe = record.autoprobe.take().filter(|(at, _)| *at == boot));
        let record = self.world.state.pfs[&address].clone();
        let (applied_now, applied) =
            record.applied.as_ref().map_or((false, None), |(at, count)| (*at == boot, Some(*count)));
        let used = !self.facts.uses_of(address).is_empty() || self.past_use(function).is_some();
        let at_boot = record.resize.map_or(used, |resize| resize == Resize::NextBoot);

        // A reboot must not do what a resize would have waited for: the pods come back with it.
        let leased = self.highest_leased_vf(address);
        let kept = applied
            .filter(|_| actual == 0 && (!at_boot || !ruled) && leased.is_some_and(|index| index >= wanted));
        let wanted = kept.unwrap_or(wanted);
        if self.busy([address]).is_some() {
            self.expected.insert(address, wanted);
            return;
        }
        // What a boot has left on a PF without a rule is as it was found.
        if actual == wanted || (!ruled && kept.is_none() && !applied_now && applied.is_some()) {
            self.world.disturbed.remove(&address);
            self.world.failures.remove(&(address, Action::SetVfs));
            if ruled || leased.is_some() && kept.is_some() {
                self.world.state.pfs.edit(address, |record| record.applied = Some((boot, actual)));
            } else if record.autoprobe.is_none() {
                self.world.state.pfs.remove(&address);
                self.disown_absent_vfs(address);
            }
            return;
        }
        let step = step(
            Action::SetVfs,
            address,
            format!("change the VF count of {address} from {actual} to {wanted}"),
        );
        let repair = applied == Some(wanted);
        if at_boot && !repair && !self.world.state.node.config_from_boot {
            return self.wait(step, "the next boot");
        }
        if self.rests_after_failure(&step) {
            // While it only waits for a VF to be let go of, the others stay withdrawn.
            if self.world.failures[&(address, Action::SetVfs)].refused {
                self.resizing.insert(address, wanted);
            }
            return;
        }
        self.expected.insert(address, wanted);
        if repair
            && applied_now
            && record.autoprobe.is_none()
            && !self.world.failures.contains_key(&(address, Action::SetVfs))
        {
            self.world.disturbed.entry(address).or_insert(self.world.now);
        }
        if self.holds_off(address) {
            return self.wait(step, "a few seconds, since someone else has changed the count");
        }
        if function.driver.is_none() {
            return self.wait(step, format!("a driver to bind {address}"));
        }
        self.resizing.insert(address, wanted);
        self.resize_when_free(step, pf, wanted);
    }

    /// VFs that someone else makes at these addresses later are not the agent's to give back.
    fn disown_absent_vfs(&mut self, pf: Address) {
        let absent = self.world.state.functions.iter().filter(|(address, record)| {
            record.found.is_some()
                && record.fingerprint.vf.is_some_and(|vf| vf.parent == pf)
                && !self.facts.functions.contains_key(address)
        });
        for address in absent.map(|(address, _)| *address).collect::<Vec<_>>() {
            self.world.state.functions.edit(address, |record| (record.found, record.moving) = (None, false));
        }
    }

    fn highest_leased_vf(&self, pf: Address) -> Option<u16> {
        let leased = self.world.state.units.values().filter(|unit| unit.lease.is_some());
        leased.filter_map(|unit| unit.functions[0].vf).filter(|vf| vf.parent == pf).map(|vf| vf.index).max()
    }

    fn resize_when_free(&mut self, step: Step, pf: &Pf, wanted: u16) {
        let address = step.address;
        let units: Vec<_> = pf.vfs.iter().filter_map(|vf| self.layout.unit_of.get(vf).copied()).collect();
        if !units.is_empty() {
            let holders: BTreeSet<_> = units.iter().filter_map(|id| self.holders_of(*id)).collect();
            return self.wait(
                step,
                if holders.is_empty() { "its VFs to be withdrawn".into() } else { list(holders) },
            );
        }
        let vfs = self.present(pf.vfs.iter().copied());
        if let Some((vf, used)) = vfs.iter().find_map(|vf| Some((vf.address, self.host_use(vf, true)?))) {
            let waiting = format!("the VF {vf}, whose {used}");
            return self.wait(step, waiting);
        }
        let reports = self.world.servers.values().filter_map(|server| server.report.as_ref());
        let mut given = reports.flat_map(|report| pf.vfs.iter().flat_map(|vf| report.holders(*vf)));
        if let Some(tenant) = given.next().map(|holding| holding.tenant.to_string()) {
            return self.wait(step, tenant);
        }
        if let Some(work) = self.busy(pf.vfs.iter().copied()) {
            return self.wait(step, format!("the kernel to {work}"));
        }
        let boot = self.facts.boot.clone();
        self.world.state.pfs.edit(address, |record| {
            record.autoprobe.get_or_insert((boot.clone(), pf.autoprobe));
            // Whatever count a crash leaves is then known to be the agent's doing.
            record.applied = Some((boot, record.applied.as_ref().map_or(count(pf), |(_, count)| *count)));
        });
        let touches = [&[address][..], &pf.vfs].concat();
        let idle = vfs.iter().map(|vf| self.idle(vf)).collect();
        self.order(
            step,
            touches,
            idle,
            Work::SetVfs { pf: address, autoprobe: pf.autoprobe, from: count(pf), to: wanted },
        );
    }

    /// Autoprobe stays off until each new VF that a rule wants has its override. Otherwise a host
    /// driver, whose module the new VFs make udev load, would get to them first.
    pub(super) fn finish_vfs(&mut self) {
        let unfinished = self
            .world
            .state
            .pfs
            .iter()
            .filter_map(|(address, record)| Some((*address, record.autoprobe.as_ref()?.1)));
        for (address, autoprobe) in unfinished.collect::<Vec<_>>() {
            let Some(pf) = self.facts.functions.get(&address).and_then(|function| function.pf.clone()) else {
                continue;
            };
            if self.busy(pf.vfs.iter().copied().chain([address])).is_some() {
                continue;
            }
            let unclaimed = pf.vfs.iter().filter(|vf| autoprobe && !self.bound_for_vfio(**vf)).copied();
            let reprobe: Vec<_> = self
                .present(unclaimed)
                .iter()
                .filter(|vf| vf.driver.is_none())
                .map(|vf| vf.address)
                .collect();
            let step = step(Action::SetAutoprobe, address, format!("put VF autoprobe of {address} back"));
            if pf.autoprobe == autoprobe && reprobe.is_empty() {
                self.world.state.pfs.edit(address, |record| record.autoprobe = None);
                self.world.stale = true;
            } else if !self.rests_after_failure(&step) {
                let touches = [&[address][..], &reprobe].concat();
                self.order(step, touches, Vec::new(), Work::FinishVfs { pf: address, autoprobe, reprobe });
            }
        }
    }
}
