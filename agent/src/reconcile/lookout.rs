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
        loop {
            let wait = next_pulse
                .min(next_scan)
                .min(next_network.unwrap_or(next_scan))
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
                        scope.get_or_insert_default().functions.insert(address);
                    }
                    Cue::Hint(Event::Node(group)) => drop(scope.get_or_insert_default().groups.insert(group)),
                    Cue::Hint(Event::Network) => {
                        next_network = next_network.or(Some(now + AFTER_ADDRESS_CHANGE))
                    }
                    Cue::Hint(Event::Lost | Event::Opened(_)) => scope = Some(Scope::all()),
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
            if let Some(scope) = scope {
                self.survey(&scope, asked);
                // In a storm of events, this leaves half of the time to the work that raises them.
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
