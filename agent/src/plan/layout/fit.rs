//! The ways in which a rule that is well written does not fit this host.

use std::collections::BTreeSet;

use pcie_vfio::Address;

use crate::config::{AddressPattern, Scope, Selector, Test};
use crate::model::{Facts, Origin, Problem, ProblemKind, State, digest, list};
use crate::plan::select::{Matcher, Role};

/// Every test, those under `parent` too.
fn tests(selectors: &[Selector]) -> Vec<&Test> {
    let own = selectors.iter().flat_map(|selector| &selector.0).flat_map(|criterion| &criterion.0);
    own.flat_map(|test| match test {
        Test::Parent(parent) => tests(std::slice::from_ref(parent)),
        _ => vec![test],
    })
    .collect()
}

pub(super) fn problems(
    scope: &Scope,
    force: &[AddressPattern],
    origin: &Origin,
    matched: bool,
    matcher: &Matcher<'_>,
    facts: &Facts,
) -> Vec<Problem> {
    let included = tests(&scope.include);
    let written = included.iter().copied().chain(tests(&scope.exclude));
    let addresses =
        written.filter_map(|test| if let Test::Address(pattern) = test { Some(pattern) } else { None });
    let mut problems: Vec<_> = addresses
        .chain(force)
        .filter_map(|pattern| {
            let reason = format!("it could mean {}", list(matcher.ambiguous(*pattern)?));
            Some(Problem::new(
                ProblemKind::Refused,
                format!("the address {pattern} is ambiguous"),
                reason,
                "write it with its domain",
            ))
        })
        .collect();
    if !matched && problems.is_empty() {
        let similar = included.iter().find_map(|test| match test {
            Test::Interface(name) => matcher.similar_interface(name),
            _ => None,
        });
        let help = similar
            .map_or("compare it with `agentctl list`; a rule for other hosts can stay".into(), |name| {
                format!("did you mean the interface {}?", crate::model::printable(name))
            });
        let reason = format!(
            "no device that it could apply to has {}",
            scope.include.iter().map(Selector::to_string).collect::<Vec<_>>().join("; nor ")
        );
        problems.push(Problem::new(
            ProblemKind::NoMatch,
            "a rule matches nothing on this host",
            reason,
            help,
        ));
    }
    problems.extend(scope.include.iter().filter_map(|selector| beyond_last_vf(selector, matcher, facts)));
    problems.into_iter().map(|problem| problem.of(Some(origin))).collect()
}

/// Whether its `parent` is one of these PFs, which has yet to get its VFs.
pub(super) fn awaits_vfs<'a>(
    scope: &Scope,
    pfs: impl Iterator<Item = &'a Address>,
    matcher: &Matcher<'_>,
    facts: &Facts,
) -> bool {
    let mut bare = pfs
        .filter_map(|pf| facts.functions.get(pf))
        .filter(|function| function.pf.as_ref().is_some_and(|pf| pf.vfs.is_empty()));
    let tests = || scope.include.iter().flat_map(|selector| &selector.0).flat_map(|criterion| &criterion.0);
    bare.any(|pf| {
        tests().any(|test| matches!(test, Test::Parent(parent) if matcher.all(&parent.0, pf, Role::Parent)))
    })
}

fn beyond_last_vf(selector: &Selector, matcher: &Matcher<'_>, facts: &Facts) -> Option<Problem> {
    let (indexes, others): (Vec<_>, Vec<_>) =
        selector.0.iter().partition(|criterion| matches!(criterion.0[..], [Test::Vf(_)]));
    let test @ Test::Vf(ranges) = &indexes.first()?.0[0] else { return None };
    let vfs =
        facts.functions.values().filter(|function| matcher.all(others.iter().copied(), function, Role::Take));
    let last = vfs.filter_map(|function| function.vf).map(|vf| vf.index).max()?;
    (*ranges.last()?.end() > last).then(|| {
        let reason = format!("the last VF that it could match has index {last}");
        Problem::new(
            ProblemKind::NoMatch,
            format!("{test} is out of range"),
            reason,
            "shorten the range, or raise `vfs`",
        )
    })
}

/// A value under `exclude` that has matched and no longer does: what it spared may be here under
/// another name. Adds the values that have ever matched to `seen`.
pub(super) fn lapsed_exclude(
    rule: &str,
    scope: &Scope,
    matcher: &Matcher<'_>,
    facts: &Facts,
    state: &State,
    seen: &mut BTreeSet<String>,
) -> Option<String> {
    let mut lapsed = None;
    for selector in &scope.exclude {
        let table = digest(&format!("{rule} {selector}"));
        let functions =
            facts.functions.values().filter(|function| matcher.all(&selector.0, function, Role::Spare));
        let functions: Vec<_> = functions.collect();
        for test in selector.0.iter().flat_map(|criterion| &criterion.0) {
            let key = format!("{table} {test}");
            if functions.iter().any(|function| matcher.test(test, function, Role::Spare)) {
                seen.insert(key);
            } else if state.node.excludes.contains(&key) {
                seen.insert(key);
                lapsed = Some(test.to_string());
            }
        }
    }
    lapsed
}

pub(super) fn lapse(address: Address, test: &str) -> Problem {
    let reason = format!(
        "the rule's `exclude` with {test} used to match and no longer does, so this may be what it spared"
    );
    let help = "correct or remove that `exclude`; until then the rule takes no new device";
    Problem::new(ProblemKind::Refused, format!("cannot take {address}"), reason, help).at(address)
}
