//! Faults that a test sets around ops and commits.

use std::collections::BTreeMap;

use nix::errno::Errno;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use pcie_vfio::Op;
use serde::{Deserialize, Serialize};

use super::FakeKernel;

/// A moment at which a fault can strike.
#[derive(Debug, Clone, Copy)]
pub enum Point<'a> {
    Before(&'a Op),
    After(&'a Op),
    Commit(Commit),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Commit {
    Before,
    /// sled is written, and `state.json` is not.
    Between,
    After,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    Fail(Errno),
    /// The op reports success and does nothing.
    Ignore,
    /// Waits, an op with its device lock held, until the trap is dropped.
    Block,
    /// SIGKILL for the agent and its workers. No op has any effect until [`FakeKernel::revive`].
    Kill,
}

type Rule = Box<dyn FnMut(Point<'_>) -> Option<Fault> + Send>;

#[derive(Default)]
pub(super) struct Traps {
    rules: BTreeMap<u64, (Rule, usize)>,
    last: u64,
    /// The agent's process group.
    victim: Option<Pid>,
    pub(super) killed: bool,
}

impl Traps {
    /// The first fault that a rule asks for, with the rule's key.
    pub(super) fn spring(&mut self, point: Point<'_>) -> Option<(u64, Fault)> {
        let (key, fault) = self.rules.iter_mut().find_map(|(key, (rule, hits))| {
            let fault = rule(point)?;
            *hits += 1;
            Some((*key, fault))
        })?;
        if fault == Fault::Kill {
            self.killed = true;
            if let Some(victim) = self.victim {
                killpg(victim, Signal::SIGKILL).expect("the agent is this test's child");
            }
        }
        Some((key, fault))
    }

    pub(super) fn is_set(&self, key: u64) -> bool {
        self.rules.contains_key(&key)
    }
}

/// A rule that is in force until this is dropped.
#[must_use]
pub struct Trap {
    kernel: FakeKernel,
    key: u64,
}

impl Trap {
    pub fn hits(&self) -> usize {
        self.kernel.lock().traps.rules[&self.key].1
    }
}

impl Drop for Trap {
    fn drop(&mut self) {
        self.kernel.change(|machine| machine.traps.rules.remove(&self.key));
    }
}

impl FakeKernel {
    /// `rule` runs with the machine locked, so it must not call the kernel.
    pub fn trap(&self, rule: impl FnMut(Point<'_>) -> Option<Fault> + Send + 'static) -> Trap {
        let traps = &mut self.lock().traps;
        traps.last += 1;
        traps.rules.insert(traps.last, (Box::new(rule), 0));
        Trap { kernel: self.clone(), key: traps.last }
    }

    /// Strikes before each op that `chosen` accepts.
    pub fn trap_op(&self, fault: Fault, mut chosen: impl FnMut(&Op) -> bool + Send + 'static) -> Trap {
        self.trap(move |point| matches!(point, Point::Before(op) if chosen(op)).then_some(fault))
    }

    /// Ends the effect of a [`Fault::Kill`]. `start` gives the process group that the next one
    /// hits, and no op is served until it has.
    pub fn revive(&self, start: impl FnOnce() -> Option<Pid>) {
        let traps = &mut self.lock().traps;
        (traps.killed, traps.victim) = (false, start());
    }
}
