//! Makes the slices that pools want, and removes those that the agent has made and none wants.
//!
//! ```text
//!          its parent has room          no other job is at its card          the job ends
//! NoRoom ───────────────────────▶ Queued ───────────────────────────▶ Making ────────────▶ Present
//!    ▲                                                                                       │  │ wanted no more
//!    └───────────────────────── a reboot, or its parent goes ────────────────────────────────┘  ▼
//!                                                 Gone ◀──────── Removing ◀──────────────── Withdrawing
//! ```
//!
//! A slice with a lease counts as wanted. Types share their card's capacity, so a card gets one slice at a time,
//! first those with a lease, then those that it has had, and last those of `count = "max"`.
//! While a job or a worker is at a slice, it is `Busy`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use itertools::Itertools;
use pcie_vfio::{Address, Parent};

use super::Context;
use super::jobs::{Attempt, Jobs};
use super::vf_users::held_whole;
use crate::config::{Config, SliceCount};
use crate::device::replacement;
use crate::job::{Job, JobKind};
use crate::model::{Inventory, PoolName, SliceRecord, Step, StepKind, Wait};

#[derive(Debug, Clone, Copy, PartialEq)]
enum SliceState {
    Busy,
    NoRoom,
    Queued,
    Making,
    Present,
    Withdrawing,
    Removing,
    Gone,
}

#[derive(Debug, Clone, Copy, Default)]
struct Conditions {
    busy: bool,
    wanted: bool,
    present: bool,
    is_unit: bool,
    has_room: bool,
    card_is_busy: bool,
}

impl SliceState {
    fn of(now: Conditions) -> Self {
        match now {
            Conditions { busy: true, .. } => Self::Busy,
            Conditions { wanted: true, present: true, .. } => Self::Present,
            Conditions { wanted: true, has_room: false, .. } => Self::NoRoom,
            Conditions { wanted: true, card_is_busy: true, .. } => Self::Queued,
            Conditions { wanted: true, .. } => Self::Making,
            Conditions { is_unit: true, .. } => Self::Withdrawing,
            Conditions { present: true, .. } => Self::Removing,
            _ => Self::Gone,
        }
    }
}

/// The cards at which a slice has its turn, and what the others wait for if that turn is held up.
type BusyCards = BTreeMap<Parent, Option<Wait>>;

pub(crate) fn step(cx: &mut Context<'_>) {
    let at_work = cx.jobs.running().filter(|job| job.kind.changes_slice());
    let mut busy_cards = BusyCards::from_iter(
        at_work.filter_map(|job| Some((cx.records.slices.get(&job.touches[0])?.card.clone(), None))),
    );
    let (made, mut making_room) = (cx.records.slices.clone(), BTreeSet::new());
    let new = cx.desired.slices.iter().filter(|(address, _)| !made.contains_key(address));
    let new = new.sorted_by_key(|(_, record)| rank(cx.config, &record.pool)).map(|(address, _)| address);
    let turn = |address: &&Address| cx.unit_at(**address).map_or(2, |(_, it)| u8::from(it.lease.is_none()));
    for address in made.keys().sorted_by_key(turn).chain(new) {
        let record = cx.desired.slices.get(address).unwrap_or_else(|| &made[address]);
        step_slice(cx, *address, record, &mut busy_cards);
        if !cx.desired.slices.contains_key(address) && cx.records.slices.contains_key(address) {
            making_room.insert(record.card.clone());
        }
    }
    for (card, problem) in &cx.desired.shortfalls {
        let gets_vfs =
            |at| cx.desired.pfs.contains_key(&at) && cx.inventory.pf(at).is_some_and(|pf| pf.vfs.is_empty());
        match problem.slices_to_make().filter(|_| making_room.contains(card)) {
            Some(step) => cx.wait(step, Wait::SlicesRemoved),
            None if busy_cards.contains_key(card) || card.address().is_some_and(gets_vfs) => {}
            None => cx.problem(problem.clone()),
        }
    }
}

/// Which pool gets room first.
fn rank(config: &Config, pool: &PoolName) -> Option<(bool, usize)> {
    let (index, rule) =
        config.rules.iter().find_position(|it| it.assignment.pool().is_some_and(|it| it.0 == pool))?;
    Some((rule.mediated.as_ref()?.count == SliceCount::Max, index))
}

fn step_slice(cx: &mut Context<'_>, address: Address, record: &SliceRecord, busy_cards: &mut BusyCards) {
    let unit = cx.unit_at(address);
    let leased = unit.as_ref().is_some_and(|(_, unit)| unit.lease.is_some());
    let whole = record.card.address().and_then(|card| held_whole(cx, card));
    let state = SliceState::of(Conditions {
        busy: cx.busy([address]).is_some(),
        wanted: cx.desired.slices.contains_key(&address)
            || (leased && replacement(cx.host(), record).is_none()),
        present: cx.inventory.slice_at(address) == Some(&record.slice),
        is_unit: unit.is_some(),
        has_room: cx.inventory.room_for(&record.slice) > 0,
        card_is_busy: busy_cards.contains_key(&record.card)
            || whole.is_some()
            || cx.busy(record.card.address()).is_some(),
    });
    let (make, remove) = (
        Step::new(address, StepKind::MakeSlice(record.slice.clone())),
        Step::new(address, StepKind::RemoveSlice),
    );
    match state {
        SliceState::Present => cx.records.slices.put(address, record.clone()),
        SliceState::Queued => {
            let lock = record.card.address().and_then(|card| cx.lock_at(card));
            let stalled = busy_cards.get(&record.card).cloned().flatten();
            let waiting_for = lock.map(|lock| Wait::Worker(lock.what.clone())).or(whole).or(stalled);
            cx.out.status.steps.push(Step { waiting_for, ..make });
        }
        SliceState::Making if !cx.backs_off(&make) => {
            cx.records.slices.put(address, record.clone());
            busy_cards.insert(record.card.clone(), None);
            cx.start(Job::new(make, JobKind::MakeSlice(record.slice.clone()), [address]));
        }
        // It keeps its turn, or a pool that comes later could take its room.
        SliceState::Making if matches!(cx.attempt(&make), Attempt::Failed { error, .. } if error.is_unstored()) =>
        {
            busy_cards.insert(record.card.clone(), Some(Wait::Job(make.into())));
        }
        SliceState::Removing if !cx.backs_off(&remove) => {
            let idle = cx.host().expect_idle([address]);
            cx.start(Job { idle, ..Job::new(remove, JobKind::RemoveSlice, [address]) });
        }
        SliceState::Gone => drop(cx.records.slices.remove(&address)),
        _ => {}
    }
}

/// A slice that is being made anew is away for a moment. The kubelet fails a pod that it admits while its unit is
/// listed unhealthy, so the slice stays as it was `before` until the job ends.
pub(crate) fn without_gaps(mut scanned: Arc<Inventory>, before: &Inventory, jobs: &Jobs) -> Arc<Inventory> {
    let remade = jobs.running().filter(|job| matches!(job.kind, JobKind::RemakeSlice(_)));
    for function in before.present(remade.map(|job| job.touches[0])) {
        Arc::make_mut(&mut scanned).functions.insert(function.address, function);
    }
    scanned
}

#[cfg(test)]
mod tests {
    use super::SliceState::*;
    use super::*;

    #[test]
    fn transitions() {
        let none = Conditions::default();
        let wanted = Conditions { wanted: true, ..none };
        for (conditions, state) in [
            (wanted, NoRoom),
            (Conditions { has_room: true, card_is_busy: true, ..wanted }, Queued),
            (Conditions { has_room: true, ..wanted }, Making),
            (Conditions { has_room: true, busy: true, ..wanted }, Busy),
            (Conditions { present: true, card_is_busy: true, ..wanted }, Present),
            (Conditions { present: true, is_unit: true, ..none }, Withdrawing),
            (Conditions { is_unit: true, has_room: true, ..none }, Withdrawing),
            (Conditions { present: true, ..none }, Removing),
            (Conditions { busy: true, ..none }, Busy),
            (Conditions { has_room: true, ..none }, Gone),
        ] {
            assert_eq!(SliceState::of(conditions), state, "{conditions:?}");
        }
    }
}
