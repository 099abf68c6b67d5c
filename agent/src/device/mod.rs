//! All that differs from one kind of unit to another. `kind.rs` dispatches to one module for each.

mod companions;
mod containers;
mod drive;
mod driver;
mod grant;
mod guard;
mod host;
mod host_driver;
mod kind;
mod slice;
mod types;
mod vfio_pci;

pub(crate) use companions::{report_of_units, request_for_units};
pub(crate) use containers::ClaimedUnits;
pub(crate) use drive::{drive_record, holds_data, is_identified, owed_erase};
pub(crate) use driver::{is_on_its_driver, vfio_driver};
pub(crate) use grant::Grant;
pub(crate) use guard::{Objection, TakePermit, check_take};
pub(crate) use host::{ExpectedIdle, Host, Restore};
pub(crate) use kind::{function_id, function_of, parse_id, readiness};
pub(crate) use slice::{is_named, mdev_address, replacement};
pub(crate) use types::{Acquire, Neighbour, Obstacle, Readiness, ResetPlan};
pub(crate) use vfio_pci::comes_with_card;
