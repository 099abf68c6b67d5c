//! The only place on a node that ties a pod's UID to its name while the kubelet is down.

use std::collections::HashMap;
use std::path::Path;

/// Namespace and name.
pub(super) type Name<'a> = (&'a str, &'a str);

/// The folder names `<namespace>_<name>_<uid>`. Neither part can have an underscore.
pub(super) struct PodLogs(pub Vec<String>);

impl PodLogs {
    /// Names are a nicety, so a folder that cannot be read has none.
    pub(super) fn read(folder: &Path) -> Self {
        let entries = folder.read_dir().into_iter().flatten().flatten();
        Self(entries.filter_map(|entry| entry.file_name().into_string().ok()).collect())
    }

    pub(super) fn by_uid(&self) -> HashMap<&str, Name<'_>> {
        let pods = self.0.iter().filter_map(|folder| {
            let (namespace, rest) = folder.split_once('_')?;
            let (name, uid) = rest.split_once('_')?;
            Some((uid, (namespace, name)))
        });
        pods.collect()
    }
}
