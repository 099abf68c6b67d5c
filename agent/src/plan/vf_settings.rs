//! MAC, VLAN and the other settings that a PF enforces for its VFs.

use pcie_vfio::{Address, Function, Mac, VfSettings};
use sha2::{Digest, Sha256};

use super::pass::{Pass, step};
use super::{VfChange, Work};
use crate::config::{Macs, SriovRule};
use crate::model::{Action, Problem, ProblemKind};

/// A locally administered address that stays the same from boot to boot and from release to release.
fn stable_mac(machine: &str, pf: Address, index: u16) -> Mac {
    let digest = Sha256::digest(format!("pcie-agent mac {machine} {pf} {index}"));
    let mut mac = [0; 6];
    mac.copy_from_slice(&digest[..6]);
    mac[0] = mac[0] & 0xfc | 0x02;
    Mac(mac)
}

impl Pass<'_> {
    pub(super) fn configure_vfs(&mut self) {
        let (config, layout) = (self.config.clone(), self.layout.clone());
        for (pf, rules) in &layout.pfs {
            let [rule] = rules[..] else { continue };
            let rule = &config.sriov[rule];
            if rule.macs == Macs::Stable && self.facts.machine.is_none() {
                let (reason, help) = (
                    "/etc/machine-id is missing or empty",
                    "run `systemd-machine-id-setup`, or list the addresses",
                );
                let problem = Problem::new(
                    ProblemKind::Host,
                    format!("cannot give the VFs of {pf} stable MACs"),
                    reason,
                    help,
                );
                self.problem(problem.at(*pf).of(Some(&rule.origin)));
            }
            let asks_for_none = rule.settings.is_empty() && rule.macs == Macs::Listed(Vec::new());
            if !asks_for_none && !self.resizing.contains_key(pf) && self.busy([*pf]).is_none() {
                self.configure_vfs_of(*pf, rule);
            }
        }
    }

    fn configure_vfs_of(&mut self, pf: Address, rule: &SriovRule) {
        let facts = self.facts.clone();
        let mut vfs = Vec::new();
        for (index, address) in (0..).zip(facts.functions[&pf].pf.iter().flat_map(|pf| &pf.vfs)) {
            let (Some(function), Some(record)) =
                (facts.functions.get(address), self.world.state.functions.get(address))
            else {
                continue;
            };
            let mac = match &rule.macs {
                Macs::Stable => facts.machine.as_ref().map(|machine| stable_mac(machine, pf, index)),
                Macs::Listed(macs) => macs.get(usize::from(index)).copied(),
            };
            let settings = VfSettings { mac, ..rule.settings };
            let last = record
                .configured
                .as_ref()
                .filter(|last| last.boot == facts.boot && last.incarnation == function.incarnation);
            let (new, changed) = (last.is_none(), last.is_none_or(|last| last.settings != settings));
            if !changed && last.is_some_and(|last| !last.stale) || self.busy([*address]).is_some() {
                continue;
            }
            let held = self.keeps_its_settings(function, new);
            match held {
                Some(holder) if !new || self.world.vfs_checked.contains(address) => {
                    if changed {
                        self.wait(
                            step(Action::ConfigureVfs, *address, format!("configure VF {index} of {pf}")),
                            holder,
                        );
                    }
                }
                _ => {
                    vfs.push(VfChange { function: function.clone(), index, settings, write: held.is_none() })
                }
            }
        }
        let which =
            if let [vf] = &vfs[..] { format!("VF {}", vf.index) } else { format!("{} VFs", vfs.len()) };
        let step = step(Action::ConfigureVfs, pf, format!("configure {which} of {pf}"));
        if !vfs.is_empty() && !self.rests_after_failure(&step) {
            let touches = vfs.iter().map(|vf| vf.function.address).chain([pf]).collect();
            self.order(step, touches, Vec::new(), Work::ConfigureVfs { pf, vfs });
        }
    }

    /// Whom a change would disturb. A `new` VF has had no settings from the agent since it was made.
    fn keeps_its_settings(&mut self, function: &Function, new: bool) -> Option<String> {
        let address = function.address;
        let id = self.layout.unit_of.get(&address).copied();
        if self.world.looks_open(function) {
            return Some(
                id.and_then(|id| self.holders_of(id))
                    .unwrap_or_else(|| "the process that has it open".into()),
            );
        }
        let unit = id.and_then(|id| Some((id, self.world.state.units.get(&id)?.clone())));
        let lease = unit.as_ref().and_then(|(_, unit)| unit.lease.as_ref());
        if let Some(used) = self.facts.uses_of(address).first() {
            return Some(
                lease.map_or_else(|| format!("the host: its {used}"), |lease| lease.tenant.to_string()),
            );
        }
        // A VF that has just come to be, or that has never been ready, has nothing of a CNI plugin's.
        let world = &self.world;
        let just_made = function
            .vf
            .and_then(|vf| world.state.pfs.get(&vf.parent))
            .is_some_and(|pf| pf.autoprobe.is_some());
        let unbound = unit.as_ref().is_some_and(|(_, unit)| !unit.home.host_driver() && !function.on_vfio());
        let rebooted =
            lease.and_then(|lease| lease.prepared.as_ref()).is_some_and(|boot| *boot != self.facts.boot);
        if (new && (just_made || unbound || rebooted)) || world.unconfigured.contains_key(&address) {
            return None;
        }
        if let Some(lease) = lease {
            return Some(lease.tenant.to_string());
        }
        // A CNI plugin sets a VF up between Allocate and the lease.
        let (id, unit) = unit.as_ref().filter(|(_, unit)| unit.offered)?;
        let ((_, serve), since) = (unit.home.pool()?, self.world.live(*id).last_given());
        if self.world.report(serve).is_some_and(|report| report.shows_free(*id, since)) {
            return None;
        }
        self.plan.outlook.wants_reports.insert(serve);
        Some("the kubelet to show that no pod has it".into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stable_mac_is_local_unicast_and_never_changes() {
        let pf = "0000:3b:00.0".parse().unwrap();
        assert_eq!(stable_mac("0123456789abcdef", pf, 3).to_string(), "3e:ec:1d:b4:19:bc");
        assert_ne!(stable_mac("0123456789abcdef", pf, 3), stable_mac("0123456789abcdee", pf, 3));
        assert!((0..256).all(|index| stable_mac("m", pf, index).0[0] & 3 == 2));
    }
}
