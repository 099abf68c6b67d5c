//! Whether a unit that exists is still desired.

use super::{Desired, Verdict};
use crate::device::{Host, is_on_its_driver};
use crate::model::{Assignment, Kind, Removal, UnitId, UnitRecord};

/// A rule that does not fit the host is no reason. `lost` is set if the unit's hardware is gone or replaced.
pub(crate) fn reason_to_remove(
    desired: &Desired,
    host: Host<'_>,
    id: UnitId,
    unit: &UnitRecord,
    lost: bool,
) -> Option<Removal> {
    if lost && unit.pool().and_then(|pool| desired.own_names.get(pool)).is_some_and(|owner| *owner != id) {
        return Some(Removal::HardwareChanged);
    }
    for (rule, verdict) in unit.addresses().filter_map(|address| desired.named.get(&address)) {
        let (wanted_id, wanted) = match verdict {
            Verdict::Wanted(wanted) => (*wanted, &desired.units[wanted]),
            Verdict::Contested => return None,
            Verdict::Excluded | Verdict::Bridge => continue,
        };
        let assignment = &rule.assignment;
        let changed = wanted_id != id || lost || !wanted.functions.iter().copied().eq(unit.addresses());
        let moved =
            (!assignment.is_like(&unit.assignment)).then(|| reason_to_move(&unit.assignment, assignment));
        let functions = host.inventory.present(unit.addresses().filter(|_| rule.settings.plain_driver));
        let on_variant = functions.iter().any(|it| it.on_vfio() && !is_on_its_driver(it, &rule.settings));
        let why = moved.or(changed.then_some(Removal::HardwareChanged));
        let ended = unit.companions.iter().find(|companion| !wanted.companions.contains(companion));
        let why = why.or(ended.map(|(pool, _)| Removal::Companion(pool.clone())));
        return why.or(on_variant.then_some(Removal::PlainDriver)).filter(|_| wanted.refusal.is_none());
    }
    if unit.assignment.kind() == Kind::Slice {
        let kept =
            desired.slices.contains_key(&unit.primary()) || desired.unmatched.contains(&unit.assignment);
        return (!kept).then_some(Removal::Unwanted);
    }
    // A rule cannot match what is not there, so the unit stays until it is back or forgotten.
    let resized_away = lost && unit.functions[0].vf.is_some_and(|vf| desired.pfs.contains_key(&vf.parent));
    let present = host.inventory.functions.get(&unit.primary()).filter(|function| function.readable && !lost);
    let kept = desired.unmatched.contains(&unit.assignment)
        || (present.is_none() && desired.rules.contains_key(&unit.assignment));
    let restore = || present.and_then(|function| host.undo_plan(function));
    (resized_away || !kept)
        .then(|| restore().map_or(Removal::Unwanted, |it| Removal::GiveBack(it.original.driver)))
}

fn reason_to_move(from: &Assignment, to: &Assignment) -> Removal {
    match from.pool().zip(to.pool()).filter(|(old, new)| old.0 == new.0) {
        None => Removal::Move(to.clone()),
        Some(_) if from.kind() != to.kind() => Removal::Driver(to.kind()),
        Some((_, (_, serve))) => Removal::Serve(serve),
    }
}
