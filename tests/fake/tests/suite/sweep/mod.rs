//! P5: a crash or an error at every step of every kind of change.

mod changes;
mod crashes;
mod errors;
mod gpu_release;
mod release;
mod unstored;

pub(crate) use crashes::kill_at;
