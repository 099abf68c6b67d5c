//! The commands that change something.

mod act;
mod apply;
mod drop_in;
mod edit;
mod report;
mod rules;
mod summary;

pub(crate) use self::act::act;
pub(crate) use self::apply::apply;
pub(crate) use self::edit::{bind, unbind, vfs};
