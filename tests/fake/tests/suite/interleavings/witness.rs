//! The promises, judged by what the kernel was asked and the hooks were told. Never by what the agent says.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use pcie_fake::{FakeKernel, pci};
use pcie_vfio::{Address, Op, PciAddress};

use super::Verdict;
use super::cluster::{Pod, unit_of};
use crate::support::{A1, cdi, uid};

#[derive(Debug)]
pub(super) enum Effect {
    Op(Op),
    Hook { name: String, unit: String, pod: String },
}

/// How often each hard case came up. A run that never meets one has shown nothing about it.
#[derive(Debug, Default)]
pub(super) struct Tally(BTreeMap<&'static str, u64>);

const HAND_OVERS: &str = "hand-overs";
const RESTARTS: &str = "container restarts";
const AFTER_REBOOT: &str = "starts after a reboot";
const WITHDRAWALS: &str = "functions taken away";
const BUS_RESETS: &str = "bus resets";
const SLICES_REMOVED: &str = "slices removed";
const THROUGH_COMPANION: &str = "starts through a companion";
pub(super) const LINGERING: &str = "PreStarts behind a force-deleted pod";
pub(super) const DURING_OUTAGE: &str = "PreStarts while writes fail";
pub(super) const CRASHES_IN_JOBS: &str = "crashes in a job";
pub(super) const DATABASES_LOST: &str = "databases lost";

impl Tally {
    pub(super) fn count(&mut self, case: &'static str, met: bool) {
        *self.0.entry(case).or_default() += u64::from(met);
    }

    pub(super) fn add(&mut self, other: &Self) {
        other.0.iter().for_each(|(case, count)| *self.0.entry(case).or_default() += count);
    }

    pub(super) fn assert_each_at_least(&self, least: u64) {
        let of_gpus = [BUS_RESETS, SLICES_REMOVED, THROUGH_COMPANION];
        let of_faults = [CRASHES_IN_JOBS, DURING_OUTAGE, DATABASES_LOST];
        let general = [HAND_OVERS, RESTARTS, AFTER_REBOOT, WITHDRAWALS, LINGERING];
        for case in general.into_iter().chain(of_faults).chain(of_gpus) {
            assert!(self.0.get(case) >= Some(&least), "too few {case}: {self}");
        }
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(
            &self.0.iter().map(|(case, count)| format!("{count} {case}")).collect::<Vec<_>>().join(", "),
        )
    }
}

#[derive(Default)]
pub(super) struct Witness {
    pub(super) tally: Tally,
    /// The pod that has used each function since its last reset.
    residue: BTreeMap<Address, u64>,
    /// Each unit's last pod, and whether `release` has run for it.
    last_pod: BTreeMap<String, (u64, bool)>,
    /// The pod that `prepare` last ran for on each unit, in this boot.
    prepared: BTreeMap<String, String>,
}

impl Witness {
    pub(super) fn reboot(&mut self) {
        self.residue.clear();
        self.prepared.clear();
    }

    pub(super) fn replace(&mut self, unit: &str) {
        self.last_pod.remove(unit);
    }

    pub(super) fn see(&mut self, effect: Effect, pods: &[Pod]) -> Verdict {
        let on = |id: String| pods.iter().filter(move |pod| pod.is_on(&id));
        let spare = |function: Address, what: &str, entitled: fn(&Pod) -> bool| {
            let victim =
                on(function.to_string()).find(|pod| pod.process.is_some() || (pod.exists && entitled(pod)));
            victim.map_or(Ok(()), |pod| Err(format!("P7: {function} was {what} under {pod:?}")))
        };
        match effect {
            Effect::Op(Op::ResetBus { functions }) => {
                self.tally.count(BUS_RESETS, true);
                functions
                    .into_iter()
                    .try_for_each(|(address, _)| self.see(Effect::Op(Op::Reset { address }), pods))?;
            }
            Effect::Op(op @ (Op::Reset { address } | Op::RemoveSlice { address })) => {
                self.tally.count(SLICES_REMOVED, matches!(op, Op::RemoveSlice { .. }));
                spare(address, "reset or removed", |pod| pod.started_in_this_boot)?;
                self.residue.remove(&address);
                self.prepared.remove(unit_of(&address.to_string()));
            }
            Effect::Op(Op::Unbind { address, driver }) if driver.is_vfio() => {
                self.tally.count(WITHDRAWALS, true);
                spare(address, "unbound", |pod| !pod.bereft)?;
            }
            Effect::Op(Op::SetVfCount { pf, count: 0 }) => {
                for vf in
                    (0..2).map(|function| PciAddress { bus: pci(pf).bus + 1, function, ..pci(pf) }.into())
                {
                    spare(vf, "destroyed", |_| true)?;
                    self.residue.remove(&vf);
                }
            }
            Effect::Op(_) => {}
            Effect::Hook { name, unit, pod } => {
                if let Some(running) = on(unit.clone()).find(|pod| pod.process.is_some()) {
                    return Err(format!("P3: `{name}` ran on {unit} for {pod} under {running:?}"));
                }
                let last = self.last_pod.get_mut(&unit);
                if name == "prepare" {
                    self.prepared.insert(unit, pod);
                } else if let Some((_, released)) = last.filter(|(last, _)| uid(*last) == pod) {
                    *released = true;
                    self.prepared.remove(&unit);
                }
            }
        }
        Ok(())
    }

    /// PreStart has let this pod's container start.
    pub(super) fn start(&mut self, kernel: &FakeKernel, pod: &Pod, pods: &[Pod]) -> Verdict {
        let require =
            |holds: bool, breach: &str| if holds { Ok(()) } else { Err(format!("{breach}: {pod:?}")) };
        require(!(pod.bereft && pod.ever_started), "P2: it got other hardware than before")?;
        self.tally.count(RESTARTS, pod.started_in_this_boot);
        self.tally.count(AFTER_REBOOT, pod.ever_started && !pod.started_in_this_boot);
        for id in &pod.ids {
            require(kernel.is_usable(id), "P6: its unit is not usable")?;
            let (group, [_, edits]) = (kernel.group(id), cdi::resolve(kernel, &format!("{}={id}", pod.pool)));
            let nodes =
                edits["deviceNodes"].as_array().unwrap().iter().map(|node| node["path"].as_str().unwrap());
            let groups: BTreeSet<_> = nodes.filter(|node| *node != "/dev/vfio/vfio").collect();
            require(groups == [&*group.node()].into(), "P2: it was given a group that is not its own")?;
            self.tally.count(THROUGH_COMPANION, id == A1);
            let id = &unit_of(id).to_owned();
            require(self.prepared.get(id) == Some(&uid(pod.number)), "P2: `prepare` has not run for it")?;
            let rival = pods.iter().any(|other| other.process.is_some() && other.is_on(id));
            require(!rival, "P3: another pod still runs on its unit")?;
            for function in kernel.members(group) {
                let last = self.residue.insert(function, pod.number);
                require(last.is_none_or(|last| last == pod.number), "P3: no reset since the last pod")?;
            }
            let last =
                self.last_pod.insert(id.clone(), (pod.number, false)).filter(|(last, _)| *last != pod.number);
            self.tally.count(HAND_OVERS, last.is_some());
            require(last.is_none_or(|(_, released)| released), "P3: `release` has not run for the last pod")?;
        }
        Ok(())
    }
}
