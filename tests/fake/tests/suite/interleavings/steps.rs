//! What can happen next. A number picks among whatever there is to pick from at that moment, and a
//! step that is not possible then does nothing.

use proptest::prelude::*;

#[derive(Debug, Clone, Copy)]
pub(super) enum Step {
    /// So many of the agent's commits, looks, jobs and deliveries, in an order drawn from the seed.
    Agent {
        moves: u8,
        seed: u8,
    },
    /// A moment passes, in which every party runs until it has nothing left to do.
    Flow,
    /// Milliseconds pass.
    Wait(u16),
    Reload(usize),
    /// The shim gets the agent's offer, and the kubelet the shim's list.
    Offer,
    List,
    /// A report begins. A stale one still names the pods that have ended.
    Survey {
        stale: bool,
    },
    /// A report under way arrives, and with `again` stays under way.
    Deliver {
        report: usize,
        again: bool,
    },
    Lose(usize),
    /// With `heard` unset, the shim answers Allocate by itself.
    Admit {
        unit: usize,
        two: bool,
        heard: bool,
    },
    PreStart(usize),
    /// A container closes its devices, or opens them again.
    Toggle(usize),
    /// A container's process ends. If its pod still exists, it may restart.
    Exit(usize),
    Delete(usize),
    ForceDelete(usize),
    Crash,
    /// The agent dies after so many more moves, and its database with it. The copy is left as it was.
    Damage(u8),
    /// The agent is to die in a job, after so many more ops.
    Doom(u8),
    /// Writes fail in each place whose bit is set: the state folder, the fallback in /run, the CDI folder.
    Break(u8),
    Repair,
    StopShim,
    StopKubelet,
    /// Each party that is down and whose bit is set starts.
    Start(u8),
    /// With `swap`, another card of the same model has taken a unit's place.
    Reboot {
        swap: bool,
    },
}

fn pick() -> impl Strategy<Value = usize> {
    0..12_usize
}

fn rarely() -> impl Strategy<Value = bool> {
    prop::bool::weighted(0.2)
}

/// What the agent and the shim get done between two events.
fn progress() -> impl Strategy<Value = Step> {
    prop_oneof![
        5 => (1..8_u8, any::<u8>()).prop_map(|(moves, seed)| Step::Agent { moves, seed }),
        7 => Just(Step::Flow),
        2 => prop::sample::select(&[30, 300, 300, 3000, 30_000][..]).prop_map(Step::Wait),
        1 => Just(Step::Offer),
        1 => Just(Step::List),
        2 => rarely().prop_map(|stale| Step::Survey { stale }),
        2 => (pick(), rarely()).prop_map(|(report, again)| Step::Deliver { report, again }),
        1 => pick().prop_map(Step::Lose),
    ]
}

/// An event, and what usually follows it. Steps drawn one by one would seldom get a pod running.
fn story() -> impl Strategy<Value = Vec<Step>> {
    let admit = || {
        (pick(), rarely(), rarely()).prop_map(|(unit, two, unheard)| Step::Admit {
            unit,
            two,
            heard: !unheard,
        })
    };
    let (start, restart) = (|| pick().prop_map(Step::PreStart), Step::Start(u8::MAX));
    let end = || prop_oneof![pick().prop_map(Step::Delete), pick().prop_map(Step::ForceDelete)];
    let stop = prop_oneof![
        3 => Just(Step::Crash),
        1 => Just(Step::StopShim),
        1 => Just(Step::StopKubelet),
    ];
    prop_oneof![
                5 => (admit(), start()).prop_map(|(admit, start)| vec![admit, start]),
                4 => (end(), admit(), start()).prop_map(|(end, admit, start)| vec![end, admit, start]),
                2 => (pick(), start()).prop_map(|(pod, start)| vec![Step::Exit(pod), start]),
                2 => end().prop_map(|end| vec![end]),
                2 => pick().prop_map(|pod| vec![Step::Toggle(pod)]),
                3 => pick().prop_map(|config| vec![Step::Reload(config), Step::Flow]),
                1 => (0..5_u8, pick()).prop_map(move |(ops, config)| vec![Step::Doom(ops), Step::Reload(config), Step::Flow, restart]),
                1 => (0..2_u8, end()).prop_map(move |(ops, end)| vec![Step::Doom(ops), end, Step::Flow, restart]),
                1 => (pick(), admit()).prop_map(|(config, admit)| vec![Step::Reload(config), admit]),
                2 => (1..8_u8, prop_oneof![end(), pick().prop_map(Step::Reload), admit()], start()).prop_map(|(places, event, start)| vec![Step::Break(places), event, start, Step::Repair]),
        2 => (end(), admit(), start(), 0..40_u8).prop_map(move |(end, admit, start, moves)| vec![end, admit, start, Step::Damage(moves), restart]),
        1 => pick().prop_map(move |pod| vec![Step::Exit(pod), Step::StopKubelet, Step::Flow, restart]),
    4 => (stop, 0..8_u8).prop_map(move |(stop, first)| vec![stop, Step::Start(first), restart]),
                1 => (rarely(), start()).prop_map(move |(swap, start)| vec![Step::Reboot { swap }, restart, Step::Flow, start]),
            ]
}

/// Stories that overlap: each event is put off by a random time, and followed by some progress.
pub(super) fn sequence() -> impl Strategy<Value = Vec<Step>> {
    let timing = (0..20_usize, prop::collection::vec(progress(), 0..3));
    prop::collection::vec((story(), prop::collection::vec(timing, 5)), 1..14).prop_map(|stories| {
        // Most of what can go wrong needs a pod that has been running.
        let first =
            [Step::Admit { unit: stories.len(), two: false, heard: true }, Step::PreStart(0), Step::Flow];
        let mut timed = Vec::from(first.map(|step| (0, step)));
        for (index, (events, timings)) in stories.into_iter().enumerate() {
            let mut time = index * 20;
            for (event, (delay, progress)) in events.into_iter().zip(timings) {
                time += delay;
                timed.extend([event].into_iter().chain(progress).map(|step| (time, step)));
            }
        }
        timed.sort_by_key(|(time, _)| *time);
        timed.into_iter().map(|(_, step)| step).collect()
    })
}

pub(super) fn choose<T>(among: impl IntoIterator<Item = T>, pick: usize) -> Option<T> {
    let mut all: Vec<_> = among.into_iter().collect();
    (!all.is_empty()).then(|| all.swap_remove(pick % all.len()))
}
