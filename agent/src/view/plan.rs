//! Dry runs.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use pcie_agent_api as api;
use pcie_vfio::Kernel;
use tonic::Status;

use super::convert::{outcome, step};
use super::{Snapshot, erase_notices, pending_at, problems};
use crate::config::{self, Source, Trust};
use crate::controller::NodeStatus;
use crate::dry_run;
use crate::model::{AdminOp, Outcome, cut};
use crate::observe::{InventoryReader, missing_hooks};
use crate::planner::Planner;

fn stand_in(request: &api::PlanRequest, main: &Path) -> Result<Option<Source>, Status> {
    let Some(text) = request.text.clone() else { return Ok(None) };
    let drop_in = request.drop_in.as_ref().map(|name| format!("{}.toml", name.trim_end_matches(".toml")));
    let is_bad = |name: &&String| name.contains(['/', '\0']) || name.starts_with('.') || name.len() > 255;
    if let Some(name) = drop_in.as_ref().filter(is_bad) {
        let why =
            format!("{name:?} is no name for a drop-in\n  help: give a file's name, such as 50-gpus.toml");
        return Err(Status::invalid_argument(cut(why, 1000)));
    }
    let own = drop_in.as_ref().map_or(main.to_owned(), |name| main.with_file_name("conf.d").join(name));
    Ok(Some(Source { path: request.label.as_ref().map_or(own, PathBuf::from), drop_in, text }))
}

pub(crate) fn plan(
    mut snapshot: Snapshot,
    request: &api::PlanRequest,
    main: &Path,
    trust: Trust,
    kernel: &Arc<dyn Kernel>,
) -> Result<api::Plan, Status> {
    let planner = rescanned(&mut snapshot, kernel);
    if !request.give_back {
        planner.on_config(Ok(config::parse(config::substitute(main, trust, stand_in(request, main)?)?)?));
    }
    planner.on_apply(request.give_back);
    Ok(play(snapshot, kernel))
}

/// While the devices are given back, it is the plan for the time after: a conflict must show before that.
pub(crate) fn plan_policies(
    mut snapshot: Snapshot,
    policies: Option<Source>,
    kernel: &Arc<dyn Kernel>,
) -> Result<api::Plan, Status> {
    let planner = rescanned(&mut snapshot, kernel);
    planner.on_policies(policies)?;
    planner.node.records.node.given_back = false;
    Ok(play(snapshot, kernel))
}

fn rescanned<'a>(snapshot: &'a mut Snapshot, kernel: &Arc<dyn Kernel>) -> &'a mut Planner {
    let planner = &mut snapshot.planner;
    planner
        .on_inventory(InventoryReader::new(kernel.clone(), Some(planner.node.inventory.clone())).inventory);
    planner
}

fn play(snapshot: Snapshot, kernel: &Arc<dyn Kernel>) -> api::Plan {
    let (planner, steps, mut left) = dry_run::plan(snapshot.planner, &**kernel);
    left.extend(erase_notices(&planner.node));
    if !planner.node.records.node.given_back && !kernel.is_capture() {
        left.extend(missing_hooks(&planner.node.config));
    }
    let status = NodeStatus { problems: left, ..NodeStatus::default() }.into();
    let problems = problems(&Snapshot { planner, status, ..snapshot });
    api::Plan { steps: steps.iter().map(step).collect(), problems }
}

pub(crate) fn try_admin(
    mut snapshot: Snapshot,
    op: AdminOp,
    device: &str,
    kernel: &dyn Kernel,
) -> Result<api::Outcome, Status> {
    let result = snapshot.planner.on_admin(op, device, None)?.unwrap_or(Outcome::Accepted);
    let (planner, status) = dry_run::status(snapshot.planner, kernel);
    Ok(outcome(result, pending_at(&Snapshot { planner, status: status.into(), ..snapshot }, op, device)))
}
