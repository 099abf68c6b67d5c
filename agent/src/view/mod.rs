//! Between the agent's types and the protocol's. No protobuf type goes further in, and reasons become text here.

mod convert;
mod devices;
mod holders;
mod offer;
mod plan;
mod requests;
mod slices;
mod snapshot;
mod status;

pub(crate) use convert::{event, outcome};
pub(crate) use devices::devices;
pub(crate) use holders::{history, holders};
pub(crate) use offer::{grant, pool_named, pools};
pub(crate) use plan::{plan, plan_policies, try_admin};
pub(crate) use requests::{report, serve, start_request, unit_ids};
pub(crate) use snapshot::Snapshot;
pub(crate) use status::{erase_notices, pending, pending_at, problems, status};
