//! One line for the steps that do the same to many VFs of one PF, or to many units of one pool.

use itertools::Itertools;
use pcie_agent_api::{Event, Step};
use pcie_term::{Line, Tone, parts};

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
fn sentence(action: &str, count: usize, place: &str) -> String {
    match action {
        "offer" => format!("offer {count} units in {place}"),
        "withdraw" => format!("take {count} units out of pool {place}"),
        "take" => format!("take {count} VFs of {place} to VFIO"),
        "give-back" => format!("give {count} VFs of {place} back"),
        "configure-vfs" => format!("configure {count} VFs of {place}"),
        "make-slice" => format!("make {count} slices of {place}"),
        "remove-slice" => format!("remove {count} slices of {place}"),
        "set-owner" => format!("set the owner of {count} devices of {place}"),
        _ => format!("{action} {count} devices of {place}"),
    }
}

/// What was done and what went wrong. A unit that stays unhealthy is among the problems at the end.
pub(super) fn events(events: &[Event]) -> Vec<Line> {
    const PASSING: [&str; 6] = ["healthy", "unhealthy", "lease", "released", "opened", "closed"];
    fn place(event: &Event) -> Option<&str> {
        event.done.as_ref().and(event.pool.as_deref().or(event.parent.as_deref()))
    }
    let shown = events.iter().filter(|event| !PASSING.contains(&event.kind.as_str()));
    let line =
        |group: Vec<&Event>| match (group.iter().map(|it| &it.address).unique().count(), place(group[0])) {
            (count @ 2.., Some(place)) => {
                Line::toned(Tone::Good, "done: ").then(sentence(&group[0].kind, count, place))
            }
            _ => parts::event(group[group.len() - 1]),
        };
    grouped(shown, |event| Some((&event.kind, place(event)?))).into_iter().map(line).collect()
}

/// Steps that wait for different holders keep a line each.
pub(super) fn steps<'a>(steps: impl Iterator<Item = &'a Step>, verbose: bool) -> Vec<Line> {
    let key =
        |step: &'a Step| Some((&step.action, step.pool.as_ref().filter(|_| !verbose)?, &step.waiting_for));
    let line = |group: Vec<&Step>| match (group.len(), &group[0].pool) {
        (count @ 2.., Some(pool)) => {
            Line::from(sentence(&group[0].action, count, pool)).then(parts::waits(group[0]))
        }
        _ => parts::step(group[0]),
    };
    grouped(steps, key).into_iter().map(line).collect()
}
