//! Mistakes that show without a host. The agent loads such a config all the same, and reports them device by device.

use itertools::Itertools;

use super::{Config, Criterion, Error, Scope, Selector, Test};
use crate::model::{Kind, Origin};

pub(crate) fn lint(config: &Config) -> Vec<Error> {
    // Pools of slices share their parents, and of several `[[bind]]` rules the first counts.
    let whole = config.rules.iter().filter(|rule| rule.mediated.is_none());
    let rivals = whole
        .clone()
        .array_combinations()
        .filter(|pair| pair.iter().any(|rule| rule.assignment.pool().is_some()));
    let units = rivals.map(|pair| pair.map(|rule| (&rule.scope, &rule.origin)));
    let pfs = config.sriov.iter().map(|rule| (&rule.scope, &rule.origin)).array_combinations();
    // A PF that gets VFs cannot go to VFIO. A wide selector may be meant for those VFs.
    let on_vfio = whole.clone().filter(|rule| rule.assignment.kind() == Kind::VfioPci);
    let same = config.sriov.iter().cartesian_product(on_vfio).filter(|(pf, rule)| pf.scope == rule.scope);
    let slips = same.map(|(pf, rule)| [(&pf.scope, &pf.origin), (&rule.scope, &rule.origin)]);
    let conflicts = units.chain(pfs).chain(slips).filter_map(|[first, second]| conflict(first, second));
    let selectors = whole.flat_map(|rule| rule.scope.include.iter().map(|selector| (selector, &rule.origin)));
    conflicts
        .chain(selectors.filter_map(|(selector, origin)| beyond_last_vf(config, selector, origin)))
        .collect()
}

fn error(origin: &Origin, cause: String, help: &str) -> Error {
    Error { line: Some(origin.line), ..Error::of_file(&*origin.file, cause, help) }
}

fn conflict((first, other): (&Scope, &Origin), (second, origin): (&Scope, &Origin)) -> Option<Error> {
    // Only a host can show what an `exclude` spares.
    if !first.exclude.is_empty() || !second.exclude.is_empty() {
        return None;
    }
    let mut pairs =
        first.include.iter().cartesian_product(&second.include).flat_map(|(a, b)| [(a, b), (b, a)]);
    let (_, narrow) = pairs.find(|(wide, narrow)| takes_from(wide, narrow))?;
    let cause = format!("this rule and the one at {other} both want devices with {narrow}");
    Some(error(
        origin,
        cause,
        "narrow one `match`, or add an `exclude`; the VFs of a PF are matched by `parent`",
    ))
}

/// Whether, for one of the values that `narrow` lists, `wide` matches all that it does.
fn takes_from(wide: &Selector, narrow: &Selector) -> bool {
    let shares = |Criterion(one): &Criterion, Criterion(other): &Criterion| {
        one.iter().cartesian_product(other).any(|(wide, narrow)| covers(wide, narrow))
    };
    wide.0.iter().all(|one| narrow.0.iter().any(|other| shares(one, other)))
}

fn covers(wide: &Test, narrow: &Test) -> bool {
    match (wide, narrow) {
        (Test::Vf(one), Test::Vf(other)) => {
            one.iter().cartesian_product(other).any(|(a, b)| a.start() <= b.end() && b.start() <= a.end())
        }
        (Test::Parent(wide), Test::Parent(narrow)) => takes_from(wide, narrow),
        (Test::Interface(wide), Test::Interface(narrow)) => wide.covers(narrow),
        (Test::Address(wide), Test::Address(narrow)) => wide.covers(*narrow),
        (Test::Serial(one), Test::Serial(other)) => one.eq_ignore_ascii_case(other),
        (Test::Class(wide, digits), Test::Class(narrow, more)) => {
            more >= digits && narrow >> (4 * (more - digits)) == *wide
        }
        (Test::Id(vendor, None), Test::Id(other, _)) => vendor == other,
        _ => wide == narrow,
    }
}

fn beyond_last_vf(config: &Config, selector: &Selector, origin: &Origin) -> Option<Error> {
    let (test, last) = selector.tests().find_map(|test| match test {
        Test::Vf(ranges) => Some((test, *ranges.last()?.end())),
        _ => None,
    })?;
    let rule_of = |parent: &Selector| {
        let is_one_pf = parent.0.iter().all(|criterion| criterion.0.len() == 1);
        let names = |own: &Selector| own == parent || (is_one_pf && takes_from(own, parent));
        let rule = config.sriov.iter().filter(|rule| rule.scope.include.iter().any(names)).exactly_one().ok();
        rule.filter(|rule| rule.scope.exclude.is_empty())
    };
    let parents =
        selector.tests().filter_map(|test| if let Test::Parent(it) = test { Some(it) } else { None });
    // A PF with no rule, or with vfs = "max", may have any number.
    let counts: Option<Vec<_>> =
        parents.map(|it| rule_of(it).and_then(|rule| Some((rule.vfs?, rule)))).collect();
    let (vfs, rule) = counts?.into_iter().max_by_key(|(vfs, _)| *vfs).filter(|(vfs, _)| last >= *vfs)?;
    let cause = format!("{test} is out of range: the rule at {} makes {vfs} VFs", rule.origin);
    Some(error(origin, cause, "indexes begin at 0; shorten the range, or raise `vfs`"))
}
