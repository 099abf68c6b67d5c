//! The files that follow from the offer: CDI specs, Multus device-info files and the udev rule.

mod cdi;

use std::collections::BTreeSet;
use std::fmt::Write as _;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pcie_vfio::{Driver, Root};

use crate::model::{Fingerprint, Problem, ProblemKind};
use crate::plan::{Offer, PoolOffer};

const DEVICE_INFO: &str = "run/k8s.cni.cncf.io/devinfo/dp";
/// Before 80-drivers.rules, which loads the host's driver.
const EARLY_RULES: &str = "etc/udev/rules.d/70-pcie-agent-early.rules";
/// Device-info files are named by Multus' rule, so only this list tells ours from another plugin's.
const MANIFEST: &str = "run/pcie-agent/files.json";

pub(crate) struct Files {
    root: Root,
    /// The offer that the files were last brought in line with.
    written: Option<Arc<Offer>>,
    ours: BTreeSet<PathBuf>,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot write {}", path.display())]
pub(crate) struct Error {
    path: PathBuf,
    source: io::Error,
    /// A container could get nodes that are no longer its own.
    pub(crate) endangers_containers: bool,
}

impl Error {
    pub(crate) fn problem(&self) -> Problem {
        Problem::new(
            ProblemKind::Failed,
            self.to_string(),
            self.source.to_string(),
            "make room or mend the folder, and run `agentctl apply`",
        )
    }
}

impl Files {
    pub(crate) fn new(root: Root) -> Self {
        let manifest = std::fs::read(root.join(MANIFEST)).ok();
        let ours = manifest.and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default();
        Self { root, written: None, ours }
    }

    /// Has the next `sync` read every file, in case someone else has changed it.
    pub(crate) fn distrust(&mut self) {
        self.written = None;
    }

    pub(crate) fn sync(&mut self, offer: &Arc<Offer>) -> Result<(), Error> {
        let before = self.written.take();
        if before.as_ref().is_none_or(|before| !Arc::ptr_eq(before, offer)) {
            self.sync_pools(offer, before.as_deref())?;
            if before.is_none_or(|before| before.early != offer.early) {
                let text = (!offer.early.is_empty()).then(|| early_rules(&offer.early));
                self.put(Path::new(EARLY_RULES), text.as_deref(), 0o644)
                    .map_err(|error| Error { endangers_containers: false, ..error })?;
            }
        }
        self.written = Some(offer.clone());
        Ok(())
    }

    fn sync_pools(&mut self, offer: &Offer, before: Option<&Offer>) -> Result<(), Error> {
        let same = |pool: &PoolOffer| {
            before.is_some_and(|before| before.pools.iter().any(|old| same_grants(old, pool)))
        };
        if before.is_some_and(|before| before.pools.len() == offer.pools.len())
            && offer.pools.iter().all(same)
        {
            return Ok(());
        }
        let mut paths = BTreeSet::new();
        let mut writes = Vec::new();
        for (pool, due) in offer.pools.iter().map(|pool| (pool, !same(pool))) {
            let mut add = |path: PathBuf, mode, text: &dyn Fn() -> String| {
                writes.extend(due.then(|| (path.clone(), text(), mode)));
                paths.insert(path);
            };
            if pool.units.iter().any(|unit| unit.grant.is_some()) {
                add(cdi::path(pool), 0o644, &|| cdi::spec(pool));
            }
            for (id, grant) in pool
                .units
                .iter()
                .filter_map(|unit| Some((unit.id, unit.grant.as_ref().filter(|grant| grant.network)?)))
            {
                let name = format!("{}-{id}-device.json", pool.name.as_str().replace('/', "-"));
                // Multus cannot open a longer name either.
                if name.len() <= 255 {
                    add(Path::new(DEVICE_INFO).join(name), 0o444, &|| grant.device_info());
                }
            }
        }
        // Two specs with one name would make the runtime refuse both, so the old go first.
        for path in self.ours.difference(&paths) {
            self.put(path, None, 0)?;
        }
        let manifest =
            (!paths.is_empty()).then(|| serde_json::to_string(&paths).expect("the paths are text"));
        self.put(Path::new(MANIFEST), manifest.as_deref(), 0o644)?;
        self.ours = paths;
        writes.iter().try_for_each(|(path, text, mode)| self.put(path, Some(text), *mode))
    }

    /// Replaces the file in one step, unless it is right already.
    fn put(&self, path: &Path, text: Option<&str>, mode: u32) -> Result<(), Error> {
        let (path, durable) = (self.root.join(path), !path.starts_with("run"));
        let write = || match text {
            None if !path.exists() => Ok(()),
            None => std::fs::remove_file(&path),
            Some(text) if std::fs::read(&path).is_ok_and(|known| known == text.as_bytes()) => Ok(()),
            Some(text) => {
                let draft = path.with_file_name(".pcie-agent.new");
                std::fs::create_dir_all(path.parent().unwrap_or(&path))?;
                let _ = std::fs::remove_file(&draft);
                std::fs::write(&draft, text)?;
                std::fs::set_permissions(&draft, PermissionsExt::from_mode(mode))?;
                if durable {
                    std::fs::File::open(&draft)?.sync_all()?;
                }
                std::fs::rename(&draft, &path)
            }
        };
        // The next boot may follow a power cut, and a new name lasts only once its folder is synced.
        let settle = |()| match path.parent().filter(|folder| durable && folder.exists()) {
            Some(folder) => std::fs::File::open(folder)?.sync_all(),
            None => Ok(()),
        };
        write().and_then(settle).map_err(|source| Error {
            path: path.clone(),
            source,
            endangers_containers: true,
        })
    }
}

fn same_grants(one: &PoolOffer, other: &PoolOffer) -> bool {
    (&one.name, one.serve, one.terms.owner, one.units.len())
        == (&other.name, other.serve, other.terms.owner, other.units.len())
        && one
            .units
            .iter()
            .zip(&other.units)
            .all(|(one, other)| (&one.grant, &one.together) == (&other.grant, &other.together))
}

/// Numbers and a driver's name alone go into it, never a user's text.
fn early_rules(functions: &[(Fingerprint, Driver)]) -> String {
    let mut text = String::from(
        "# Written by pcie-agent for rules with early = true. It removes this file when none is left.\n",
    );
    for (Fingerprint { address, id, subsystem, .. }, driver) in functions {
        let driver = driver.as_str().replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_");
        let _ = writeln!(
            text,
            r#"ACTION=="add", SUBSYSTEM=="pci", KERNEL=="{address}", ATTR{{vendor}}=="0x{:04x}", ATTR{{device}}=="0x{:04x}", ATTR{{subsystem_vendor}}=="0x{:04x}", ATTR{{subsystem_device}}=="0x{:04x}", ATTR{{driver_override}}="{driver}""#,
            id.vendor, id.device, subsystem.vendor, subsystem.device
        );
    }
    text
}
