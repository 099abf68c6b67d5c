//! Files among the drop-ins that the agent passes over.

use std::path::Path;

use itertools::Itertools;

use super::{Check, Finding, Host};

pub(super) fn check(host: &Host) -> Vec<Finding> {
    let folder = Path::new(&host.status.config).with_file_name("conf.d");
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let names = entries.map(|entry| entry.file_name().to_string_lossy().into_owned());
    // Hidden files are an editor's. The others may be backups too, so this is no warning.
    let unread = names.filter(|name| !name.starts_with('.') && !name.ends_with(".toml")).sorted().join(", ");
    let summary = format!("the agent does not read these in {}: {unread}", folder.display());
    let help = "if one has rules, give it a name that ends in .toml, and run `agentctl apply`";
    Vec::from_iter((!unread.is_empty()).then(|| Check("config").info(summary, help)))
}
