//! Each function, with why it is or is not in a pool.

use std::collections::{BTreeMap, BTreeSet};

use pcie_agent_api as api;
use pcie_vfio::{Address, Function};
use tonic::Status;

use super::{origin, texts};
use crate::gate::Snapshot;
use crate::model::{Problem, ProblemKind, Step, UnitRecord};
use crate::plan::{Standing, UnitState, Verdict, resolve};

/// The problems and steps, by the address that each is about.
struct Notes<'a> {
    problems: BTreeMap<Address, &'a Problem>,
    steps: BTreeMap<Address, &'a Step>,
}

impl UnitState {
    pub(crate) fn word(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::Bound => "bound",
            Self::Free => "free",
            Self::Leased => "leased",
            Self::Open => "open",
            Self::Releasing => "releasing",
            Self::Withdrawing => "withdrawing",
            Self::Cordoned => "cordoned",
            Self::Quarantined => "quarantined",
            Self::Stuck => "stuck",
            Self::Missing => "missing",
        }
    }
}

fn describe(step: &Step) -> String {
    match &step.waiting_for {
        Some(whom) => format!("the agent is to {}, and waits for {whom}", step.summary),
        None => format!("the agent is about to {}", step.summary),
    }
}

impl Snapshot {
    pub(crate) fn devices(&self, subject: &str) -> Result<Vec<api::Device>, Status> {
        let world = &self.world;
        let addresses: BTreeSet<_> = match subject.trim() {
            "" => world.facts.functions.keys().chain(world.layout.unit_of.keys()).copied().collect(),
            subject => [resolve(world, subject)?].into(),
        };
        let notes = Notes {
            problems: self
                .outlook
                .problems
                .iter()
                .rev()
                .filter_map(|problem| Some((problem.address?, problem)))
                .collect(),
            steps: self.outlook.steps.iter().map(|step| (step.address, step)).collect(),
        };
        Ok(addresses.into_iter().map(|address| self.device(address, &notes)).collect())
    }

    fn device(&self, address: Address, notes: &Notes<'_>) -> api::Device {
        let (world, layout) = (&self.world, &self.world.layout);
        let record = world.state.functions.get(&address);
        let remembered = || {
            let print = record.map(|record| (&record.fingerprint, record.class));
            print.map_or(Function::unreadable(address), |(print, class)| Function {
                id: print.id,
                subsystem: print.subsystem,
                class,
                vf: print.vf,
                ..Function::unreadable(address)
            })
        };
        let function = world.facts.functions.get(&address).cloned().unwrap_or_else(|| remembered().into());
        let members = || world.facts.group_of(&function);
        let blockers =
            members().filter(|member| member.driver.as_ref().is_some_and(|driver| !driver.shares_group()));
        let sriov_rule = layout
            .pfs
            .get(&function.vf.map_or(address, |vf| vf.parent))
            .map(|rules| &world.config.sriov[rules[0]]);
        let named = layout.named.get(&address).map(|(rule, verdict)| (&world.config.rules[*rule], *verdict));
        let unit = layout
            .unit_of
            .get(&address)
            .and_then(|id| Some((world.state.units.get(id)?, self.outlook.standing(*id)?)));
        let (state, reason) = match unit {
            Some((unit, standing)) => {
                (standing.state.word(), self.reason_of_unit(address, unit, standing, notes))
            }
            None => self.state_outside_units(&function, notes),
        };
        let kept_by =
            unit.and_then(|(unit, _)| layout.rules.get(&unit.home)).map(|rule| &world.config.rules[*rule]);
        let rule =
            named.filter(|(_, verdict)| *verdict != Verdict::Excluded).map(|(rule, _)| rule).or(kept_by);
        api::Device {
            address: address.to_string(),
            id: function.id.to_string(),
            name: String::new(),
            driver: function.driver.as_ref().map(ToString::to_string),
            iommu_group: function.group.map(|group| group.0),
            numa_node: function.numa,
            pool: unit.and_then(|(unit, _)| unit.home.pool()).map(|(name, _)| name.to_string()),
            state: state.into(),
            healthy: unit.map(|(_, standing)| standing.unwell.is_none()),
            reason,
            class: function.class.to_string(),
            subsystem_id: function.subsystem.to_string(),
            unit: unit.map(|(_, standing)| standing.id.to_string()),
            interfaces: record.map(|record| record.interfaces.clone()).unwrap_or_default(),
            serial: record.and_then(|record| record.fingerprint.serials().next()),
            slot: world.facts.slot_of(&function).map(String::from),
            parent: function.vf.map(|vf| vf.parent.to_string()),
            vf_index: function.vf.map(|vf| vf.index.into()),
            vfs: function.pf.as_ref().and_then(|pf| pf.vfs.len().try_into().ok()),
            max_vfs: function.pf.as_ref().map(|pf| pf.max_vfs.into()),
            pcie_root: function.root_bus.to_string(),
            bridges: texts(function.bridges.iter()),
            group_members: texts(members().filter(|_| function.group.is_some()).map(|member| member.address)),
            group_blockers: texts(blockers.filter(|_| function.group.is_some()).map(|member| member.address)),
            direct_region: function.direct_region,
            can_reset: function.can_reset,
            found_on: record.and_then(|record| Some(record.found.as_ref()?.driver.as_ref()?.to_string())),
            rule: rule.map(|rule| origin(&rule.origin)),
            sriov_rule: sriov_rule.map(|rule| origin(&rule.origin)),
            host_uses: texts(world.facts.uses_of(address)),
            holders: unit.map(|(unit, standing)| self.holders_of(standing.id, unit)).unwrap_or_default(),
        }
    }

    fn reason_of_unit(
        &self,
        address: Address,
        unit: &UnitRecord,
        standing: &Standing,
        notes: &Notes<'_>,
    ) -> String {
        let layout = &self.world.layout;
        let membership = match layout.rules.get(&unit.home).map(|rule| &self.world.config.rules[*rule].origin)
        {
            _ if address != standing.id => {
                format!("it shares its IOMMU group with {}, and goes with it", standing.id)
            }
            Some(origin) if layout.named.contains_key(&address) => format!("the rule at {origin} matches it"),
            Some(origin) => format!("the rule at {origin} has matched it"),
            None => "its rule is gone".into(),
        };
        let waiting = notes
            .steps
            .get(&standing.id)
            .filter(|step| step.waiting_for.is_some())
            .map(|step| describe(step));
        let parts: Vec<_> = standing.unwell.clone().into_iter().chain(waiting).collect();
        if parts.is_empty() { membership } else { parts.join("; ") }
    }

    fn state_outside_units(&self, function: &Function, notes: &Notes<'_>) -> (&'static str, String) {
        let (world, address) = (&self.world, function.address);
        let named =
            world.layout.named.get(&address).map(|(rule, verdict)| (&world.config.rules[*rule], *verdict));
        let mut near = std::iter::once(address).chain(match named {
            Some((_, Verdict::Wanted(_) | Verdict::Contested)) => {
                world.facts.group_of(function).map(|member| member.address).collect()
            }
            _ => Vec::new(),
        });
        let (problem, step) =
            (near.clone().find_map(|at| notes.problems.get(&at)), near.find_map(|at| notes.steps.get(&at)));
        let sriov = world.layout.pfs.get(&address).map(|rules| &world.config.sriov[rules[0]].origin);
        match (problem, named) {
            _ if !world.facts.functions.contains_key(&address) => ("missing", "it is not on the bus".into()),
            (Some(problem), _) => match problem.kind {
                ProblemKind::Stuck => ("stuck", problem.reason.clone()),
                ProblemKind::Quarantined => ("quarantined", problem.reason.clone()),
                _ => (
                    if named.is_some() { "refused" } else { "host" },
                    format!("{}: {}", problem.summary, problem.reason),
                ),
            },
            (_, Some((rule, Verdict::Wanted(_) | Verdict::Contested))) => (
                "pending",
                step.map_or_else(
                    || format!("the rule at {} wants it for {}", rule.origin, rule.home),
                    |step| describe(step),
                ),
            ),
            (_, Some((rule, Verdict::Excluded))) => {
                ("host", format!("the rule at {} excludes it", rule.origin))
            }
            _ if function.class.is_bridge() => {
                ("host", "it is a bridge, and bridges are never rebound".into())
            }
            _ if !function.readable => ("host", "its IDs cannot be read, so no rule can match it".into()),
            _ => match (step, sriov) {
                (Some(step), _) => (if sriov.is_some() { "host" } else { "pending" }, describe(step)),
                (None, Some(origin)) => ("host", format!("the rule at {origin} sets its VFs")),
                (None, None) if world.state.node.cordons.contains(&address) => {
                    ("host", "no rule names it, and it is cordoned".into())
                }
                (None, None) => ("host", "no rule names it".into()),
            },
        }
    }
}
