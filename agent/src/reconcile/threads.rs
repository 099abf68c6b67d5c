//! Starts the long-lived threads, and joins them with channels.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::{Duration, Instant, SystemTime};

use pcie_vfio::{Address, Event, Kernel};

use super::Helpers;
use super::owner::{Batch, Input, Owner};
use super::publisher::Publisher;
use crate::apply::{Files, Lanes};
use crate::config::{self, Config};
use crate::gate::Gate;
use crate::model::{Facts, Lock, Moment, Problem, ProblemKind, Pulse};
use crate::observe::{self, PulseTaker, Scope, Surveyor};
use crate::plan::{Ask, Depth, World};
use crate::store::{self, CommitPoint, Store, Trust};

/// Pods bring addresses all day long, and none of them is urgent.
const AFTER_ADDRESS_CHANGE: Duration = Duration::from_secs(2);

/// The owner's end of the gate's queue.
pub(crate) struct Inbox(Sender<Input>, Receiver<Input>);

impl Inbox {
    pub(crate) fn with_gate() -> (Self, Arc<Gate>) {
        let (sender, receiver) = channel();
        let queue = sender.clone();
        (
            Self(sender, receiver),
            Arc::new(Gate::new(move |command| drop(queue.send(Input::Command(command))))),
        )
    }
}

enum Cue {
    /// The owner waits for the facts, whether or not they have changed.
    Asked(Scope),
    Hint(Event),
    Watch(Vec<Address>),
}

fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> std::thread::JoinHandle<T> {
    std::thread::Builder::new().name(name.into()).spawn(work).expect("a thread can be started")
}

fn wall() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

pub(crate) fn start(
    kernel: &Arc<dyn Kernel>,
    config: Result<Config, config::Error>,
    (paths, lock): (store::Paths, store::Lock),
    on_commit: fn(CommitPoint),
    (Inbox(inputs, inbox), gate): (Inbox, Arc<Gate>),
) -> Result<(), store::Error> {
    let opening = spawn("store", move || Store::open(paths, lock, on_commit));
    let started = Moment::now();
    // Subscribe, then scan, so that nothing falls between the two.
    let (cues, cued) = channel();
    let (hints, opens) = (cues.clone(), inputs.clone());
    let watching = kernel.watch(Box::new(move |event| match event {
        Event::Opened(group) => drop(opens.send(Input::Opened(group))),
        hint => drop(hints.send(Cue::Hint(hint))),
    }));
    let deaf = watching.err().map(|error| {
        let help = "allow AF_NETLINK and inotify; until then changes are found by the periodic scan alone";
        Problem::new(ProblemKind::Notice, "the agent gets no events from the kernel", error.to_string(), help)
    });
    gate.set_troubles("events", deaf.into_iter().collect());
    let _ = std::fs::create_dir_all(kernel.root().join(Lock::FOLDER));
    // The locks first: a worker that ends in between has done its work by the scan.
    let pulse = Arc::new(PulseTaker::default().take(&**kernel, &Facts::default(), started));
    let surveyor = Surveyor::new(kernel.clone());

    let (store, state, trust) = opening.join().expect("a panic ends the process")?;
    let mut world = World::new(state, surveyor.facts.clone(), started, wall());
    world.feel(pulse.clone());
    world.begin(config);
    if trust != Trust::Whole {
        world.distrust_records(trust == Trust::Lost);
    }

    let finished = inputs.clone();
    let lanes = Lanes::new(
        Arc::new(Helpers { kernel: kernel.clone(), gate: gate.clone() }),
        Arc::new(move |order, result| drop(finished.send(Input::Finished(order.id, result)))),
    );
    let publisher = Publisher {
        store,
        files: Files::new(kernel.root().clone()),
        lanes,
        gate: gate.clone(),
        owner: inputs.clone(),
    };
    let (batches, to_publish) = channel();
    spawn("store", move || publisher.run(&to_publish));
    let lookout =
        Lookout { kernel: kernel.clone(), surveyor, pulse: PulseTaker::default(), owner: inputs.clone() };
    spawn("survey", move || lookout.run(&cued, pulse));
    // A search of all processes can take a second, and a starting container needs none.
    let [glances, searches] = ["glance", "search"].map(|name| {
        let (asks, asked) = channel::<Vec<Ask>>();
        let (kernel, owner) = (kernel.clone(), inputs.clone());
        spawn(name, move || look(&*kernel, &asked, &owner));
        asks
    });
    let outlets = Outlets { batches, cues, glances, searches };
    spawn("owner", move || own(Owner::new(world), &inbox, &gate, &outlets));
    Ok(())
}

struct Outlets {
    batches: Sender<Batch>,
    cues: Sender<Cue>,
    glances: Sender<Vec<Ask>>,
    searches: Sender<Vec<Ask>>,
}

fn own(mut owner: Owner, inbox: &Receiver<Input>, gate: &Gate, outlets: &Outlets) {
    // The first pass takes no input, so that every command finds a layout.
    let mut inputs = Vec::new();
    loop {
        owner.set_clock(Moment::now(), wall());
        owner.take_marks(gate.new_marks());
        inputs.drain(..).for_each(|input| owner.take(input));
        let effects = owner.turn();
        // The receivers end only with the process.
        if !effects.batch.is_empty() {
            let _ = outlets.batches.send(effects.batch);
        }
        let (glances, searches): (Vec<_>, Vec<_>) =
            effects.asks.into_iter().partition(|ask| ask.depth == Depth::Quick);
        for (outlet, asks) in [(&outlets.glances, glances), (&outlets.searches, searches)] {
            let _ = (!asks.is_empty()).then(|| outlet.send(asks));
        }
        let cues = effects.watch.map(Cue::Watch).into_iter().chain(effects.survey.map(Cue::Asked));
        cues.for_each(|cue| drop(outlets.cues.send(cue)));
        match inbox.recv_timeout(owner.due().map_or(Duration::MAX, |due| due.since(Moment::now()))) {
            Err(RecvTimeoutError::Disconnected) => return,
            first => inputs.extend(first.into_iter().chain(inbox.try_iter())),
        }
    }
}

fn look(kernel: &dyn Kernel, asked: &Receiver<Vec<Ask>>, owner: &Sender<Input>) {
    while let Ok(mut asks) = asked.recv() {
        asks.extend(asked.try_iter().flatten());
        let presences = observe::answer(kernel, &asks, Moment::now());
        let _ = owner.send(Input::Presences(
            asks.iter().zip(presences).map(|(ask, presence)| (ask.id, ask.depth, presence)).collect(),
        ));
    }
}

/// Keeps the facts and the pulse up to date.
struct Lookout {
    kernel: Arc<dyn Kernel>,
    surveyor: Surveyor,
    pulse: PulseTaker,
    owner: Sender<Input>,
}

impl Lookout {
    /// For what raises no event, such as a mount. Its share of a core does not grow with the host.
    fn scan_interval(&self) -> Duration {
        let functions = u32::try_from(self.surveyor.facts.functions.len()).unwrap_or(u32::MAX);
        (Duration::from_millis(150) * functions).max(Duration::from_secs(10))
    }

    fn run(mut self, cues: &Receiver<Cue>, mut last_pulse: Arc<Pulse>) {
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
