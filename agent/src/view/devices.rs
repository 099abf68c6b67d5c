//! Each function, with why it is or is not in a pool.

use std::collections::{BTreeMap, BTreeSet};

use pcie_agent_api as api;
use pcie_vfio::{Address, Function};
use tonic::Status;

use super::convert::{origin, texts};
use super::holders::holders_of;
use super::{Snapshot, slices};
use crate::desired::{Verdict, find_function};
use crate::device::{ResetPlan, drive_record};
use crate::model::*;
use crate::planner::Node;

/// The problems and steps, by what each is about.
struct Notes<'a> {
    problems: BTreeMap<Subject, &'a Problem>,
    steps: BTreeMap<Subject, &'a Step>,
}

fn describe(step: &Step) -> String {
    match &step.waiting_for {
        Some(wait) => format!("the agent is to {step}, and waits for {wait}"),
        None => format!("the agent is about to {step}"),
    }
}

pub(crate) fn devices(snapshot: &Snapshot, subject: &str) -> Result<Vec<api::Device>, Status> {
    let node = snapshot.node();
    let others = slices::other_parents(node).filter(|it| ["", &it.address].contains(&subject.trim()));
    let others = Vec::from_iter(others);
    let addresses: BTreeSet<_> = match subject.trim() {
        "" => node.inventory.functions.keys().chain(node.desired.unit_of.keys()).copied().collect(),
        _ if !others.is_empty() => BTreeSet::new(),
        subject => [find_function(node.host(), subject)?].into(),
    };
    // A PF without a link is in no other state for that.
    let problems =
        snapshot.status.problems.iter().rev().filter(|it| !matches!(it.issue, Issue::NoLink { .. }));
    let problems = problems.filter_map(|it| Some((it.subject?, it))).collect();
    let notes = Notes { problems, steps: snapshot.status.steps.iter().map(|it| (it.subject, it)).collect() };
    Ok(addresses.into_iter().map(|address| device(snapshot, address, &notes)).chain(others).collect())
}

fn device(snapshot: &Snapshot, address: Address, notes: &Notes<'_>) -> api::Device {
    let (node, desired) = (snapshot.node(), &snapshot.node().desired);
    let record = node.records.functions.get(&address);
    let remembered = || {
        let FunctionRecord { fingerprint, class, .. } = record.map(|it| (**it).clone()).unwrap_or_default();
        let Fingerprint { id, subsystem, vf, .. } = fingerprint;
        Function { id, subsystem, class, vf, ..Function::unreadable(address) }
    };
    let function = node.inventory.functions.get(&address).cloned().unwrap_or_else(|| remembered().into());
    let members = || node.inventory.group_of(&function);
    let blockers =
        members().filter(|member| member.driver.as_ref().is_some_and(|driver| !driver.shares_group()));
    let sriov_rule = desired.pfs.get(&function.vf.map_or(address, |vf| vf.parent)).map(|rules| &rules[0]);
    let with_status = |id: &UnitId| Some((node.records.units.get(id)?, snapshot.status.units.get(id)?, *id));
    let unit = desired.unit_of.get(&address).and_then(with_status);
    let (state, reason) = match unit {
        Some((_, status, id)) => (status.state.into(), reason_of_unit(snapshot, address, id, notes)),
        None => state_outside_units(node, &function, notes),
    };
    let named = desired.named.get(&address).filter(|(_, verdict)| *verdict != Verdict::Excluded);
    let rule = named.map(|(rule, _)| rule).or_else(|| desired.rules.get(&unit?.0.assignment));
    let rule = rule.or_else(|| desired.parents.get(&address.into()));
    let companion = unit.and_then(|(unit, ..)| unit.companions.iter().find(|(_, own)| *own == address));
    let links = node
        .health
        .links
        .get(&function.vf.map_or(address, |vf| vf.parent).card())
        .map_or(&[][..], Vec::as_slice);
    let link = links.iter().find(|link| link.is_narrow()).or(links.first());
    api::Device {
        address: address.to_string(),
        id: function.id.to_string(),
        name: String::new(),
        driver: function.driver.as_ref().map(ToString::to_string),
        iommu_group: function.group.map(|group| group.0),
        numa_node: function.numa,
        pool: companion
            .map(|(pool, _)| pool)
            .or(unit.and_then(|(unit, ..)| unit.pool()))
            .map(ToString::to_string),
        state: state.into(),
        healthy: unit.map(|(_, status, _)| status.unhealthy.is_none()),
        leaving: unit.is_some_and(|(_, it, _)| it.unhealthy.as_ref().is_some_and(Reason::was_asked_for)),
        reason,
        class: function.class.to_string(),
        subsystem_id: function.subsystem.to_string(),
        unit: unit.map(|(.., id)| id.to_string()),
        interfaces: record.map(|record| record.interfaces.clone()).unwrap_or_default(),
        serial: record.and_then(|record| record.fingerprint.serials().next()),
        slot: node.inventory.slot_of(&function).map(String::from),
        parent: function
            .vf
            .map(|vf| vf.parent.to_string())
            .or(function.slice.as_ref().map(|it| it.parent.to_string())),
        vf_index: function.vf.map(|vf| vf.index.into()),
        vfs: function.pf.as_ref().and_then(|pf| pf.vfs.len().try_into().ok()),
        max_vfs: function.pf.as_ref().map(|pf| pf.max_vfs.into()),
        pcie_root: function.root_bus.to_string(),
        bridges: texts(function.bridges.iter()),
        group_members: texts(members().filter(|_| function.group.is_some()).map(|member| member.address)),
        group_blockers: texts(
            blockers
                .filter(|_| function.group.is_some() && function.slice.is_none())
                .map(|member| member.address),
        ),
        direct_region: function.direct_region,
        can_reset: function.can_reset,
        found_on: record.and_then(|record| Some(record.original.as_ref()?.driver.as_ref()?.to_string())),
        rule: rule.map(|rule| origin(&rule.origin)),
        sriov_rule: sriov_rule.map(|rule| origin(&rule.origin)),
        host_uses: texts(node.inventory.uses_of(address).iter().filter(|_| function.slice.is_none())),
        holders: unit.map(|(unit, _, id)| holders_of(snapshot, id, unit)).unwrap_or_default(),
        link: node.inventory.port(address).map(|port| port.state().to_string()),
        mtu: node.inventory.port(address).and_then(|port| port.settings.mtu),
        link_type: node.host().link_type(&function).map(|link_type| link_type.to_string()),
        rdma: record.is_some_and(|record| record.rdma),
        pkey: record.and_then(|record| Some(format!("{:#06x}", record.pkey?))),
        acpi_index: function.acpi_index,
        noiommu: function.no_iommu,
        slice: function.slice.as_ref().map(|slice| slices::type_of(node, slice)),
        slice_types: slices::types_of(node, &address.into()),
        unit_reset: unit.map(|(unit, ..)| reset_of(node, unit).into()),
        erase_method: unit.and_then(|(unit, ..)| erase_method(node, unit)),
        pcie_link: link.map(|it| api::PcieLink {
            width: it.width,
            max_width: it.max_width,
            speed: it.speed.clone(),
        }),
    }
}

fn erase_method(node: &Node, unit: &UnitRecord) -> Option<String> {
    let (wipe, (_, record)) =
        (node.desired.settings_of(&unit.assignment).wipe, drive_record(node.host(), &unit.functions[0])?);
    record
        .found
        .as_ref()?
        .method(wipe == Wipe::Secure)
        .ok()
        .filter(|_| wipe != Wipe::Never)
        .map(|it| it.to_string())
}

fn reset_of(node: &Node, unit: &UnitRecord) -> &'static str {
    match node.host().best_reset(unit) {
        ResetPlan::None => "none",
        ResetPlan::Bus(_) => "bus",
        ResetPlan::Remake(_) => "remake",
        _ if node.host().lacks_reset(unit).is_some() => "partial",
        ResetPlan::Functions(_) | ResetPlan::Unbound(_) => "function",
    }
}

fn reason_of_unit(snapshot: &Snapshot, address: Address, id: UnitId, notes: &Notes<'_>) -> String {
    let Node { desired, records, inventory, .. } = snapshot.node();
    let group = |address| inventory.functions.get(&address).map(|function| function.group);
    let (unit, status) = (&records.units[&id], &snapshot.status.units[&id]);
    let membership = match desired.rules.get(&unit.assignment).map(|rule| &rule.origin) {
        _ if group(address) != group(unit.primary()) => {
            format!("it is on the card of {id}, and goes with it")
        }
        _ if address != unit.primary() => format!("it shares its IOMMU group with {id}, and goes with it"),
        Some(origin) if desired.named.contains_key(&address) => format!("the rule at {origin} matches it"),
        Some(origin) => format!("the rule at {origin} has matched it"),
        None => "its rule is gone".into(),
    };
    let waiting =
        notes.steps.get(&id.into()).filter(|step| step.waiting_for.is_some()).map(|step| describe(step));
    // A step that withdraws it gives the same reason.
    let withdraws = waiting.is_some() && notes.steps[&id.into()].removal().is_some();
    let unhealthy = status.unhealthy.iter().filter(|why| !(withdraws && matches!(why, Reason::Draining(_))));
    let parts: Vec<_> = unhealthy.map(ToString::to_string).chain(waiting).collect();
    if parts.is_empty() { membership } else { parts.join("; ") }
}

fn state_outside_units(node: &Node, function: &Function, notes: &Notes<'_>) -> (&'static str, String) {
    let (address, named) = (function.address, node.desired.named.get(&function.address));
    let wanted = matches!(named, Some((_, Verdict::Wanted(_) | Verdict::Contested)));
    let group = node.inventory.group_of(function).map(|member| member.address).filter(|_| wanted);
    let near = Vec::from_iter([address].into_iter().chain(group).map(Subject::from));
    let problem = near.iter().find_map(|subject| notes.problems.get(subject));
    let step = near.iter().find_map(|subject| notes.steps.get(subject)).map(|step| describe(step));
    let sriov = node.desired.pfs.get(&address).map(|rules| &rules[0].origin);
    let state = if named.is_some() { "refused" } else { "host" };
    match (problem, named, step, sriov) {
        _ if !node.inventory.has(address) => ("missing", "it is not on the bus".into()),
        (Some(it), ..) if it.kind() == ProblemKind::Stuck => ("stuck", it.reason()),
        (Some(it), ..) if it.kind() == ProblemKind::Quarantined => ("quarantined", it.reason()),
        (Some(it), ..) => (state, format!("{}: {}", it.summary(), it.reason())),
        (_, _, Some(step), _) if wanted => ("pending", step),
        (_, Some((rule, _)), ..) if wanted => {
            ("pending", format!("the rule at {} wants it for {}", rule.origin, rule.assignment))
        }
        (_, Some((rule, Verdict::Excluded)), ..) => {
            ("host", format!("the rule at {} excludes it", rule.origin))
        }
        _ if function.class.is_bridge() => ("host", Refusal::Bridge.to_string()),
        _ if !function.readable => ("host", "its IDs cannot be read, so no rule can match it".into()),
        (.., Some(step), _) => (if sriov.is_some() { "host" } else { "pending" }, step),
        _ if node.desired.parents.contains_key(&address.into()) => {
            ("host", slices::reason_of_parent(node, &address.into()).unwrap_or_default())
        }
        (.., Some(origin)) => ("host", format!("the rule at {origin} sets its VFs")),
        _ if node.records.node.given_back => {
            ("host", "no rule is in force from `give-back` until `apply`".into())
        }
        _ if node.records.node.cordons.contains(&address) => {
            ("host", "no rule names it, and it is cordoned".into())
        }
        _ => ("host", "no rule names it".into()),
    }
}
