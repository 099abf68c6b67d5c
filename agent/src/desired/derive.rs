//! Matches each rule against the host.

use std::collections::{BTreeMap, BTreeSet};

use pcie_vfio::Address;

use super::diagnose::{awaits_vfs, diagnose, excludes_nothing, lapsed_exclude};
use super::names::name_units;
use super::select::{Matcher, Role};
use super::slices::Slicer;
use super::units::Grouper;
use super::{Desired, Verdict};
use crate::config::{CompanionRule, Config};
use crate::device::Host;
use crate::model::{Issue, Refusal, SliceRecord, list};

pub(crate) fn derive(config: &Config, host: Host<'_>) -> Desired {
    let (Host { inventory, records }, nothing) = (host, Config::default());
    let config = if records.node.given_back { &nothing } else { config };
    let (matcher, mut desired) = (Matcher::new(host), Desired::default());
    for (id, unit) in records.units.iter() {
        desired.unit_of.extend(unit.addresses().map(|address| (address, *id)));
        let stored = || records.settings.get(&unit.assignment.key()).cloned().unwrap_or_default();
        desired.settings.entry(unit.assignment.clone()).or_insert_with(stored);
    }
    match_pfs(config, &matcher, &mut desired);
    match_units(config, &matcher, &mut desired);
    name_units(config, host, &mut desired);
    match_companions(config, &matcher, &mut desired);
    if config.unknown {
        // As if every rule were still there, and matched nothing.
        desired.unmatched.extend(records.units.values().map(|unit| unit.assignment.clone()));
        desired.unmatched_sriov.extend(records.pfs.values().map(|pf| pf.rule_id.clone()));
        desired.slices.extend(records.slices.iter().map(|(address, it)| (*address, SliceRecord::clone(it))));
    }
    let unreadable = inventory.functions.values().filter(|it| !it.readable && it.id != Default::default());
    desired.problems.extend(unreadable.map(|function| Issue::UnreadableFunction.at(function.address)));
    desired.problems.extend(inventory.unreadable.clone().map(|why| Issue::UnreadableBus(why).general()));

    for (address, record) in records.functions.iter().filter(|(_, record)| record.original.is_some()) {
        let unit = desired.unit_of.get(address).map(|id| &records.units[id]);
        // A unit whose address has other hardware now has no claim to it.
        let unit = unit.filter(|unit| unit.functions.iter().any(|own| own.matches(&record.fingerprint)));
        if inventory.has(*address) && unit.is_none_or(|unit| !unit.assignment.kind().is_on_vfio()) {
            desired.to_restore.push(*address);
        }
    }
    desired.for_pods = interfaces_for_pods(&desired, host);
    desired
}

/// One that is still to become a unit counts, since udev must know of it before its interface appears.
fn interfaces_for_pods(desired: &Desired, host: Host<'_>) -> BTreeSet<Address> {
    let units = host.records.units.values().filter(|unit| unit.assignment.kind().lends_interface());
    let wanted = desired
        .units
        .values()
        .filter(|it| it.rule.assignment.kind().lends_interface() && it.refusal.is_none());
    let unused = |address: &Address| host.use_of(&host.inventory.functions[address], false).is_none();
    let all = units.map(|unit| unit.primary()).chain(wanted.map(|it| it.functions[0]).filter(unused));
    let vfs = host.inventory.present(all).into_iter().filter(|it| it.vf.is_some() && it.class.is_network());
    vfs.map(|function| function.address).collect()
}

fn match_pfs(config: &Config, matcher: &Matcher<'_>, desired: &mut Desired) {
    for rule in &config.sriov {
        let key = format!("sriov {}", list(&rule.scope.include));
        let lapsed = lapsed_exclude(&key, &rule.scope, matcher, &mut desired.excludes);
        let pfs =
            Vec::from_iter(matcher.find(&rule.scope.include, Role::Parent).filter(|it| it.pf.is_some()));
        desired.unmatched_sriov.extend(pfs.is_empty().then(|| rule.id.clone()));
        desired.problems.extend(diagnose(&rule.scope, &[], &rule.origin, !pfs.is_empty(), matcher));
        for pf in pfs.into_iter().filter(|pf| !matcher.any(&rule.scope.exclude, pf, Role::Spare)) {
            match lapsed.clone().filter(|_| !matcher.host.records.pfs.contains_key(&pf.address)) {
                Some(test) => {
                    desired.problems.push(rule.origin.refuses(pf.address, Refusal::LapsedExclude(test)))
                }
                None => desired.pfs.entry(pf.address).or_default().push(rule.clone()),
            }
        }
    }
}

fn match_units(config: &Config, matcher: &Matcher<'_>, desired: &mut Desired) {
    let (mut matched, mut lapsed) = (BTreeMap::<Address, Vec<usize>>::new(), Vec::new());
    for (index, rule) in config.rules.iter().enumerate() {
        desired.rules.insert(rule.assignment.clone(), rule.clone());
        desired.settings.insert(rule.assignment.clone(), rule.settings.clone());
        // A `[[bind]]` rule's ID changes with its neighbours, and what it matches does not.
        let key =
            rule.assignment.pool().map_or_else(|| list(&rule.scope.include), |(name, _)| name.to_string());
        lapsed.push(lapsed_exclude(&key, &rule.scope, matcher, &mut desired.excludes));
        if let Some((mediated, (pool, _))) = rule.mediated.as_ref().zip(rule.assignment.pool()) {
            let slices =
                Slicer { rule, pool, mediated, matcher, lapsed: lapsed[index].as_ref() }.derive(desired);
            desired.problems.extend(diagnose(&rule.scope, &[], &rule.origin, slices.is_some(), matcher));
            slices.into_iter().flatten().for_each(|address| matched.entry(address).or_default().push(index));
            continue;
        }
        let functions = Vec::from_iter(matcher.find(&rule.scope.include, Role::Take));
        for function in &functions {
            if matcher.any(&rule.scope.exclude, function, Role::Spare) {
                desired.named.entry(function.address).or_insert((rule.clone(), Verdict::Excluded));
            } else {
                matched.entry(function.address).or_default().push(index);
            }
        }
        desired.unmatched.extend(functions.is_empty().then(|| rule.assignment.clone()));
        let fits = !functions.is_empty() || awaits_vfs(&rule.scope, desired, matcher);
        desired.problems.extend(diagnose(&rule.scope, &rule.force, &rule.origin, fits, matcher));
        desired.problems.extend((!functions.is_empty()).then(|| excludes_nothing(rule, matcher)).flatten());
        for pattern in rule.force.iter().filter(|pattern| matcher.ambiguous(**pattern).is_none()) {
            desired.forced.extend(matcher.host.records.functions.keys().filter(|at| pattern.matches(**at)));
        }
    }
    Grouper { config, matcher, matched, lapsed }.group(desired);
}

/// A function goes to the first companion pool that matches it.
fn match_companions(config: &Config, matcher: &Matcher<'_>, desired: &mut Desired) {
    for CompanionRule { origin, name, of, scope } in &config.companions {
        let mut matched = false;
        let cards =
            desired.units.values_mut().filter(|it| it.rule.assignment.pool().is_some_and(|it| it.0 == of));
        for unit in cards {
            for function in matcher.host.inventory.present(unit.functions[1..].iter().copied()) {
                let included = matcher.any(&scope.include, &function, Role::Take);
                let is_free = unit.companions.iter().all(|(_, taken)| *taken != function.address);
                let wanted = included && is_free && !matcher.any(&scope.exclude, &function, Role::Spare);
                unit.companions.extend(wanted.then(|| (name.clone(), function.address)));
                matched |= included;
            }
        }
        desired.problems.extend(diagnose(scope, &[], origin, matched, matcher));
    }
}
