//! Files among the drop-ins that the agent passes over.

use std::path::Path;

use itertools::Itertools;

use super::files::names_in;
use super::{Check, Finding, Host};

pub(super) fn check(host: &Host) -> Vec<Finding> {
    let folder = Path::new(&host.status.config).with_file_name("conf.d");
    let names = names_in(&folder).into_iter();
    // Hidden files are an editor's. The others may be backups too, so this is no warning.
    let unread = names.filter(|name| !name.starts_with('.') && !name.ends_with(".toml")).join(", ");
    let summary = format!("the agent does not read these in {}: {unread}", folder.display());
    let help = "if one has rules, give it a name that ends in .toml, and run `agentctl apply`";
    Vec::from_iter((!unread.is_empty()).then(|| Check("config").info(summary, help)))
}
