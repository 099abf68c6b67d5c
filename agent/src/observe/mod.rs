//! Looks at the host. Nothing here writes, takes a device's lock or opens a device.

mod health;
mod hooks;
mod host_use;
mod inventory;
mod recheck;
mod usage;

pub(crate) use health::HealthReader;
pub(crate) use hooks::missing_hooks;
pub(crate) use inventory::{InventoryReader, ScanScope};
pub(crate) use recheck::recheck;
pub(crate) use usage::check_usage;
