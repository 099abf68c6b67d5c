//! The thread that keeps the facts and the pulse up to date.

use super::owner::Input;
use crate::model::{Moment, Pulse};
use crate::observe::{PulseTaker, Scope, Surveyor};
use pcie_vfio::{Address, Event, Kernel};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

/// Pods bring addresses all day long, and none of them is urgent.
const AFTER_ADDRESS_CHANGE: Duration = Duration::from_secs(2);

/// Events closer than this are one storm, such as a PF's VFs appearing.
const STORM_GAP: Duration = Duration::from_millis(50);
const LONGEST_REST: Duration = Duration::from_millis(500);

/// Spaces out the surveys that events cause: the first is at once, and each pause in a storm is
/// twice the last.
struct Pace {
    rest: Duration,
    next: Instant,
}

impl Pace {
    fn surveyed(&mut self, began: Instant, ended: Instant) {
        let storm = began < self.next + STORM_GAP;
        self.rest = (ended - began).max(if storm { self.rest * 2 } else { Duration::ZERO }).min(LONGEST_REST);
        self.next = ended + self.rest;
    }
}

pub(super) enum Cue {
    /// The owner waits for the facts, whether or not they have changed.
    Asked(Scope),
    Hint(Event),
    Watch(Vec<Address>),
}

pub(super) struct Lookout {
    pub(super) kernel: Arc<dyn Kernel>,
    pub(super) surveyor: Surveyor,
    pub(super) pulse: PulseTaker,
    pub(super) owner: Sender<Input>,
}

impl Lookout {
    /// For what raises no event, such as a mount. Its share of a core does not grow with the host.
    fn scan_interval(&self) -> Duration {
        let functions = u32::try_from(self.surveyor.facts.functions.len()).unwrap_or(u32::MAX);
        (Duration::from_millis(150) * functions).max(Duration::from_secs(10))
    }

    pub(super) fn run(mut self, cues: &Receiver<Cue>, mut last_pulse: Arc<Pulse>) {
        let mut next_pulse = Instant::now();
        let (mut next_scan, mut next_network) = (Instant::now() + self.scan_interval(), None);
        let (mut hinted, mut pace) = (None::<Scope>, Pace { rest: Duration::ZERO, next: Instant::now() });
        loop {
            let wait = [next_network, hinted.as_ref().map(|_| pace.next)]
                .into_iter()
                .flatten()
                .fold(next_pulse.min(next_scan), Instant::min)
                .saturating_duration_since(Instant::now());
            let first = match cues.recv_timeout(wait) {
                Err(RecvTimeoutError::Disconnected) => return,
                first => first.ok(),
            };
            let (now, mut scope, mut asked) = (Instant::now(), None::<Scope>, false);
            for cue in first.into_iter().chain(cues.try_iter()) {
                match cue {
                    Cue::Asked(more) => {
                        asked = true;
                        scope.get_or_insert_default().add(more);
                    }
                    Cue::Hint(Event::Function(address)) => {
                        hinted.get_or_insert_default().functions.insert(address);
                    }
                    Cue::Hint(Event::Node(group)) => {
                        hinted.get_or_insert_default().groups.insert(group);
                    }
                    Cue::Hint(Event::Network) => {
                        next_network = next_network.or(Some(now + AFTER_ADDRESS_CHANGE))
                    }
                    Cue::Hint(Event::Lost | Event::Opened(_)) => hinted = Some(Scope::all()),
                    Cue::Watch(watched) => (self.pulse.watched, next_pulse) = (watched, now),
                }
            }
            if now >= next_scan {
                (scope, next_scan) = (Some(Scope::all()), now + self.scan_interval());
            }
            if next_network.take_if(|due| *due <= now).is_some() {
                scope.get_or_insert_default();
            }
            // The pulse goes with every survey that is asked for, since a job may have ended stuck.
            if now >= next_pulse || asked {
                let pulse = Arc::new(self.pulse.take(&*self.kernel, &self.surveyor.facts, Moment::now()));
                // A worker that was stuck has changed something on its way out.
                if last_pulse.locks.keys().any(|address| !pulse.locks.contains_key(address)) {
                    self.survey(&Scope::all(), false);
                }
                next_pulse = now + Duration::from_millis(if pulse.locks.is_empty() { 2500 } else { 500 });
                if std::mem::replace(&mut last_pulse, pulse.clone()) != pulse {
                    let _ = self.owner.send(Input::Pulse(pulse));
                }
            }
            if let Some(hints) = hinted.take_if(|_| scope.is_some() || now >= pace.next) {
                scope.get_or_insert_default().add(hints);
            }
            if let Some(scope) = scope {
                self.survey(&scope, asked);
                pace.surveyed(now, Instant::now());
            }
            if asked {
                // When many jobs end one after another, this leaves half of the time to the rest.
                std::thread::sleep(now.elapsed().min(Duration::from_millis(200)));
            }
        }
    }

    fn survey(&mut self, scope: &Scope, asked: bool) {
        let began = Moment::now();
        if self.surveyor.survey(scope) || asked {
            let _ = self.owner.send(Input::Facts(
                self.surveyor.facts.clone(),
                if asked { began } else { Moment::default() },
            ));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_grow_in_a_storm_and_are_short_again_after_it() {
        let work = Duration::from_millis(10);
        let mut pace = Pace { rest: Duration::ZERO, next: Instant::now() };
        let rests = [0, 0, 0, 0, 0, 0, 0, 0, 60].map(|lull| {
            let began = pace.next + Duration::from_millis(lull);
            pace.surveyed(began, began + work);
            (pace.next - began - work).as_millis()
        });
        assert_eq!(rests, [10, 20, 40, 80, 160, 320, 500, 500, 10]);
    }
}
