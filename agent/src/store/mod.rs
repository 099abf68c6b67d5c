//! Keeps the records through crashes, power cuts, full disks and damage.
//!
//! sled is the record. `state.json` beside it is a copy, which serves offline commands and rebuilds
//! a damaged database. While the disk takes no writes, the copy goes to `/run` instead. Every commit
//! has a number, and on opening the highest number wins.

mod commit;
mod copy;
mod db;
mod open;
mod paths;
#[cfg(test)]
mod tests;

pub use commit::CommitPoint;
pub(crate) use commit::{Found, Store};
pub(crate) use copy::copy_of;
pub(crate) use db::{free_garbage, is_in_sled};
pub(crate) use open::{Integrity, read_only};
use paths::Rows;
pub(crate) use paths::{Error, FolderLock, Paths};
