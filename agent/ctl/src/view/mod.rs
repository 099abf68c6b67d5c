//! The commands that only read.

mod check;
mod holders;
mod list;
pub(crate) mod parts;
mod plan;
mod show;
mod status;
mod tree;
mod watch;

pub(crate) use self::check::check;
pub(crate) use self::holders::{history, who};
pub(crate) use self::list::list;
pub(crate) use self::plan::plan;
pub(crate) use self::show::show;
pub(crate) use self::status::{metrics, status};
pub(crate) use self::tree::tree;
pub(crate) use self::watch::watch;
