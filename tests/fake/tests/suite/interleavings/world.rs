//! One run: the parties, and what each step does to them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use pcie_agent::Simulator;
use pcie_agent_api::{PrepareRequest, Serve, Units};
use pcie_fake::{FakeKernel, Fault, Point, Setup, Trap};
use pcie_vfio::{Address, Event, Kernel, Op};

use super::Verdict;
use super::cluster::Cluster;
use super::hardware::{EVERYTHING, Hardware};
use super::outage::Outage;
use super::steps::{Step, choose};
use super::witness::{CRASHES_IN_JOBS, DATABASES_LOST, DURING_OUTAGE, Effect, LINGERING, Witness};
use crate::support::*;

/// A rule of the design, broken from outside the agent.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Sabotage {
    ProcessesOutOfSight,
    ResetsDoNothing,
    UnreachableMeansFree,
}

pub(super) struct World {
    pub(super) kernel: FakeKernel,
    pub(super) found: BTreeMap<Address, Setup>,
    pub(super) agent: Option<Simulator>,
    pub(super) cluster: Cluster,
    pub(super) witness: Witness,
    pub(super) swaps: u64,
    pub(super) doom: Option<Trap>,
    pub(super) hardware: Hardware,
    config: String,
    /// When the last agent ended.
    clock: u64,
    pub(super) outage: Outage,
    events: Receiver<Event>,
    effects: (Sender<Effect>, Receiver<Effect>),
    _recorder: Trap,
    sabotage: Option<Sabotage>,
}

impl World {
    /// With every unit listed, and no pod.
    pub(super) fn new(hardware: Hardware, sabotage: Option<Sabotage>) -> Self {
        let kernel = hardware.kernel();
        let effects = channel();
        let record = effects.0.clone();
        let recorder = kernel.trap(move |point| match point {
            Point::Before(Op::Reset { .. } | Op::ResetBus { .. })
                if sabotage == Some(Sabotage::ResetsDoNothing) =>
            {
                Some(Fault::Ignore)
            }
            Point::After(op) => record.send(Effect::Op(op.clone())).ok().and(None),
            _ => None,
        });
        let outage = Outage::new(&kernel);
        let mut world = Self {
            found: kernel.setups(),
            kernel,
            agent: None,
            cluster: Cluster::default(),
            witness: Witness::default(),
            swaps: 0,
            doom: None,
            hardware,
            config: hardware.config(EVERYTHING),
            clock: BOOTED,
            outage,
            events: channel().1,
            effects,
            _recorder: recorder,
            sabotage,
        };
        world.start(u8::MAX);
        world.flow().unwrap();
        world
    }

    pub(super) fn take(&mut self, step: Step) -> Verdict {
        if !matches!(step, Step::Agent { .. } | Step::Survey { .. } | Step::Deliver { .. } | Step::Offer) {
            self.cluster.finish_admission();
        }
        match step {
            Step::Agent { moves, seed } => {
                return (0..usize::from(moves))
                    .try_for_each(|turn| self.move_agent(usize::from(seed) >> turn).map(drop));
            }
            Step::Flow => return self.flow(),
            Step::Wait(millis) => {
                self.clock += u64::from(millis) * 1_000_000;
                self.agent.iter_mut().for_each(|agent| agent.advance(Duration::from_millis(millis.into())));
            }
            Step::Reload(pick) => {
                self.config = self.hardware.config(pick);
                self.agent.as_mut().map(|agent| agent.apply(&self.config));
            }
            Step::Offer => self.offer(),
            Step::List => self.cluster.list(),
            Step::Survey { stale } => self.survey(stale),
            Step::Deliver { report, again } => self.deliver(report, again),
            Step::Lose(pick) => {
                drop(choose(0..self.cluster.reports.len(), pick).map(|at| self.cluster.reports.remove(at)))
            }
            Step::Admit { unit, two, heard } => return self.admit(unit, two, heard),
            Step::PreStart(pick) => self.prestart(pick),
            Step::Toggle(pick) => self.toggle(pick),
            Step::Exit(pick) => {
                let pod = self.cluster.pod(pick, |pod| pod.process.is_some());
                pod.and_then(|pod| pod.process.take()).inspect(|pid| self.kernel.exit(*pid));
            }
            Step::Delete(pick) | Step::ForceDelete(pick) => {
                let runs = self.cluster.kubelet_runs;
                if let Some(pod) = self.cluster.pod(pick, |pod| runs && pod.exists) {
                    (pod.exists, pod.asking) = (false, None);
                    pod.process
                        .take_if(|_| matches!(step, Step::Delete(_)))
                        .inspect(|pid| self.kernel.exit(*pid));
                }
            }
            Step::Crash => self.crash(),
            Step::Damage(moves) => {
                (0..moves).try_for_each(|_| self.move_agent(0).map(drop))?;
                self.crash();
                self.witness.tally.count(DATABASES_LOST, self.outage.lose_database());
            }
            Step::Break(places) => self.outage.begin(places),
            Step::Repair => self.outage.end(),
            Step::Doom(after_ops) => {
                let mut ops = 0_usize..;
                self.doom =
                    Some(self.kernel.trap_op(Fault::Kill, move |_| ops.next() == Some(after_ops.into())));
            }
            Step::StopShim => self.stop_shim(),
            Step::StopKubelet => {
                self.cluster.kubelet_runs = false;
                self.cluster.hang_up();
            }
            Step::Start(parties) => self.start(parties),
            Step::Reboot { swap } => self.reboot(swap),
        }
        Ok(())
    }

    #[track_caller]
    pub(super) fn take_all(&mut self, steps: impl IntoIterator<Item = Step>) {
        steps.into_iter().try_for_each(|step| self.take(step)).unwrap();
    }

    /// False if it had nothing to do.
    fn move_agent(&mut self, pick: usize) -> Result<bool, String> {
        let Some(agent) = &mut self.agent else { return Ok(false) };
        if agent.choices() == 0 || pick % 2 == 1 {
            self.events.try_iter().for_each(|event| agent.event(event));
        }
        let Some(choice) = choose(0..agent.choices(), pick) else { return Ok(false) };
        agent.step(choice);
        self.effects.1.try_iter().try_for_each(|effect| self.witness.see(effect, &self.cluster.pods))?;
        if self.doom.as_ref().is_some_and(|doom| doom.hits() > 0) {
            self.witness.tally.count(CRASHES_IN_JOBS, true);
            self.crash();
            return Ok(false);
        }
        for at in 0..self.cluster.pods.len() {
            let pod = &mut self.cluster.pods[at];
            let Some(answer) = pod.asking.and_then(|ticket| agent.answer(ticket)) else { continue };
            pod.asking = None;
            self.witness.tally.count(DURING_OUTAGE, self.outage.is_on());
            if answer.is_ok() {
                self.witness.start(&self.kernel, &self.cluster.pods[at], &self.cluster.pods)?;
                let pod = &mut self.cluster.pods[at];
                let hidden = self.sabotage == Some(Sabotage::ProcessesOutOfSight);
                let pid = if hidden {
                    self.kernel.spawn("workload")
                } else {
                    self.kernel.spawn_in_pod(&uid(pod.number))
                };
                (pod.process, pod.open, pod.bereft) = (Some(pid), true, false);
                (pod.ever_started, pod.started_in_this_boot) = (true, true);
                pod.ids.iter().for_each(|id| self.kernel.open_group(pid, self.kernel.group(id)).unwrap());
            }
        }
        Ok(true)
    }

    fn flow(&mut self) -> Verdict {
        self.rest()?;
        self.offer();
        self.cluster.list();
        self.take(Step::Wait(250))?;
        self.survey(false);
        self.deliver(self.cluster.reports.len().saturating_sub(1), false);
        self.rest()
    }

    fn rest(&mut self) -> Verdict {
        for _ in 0..1000 {
            if !self.move_agent(0)? {
                return Ok(());
            }
        }
        Err("the agent never comes to rest".into())
    }

    fn offer(&mut self) {
        let offer = self.agent.as_ref().and_then(|agent| agent.pools(Serve::DevicePlugin));
        if let Some(offer) = offer.filter(|_| self.cluster.shim_runs) {
            self.cluster.offer = Some(offer.pools);
        }
    }

    fn survey(&mut self, stale: bool) {
        if !self.cluster.shim_runs {
            return;
        }
        self.clock += 1000;
        let now = self.agent.as_mut().map_or(self.clock, Simulator::now_ns);
        let mut report = self.cluster.survey(now, stale);
        if self.sabotage == Some(Sabotage::UnreachableMeansFree) && !report.complete {
            (report.complete, report.holdings) = (true, Vec::new());
        }
        self.cluster.reports.push(report);
    }

    fn deliver(&mut self, pick: usize, again: bool) {
        let reports = &mut self.cluster.reports;
        if let (Some(agent), Some(at)) = (&mut self.agent, choose(0..reports.len(), pick)) {
            agent.report(if again { reports[at].clone() } else { reports.remove(at) }).unwrap();
        }
    }

    fn admit(&mut self, pick: usize, two: bool, heard: bool) -> Verdict {
        let Some(pod) = self.cluster.admit(pick, two) else { return Ok(()) };
        let units = Units { pool: pod.pool.clone(), ids: pod.ids.clone() };
        if let Some(agent) = self.agent.as_mut().filter(|_| heard) {
            // The shim answers from its own offer whatever the agent says.
            let _either_way = agent.allocate(&units);
        }
        let holders = self
            .cluster
            .pods
            .iter()
            .filter(|pod| pod.exists && pod.ids.iter().any(|id| units.ids.contains(id)));
        match holders.collect::<Vec<_>>()[..] {
            [_] => Ok(()),
            ref pods => Err(format!("P3: one unit was offered to {pods:?}")),
        }
    }

    pub(super) fn prestart(&mut self, pick: usize) {
        let lingering: Vec<_> = self
            .cluster
            .pods
            .iter()
            .filter(|pod| pod.process.is_some())
            .flat_map(|pod| pod.ids.clone())
            .collect();
        let registered: Vec<_> = self.cluster.lists.keys().cloned().collect();
        let waits = |pod: &super::cluster::Pod| {
            pod.exists && pod.process.is_none() && pod.asking.is_none() && registered.contains(&pod.pool)
        };
        let (Some(agent), Some(pod)) = (&mut self.agent, self.cluster.pod(pick, waits)) else { return };
        self.witness.tally.count(LINGERING, pod.ids.iter().any(|id| lingering.contains(id)));
        let units = Some(Units { pool: pod.pool.clone(), ids: pod.ids.clone() });
        pod.asking = agent
            .prepare(PrepareRequest { units, tenant: Some(tenant(pod.number)), saved_nodes: Vec::new() })
            .ok();
    }

    fn toggle(&mut self, pick: usize) {
        let Some(pod) = self.cluster.pod(pick, |pod| pod.process.is_some()) else { return };
        let pid = pod.process.unwrap();
        pod.open = !pod.open;
        if pod.open {
            pod.ids.iter().for_each(|id| self.kernel.open_group(pid, self.kernel.group(id)).unwrap());
        } else {
            self.kernel.close(pid);
        }
    }

    fn crash(&mut self) {
        self.doom = None;
        self.kernel.revive(|| None);
        if let Some(mut agent) = self.agent.take() {
            self.clock = agent.now_ns();
        }
        self.cluster.pods.iter_mut().for_each(|pod| pod.asking = None);
    }

    fn stop_shim(&mut self) {
        if std::mem::take(&mut self.cluster.shim_runs) {
            self.agent.iter_mut().for_each(|agent| agent.connect(Serve::DevicePlugin, false));
        }
        self.cluster.offer = None;
        self.cluster.reports.clear();
        self.cluster.hang_up();
    }

    fn start(&mut self, parties: u8) {
        let connected = self.agent.is_some() && self.cluster.shim_runs;
        if parties & 1 != 0 && self.agent.is_none() {
            let (sender, effects) = (channel(), self.effects.0.clone());
            self.events = sender.1;
            self.kernel.watch(Box::new(move |event| sender.0.send(event).unwrap_or_default())).unwrap();
            let hooks = Box::new(move |argv: &[String], variables: &BTreeMap<String, String>| {
                let (unit, pod) = (variables["PCIE_DEVICE"].clone(), variables["PCIE_POD_UID"].clone());
                effects.send(Effect::Hook { name: argv[0][1..].into(), unit, pod }).unwrap();
            });
            let (kernel, state) = (Arc::new(self.kernel.clone()), self.outage.state_dir());
            self.agent = Some(Simulator::start(kernel, &self.config, &state, self.clock, hooks));
        }
        self.cluster.shim_runs |= parties & 2 != 0;
        self.cluster.kubelet_runs |= parties & 4 != 0;
        if let Some(agent) = self.agent.as_mut().filter(|_| self.cluster.shim_runs && !connected) {
            agent.connect(Serve::DevicePlugin, true);
        }
    }

    fn reboot(&mut self, swap: bool) {
        // A reboot is known to lose the records that a full disk has sent to /run.
        if !self.outage.records_are_on_disk() {
            return;
        }
        self.outage.end();
        (self.agent, self.clock) = (None, BOOTED);
        self.stop_shim();
        self.cluster.kubelet_runs = false;
        for pod in &mut self.cluster.pods {
            (pod.process, pod.started_in_this_boot) = (None, false);
            pod.rebooted = true;
            pod.bereft |= swap && pod.is_on(A);
        }
        self.witness.reboot();
        self.kernel.reboot();
        if swap {
            self.swaps += 1;
            self.witness.replace(A);
            [A1, A].iter().for_each(|address| self.kernel.unplug(address));
            self.hardware.card(self.swaps).into_iter().for_each(|function| self.kernel.plug(function));
        }
    }
}

/// The monotonic clock when a boot comes to start the agent.
const BOOTED: u64 = 20_000_000_000;
