//! The config files, parsed into rules. Whether a rule fits this host is for `desired` to say.

mod files;
mod gpus;
mod lint;
mod policies;
mod redact;
mod rules;
mod selector;
mod sriov;
#[cfg(test)]
mod tests;
mod types;
mod value;

pub(crate) use files::{Source, Trust, read, read_named, read_policies, substitute, unapplied};
pub(crate) use lint::lint;
pub(crate) use policies::with_policies;
pub(crate) use redact::{redact, redact_hook};
pub(crate) use rules::{from_stored, parse, to_stored};
pub(crate) use selector::{AddressPattern, Criterion, Scope, Selector, Test};
pub(crate) use types::{Addresses, CompanionRule, Config, Mediated, Rule, SliceCount, SriovRule, VfRule};

use crate::model::ConfigError as Error;
