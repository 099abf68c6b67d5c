//! One line for the steps that do the same to many VFs of one PF, or to many units of one pool.

use itertools::Itertools;
use pcie_agent_api::{Event, Step};
use pcie_term::{Line, Tone, parts};

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Detail {
    /// A line for each step and event.
    #[default]
    Full,
    Summary,
}

/// In the order of the first of each. Items with no key stay alone.
fn grouped<'a, T, K: PartialEq>(
    items: impl Iterator<Item = &'a T>,
    key: impl Fn(&'a T) -> Option<K>,
) -> Vec<Vec<&'a T>> {
    let mut groups = Vec::<(Option<K>, Vec<_>)>::new();
    for (own, item) in items.map(|item| (key(item), item)) {
        match own.as_ref().and_then(|_| groups.iter_mut().find(|(other, _)| *other == own)) {
            Some((_, group)) => group.push(item),
            None => groups.push((own, vec![item])),
        }
    }
    groups.into_iter().map(|(_, group)| group).collect()
}

/// `place` is the pool of an offer or a withdrawal, and else the parent.
fn sentence(action: &str, count: usize, place: &str, reason: Option<&str>) -> String {
    match (action, reason) {
        ("offer", _) => format!("offer {count} units in {place}"),
        ("withdraw", Some(why)) => format!("take each of {count} units out of pool {place}, {why}"),
        ("take", _) => format!("take {count} VFs of {place} to VFIO"),
        ("give-back", _) => format!("give {count} VFs of {place} back"),
        ("configure-vfs", _) => format!("configure {count} VFs of {place}"),
        ("make-slice", _) => format!("make {count} slices of {place}"),
        ("remove-slice", _) => format!("remove {count} slices of {place}"),
        ("set-owner", _) => format!("set the owner of {count} devices of {place}"),
        _ => format!("{action} {count} devices of {place}"),
    }
}

/// A summary has what was done and what went wrong. A unit that stays unhealthy is among the problems at the end.
pub(super) fn events(events: &[Event], detail: Detail) -> Vec<Line> {
    const PASSING: [&str; 6] = ["healthy", "unhealthy", "lease", "released", "opened", "closed"];
    fn place(event: &Event) -> Option<&str> {
        event.done.as_ref().and(event.pool.as_deref().or(event.parent.as_deref()))
    }
    if detail == Detail::Full {
        return events.iter().map(parts::event).collect();
    }
    let shown = events.iter().filter(|event| !PASSING.contains(&event.kind.as_str()));
    let line = |group: Vec<&Event>| {
        let (first, count) = (group[0], group.iter().map(|it| &it.address).unique().count());
        match place(first).filter(|_| count > 1) {
            Some(place) => Line::toned(Tone::Good, "done: ").then(sentence(
                &first.kind,
                count,
                place,
                first.reason.as_deref(),
            )),
            None => parts::event(group[group.len() - 1]),
        }
    };
    grouped(shown, |event| Some((&event.kind, place(event)?, &event.reason))).into_iter().map(line).collect()
}

/// Steps that wait for different holders, or have different reasons, keep a line each.
pub(super) fn steps<'a>(steps: impl Iterator<Item = &'a Step>, detail: Detail) -> Vec<Line> {
    if detail == Detail::Full {
        return steps.map(parts::step).collect();
    }
    let key = |step: &'a Step| Some((&step.action, step.pool.as_ref()?, &step.reason, &step.waiting_for));
    let line = |group: Vec<&Step>| {
        let (first, count) = (group[0], group.len());
        match first.pool.as_ref().filter(|_| count > 1) {
            Some(pool) => Line::from(sentence(&first.action, count, pool, first.reason.as_deref()))
                .then(parts::waits(first)),
            None => parts::step(first),
        }
    };
    grouped(steps, key).into_iter().map(line).collect()
}
