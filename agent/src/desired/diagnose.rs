//! The ways in which a rule that is well written does not fit this host.

use std::collections::BTreeSet;

use pcie_vfio::Address;

use super::Desired;
use super::select::{Matcher, Role, similar_interface};
use crate::config::{AddressPattern, Rule, Scope, Selector, Test};
use crate::model::{Hint, Issue, Origin, Problem, Wipe, digest};

fn own_tests(selectors: &[Selector]) -> impl Iterator<Item = &Test> {
    selectors.iter().flat_map(Selector::tests)
}

/// Those under `parent` too.
fn all_tests(selectors: &[Selector]) -> Vec<&Test> {
    let expanded = own_tests(selectors).flat_map(|test| match test {
        Test::Parent(parent) => all_tests(std::slice::from_ref(parent)),
        _ => vec![test],
    });
    expanded.collect()
}

pub(super) fn diagnose(
    scope: &Scope,
    force: &[AddressPattern],
    origin: &Origin,
    matched: bool,
    matcher: &Matcher<'_>,
) -> Vec<Problem> {
    let included = all_tests(&scope.include);
    let written = included.iter().copied().chain(all_tests(&scope.exclude));
    let addresses =
        written.filter_map(|test| if let Test::Address(pattern) = test { Some(pattern) } else { None });
    let ambiguous =
        |it: &AddressPattern| Some(Issue::AmbiguousAddress(it.to_string(), matcher.ambiguous(*it)?));
    let mut issues = Vec::from_iter(addresses.chain(force).filter_map(ambiguous));
    if !matched && issues.is_empty() {
        let similar_interface = included.iter().find_map(|test| match test {
            Test::Interface(name) => similar_interface(matcher.host.records, &name.text),
            _ => None,
        });
        let hint = empty_parents(scope, matcher)
            .next()
            .map(Hint::NoVfs)
            .or(similar_interface.map(Hint::SimilarInterface));
        let selectors = scope.include.iter().map(Selector::to_string).collect();
        issues.push(Issue::NoMatch { selectors, hint });
    }
    issues.extend(scope.include.iter().filter_map(|selector| beyond_last_vf(selector, matcher)));
    issues.into_iter().map(|issue| issue.general().of(Some(origin))).collect()
}

/// The PFs that its `parent` names, and that have no VFs.
fn empty_parents(scope: &Scope, matcher: &Matcher<'_>) -> impl Iterator<Item = Address> {
    let functions = matcher.host.inventory.functions.values();
    let empty = functions.filter(|it| it.pf.as_ref().is_some_and(|pf| pf.vfs.is_empty()));
    let named = empty.filter(move |pf| {
        let names_it = |parent: &Selector| matcher.all(&parent.0, pf, Role::Parent);
        own_tests(&scope.include).any(|test| matches!(test, Test::Parent(parent) if names_it(parent)))
    });
    named.map(|pf| pf.address)
}

/// Whether its `parent` is a PF that has yet to get its VFs.
pub(super) fn awaits_vfs(scope: &Scope, desired: &Desired, matcher: &Matcher<'_>) -> bool {
    empty_parents(scope, matcher).any(|pf| desired.pfs.contains_key(&pf))
}

/// A typing error in a name under `exclude` has a drive erased that was to be kept.
pub(super) fn excludes_nothing(rule: &Rule, matcher: &Matcher<'_>) -> Option<Problem> {
    let is_name = |test: &&Test| matches!(test, Test::Serial(_) | Test::Address(_) | Test::Slot(_));
    let names = own_tests(&rule.scope.exclude).filter(|_| rule.settings.wipe != Wipe::Never).filter(is_name);
    let functions = || matcher.host.inventory.functions.values();
    let unknown = names.filter(|test| !functions().any(|it| matcher.test(test, it, Role::Spare)));
    let unknown = Vec::from_iter(unknown.map(Test::to_string));
    (!unknown.is_empty()).then(|| Issue::ExcludesNothing(unknown).general().of(Some(&rule.origin)))
}

fn beyond_last_vf(selector: &Selector, matcher: &Matcher<'_>) -> Option<Issue> {
    let (indexes, others): (Vec<_>, Vec<_>) =
        selector.0.iter().partition(|criterion| matches!(criterion.0[..], [Test::Vf(_)]));
    let test @ Test::Vf(ranges) = &indexes.first()?.0[0] else { return None };
    let functions = matcher.candidates(selector, Role::Take).into_iter();
    let vfs = functions.filter(|function| matcher.all(others.iter().copied(), function, Role::Take));
    let last = vfs.filter_map(|function| function.vf).map(|vf| vf.index).max()?;
    (*ranges.last()?.end() > last).then(|| Issue::BeyondLastVf(test.to_string(), last))
}

/// A value under `exclude` that has matched and no longer does: what it spared may be here under
/// another name. Adds the values that have ever matched to `seen`.
pub(super) fn lapsed_exclude(
    rule: &str,
    scope: &Scope,
    matcher: &Matcher<'_>,
    seen: &mut BTreeSet<String>,
) -> Option<String> {
    let mut lapsed = None;
    for selector in &scope.exclude {
        let table = digest(&format!("{rule} {selector}"));
        let functions = matcher.host.inventory.functions.values();
        let functions = Vec::from_iter(functions.filter(|it| matcher.all(&selector.0, it, Role::Spare)));
        for test in selector.tests() {
            let key = format!("{table} {test}");
            if functions.iter().any(|function| matcher.test(test, function, Role::Spare)) {
                seen.insert(key);
            } else if matcher.host.records.node.excludes.contains(&key) {
                seen.insert(key);
                lapsed = Some(test.to_string());
            }
        }
    }
    lapsed
}
