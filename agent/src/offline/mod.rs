//! What agentctl can tell with no agent running, or from a captured tree. It writes nothing.

pub(crate) mod capture;
mod collect;
mod names;
mod tree;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use names::Names;
use pcie_agent_api as api;
use pcie_vfio::{Kernel, Linux, Root};
use tonic::Status;
pub use tree::Entry;

use crate::config::{self, Source, Trust};
use crate::model::{Issue, Moment, Records};
use crate::observe::InventoryReader;
use crate::planner::Planner;
use crate::view::{self, Snapshot};
use crate::{dry_run, store};

/// A host as the agent would find it if it started now.
pub struct Host {
    kernel: Arc<dyn Kernel>,
    config: PathBuf,
    found: Planner,
    snapshot: Snapshot,
}

impl Host {
    /// `config` and `state_dir` are taken as they are, not under `root`.
    pub fn open(root: &Path, config: &Path, state_dir: &Path) -> Result<Self, Status> {
        let live = root.canonicalize().is_ok_and(|root| root == Path::new("/"));
        let kernel: Arc<dyn Kernel> =
            if live { Arc::new(Linux::host()) } else { Arc::new(capture::Capture(Root::new(root))) };
        let inventory = InventoryReader::new(kernel.clone(), None).inventory;
        if let Some(why) = &inventory.unreadable {
            let help = "give --root the folder that holds sys/bus/pci/devices";
            let what = format!("cannot list the PCI devices under {}", root.display());
            return Err(Status::invalid_argument(format!("{what}: {why}\n  help: {help}")));
        }
        let (records, problems) = match store::read_only(&store::Paths::new(kernel.root(), state_dir)) {
            Ok(records) => (records, Vec::new()),
            Err(why) => (Records::default(), vec![Issue::StoreUnreadable(why.to_string()).general()]),
        };
        let wall = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let found = Planner::new(records, inventory, Moment::now(), wall);
        let mut planner = found.clone();
        planner.on_start(config::read(config, Trust::Any).and_then(config::parse));
        let (planner, status) = dry_run::status(planner, &*kernel);
        let snapshot = Snapshot { planner, status: status.into(), problems };
        Ok(Self { kernel, config: config.to_owned(), found, snapshot })
    }

    pub fn status(&self) -> api::Status {
        let mut status = view::status(&self.snapshot, &self.config);
        status.pools.iter_mut().for_each(|pool| pool.reason = Some("saved files do not say".into()));
        status
    }

    pub fn devices(&self, subject: &str) -> Result<Vec<api::Device>, Status> {
        view::devices(&self.snapshot, subject)
    }

    pub fn holders(&self, subject: &str) -> Result<Vec<api::Holder>, Status> {
        view::holders(self.records()?, subject)
    }

    pub fn history(&self, subject: &str) -> Result<Vec<api::Tenure>, Status> {
        view::history(self.records()?, subject)
    }

    /// Records that cannot be read must not pass for no holders.
    fn records(&self) -> Result<&Snapshot, Status> {
        self.snapshot.problems.first().map_or(Ok(&self.snapshot), |why| Err(Status::aborted(why.to_string())))
    }

    pub fn plan(&self, request: &api::PlanRequest) -> Result<api::Plan, Status> {
        let found = Snapshot { planner: self.found.clone(), ..self.snapshot.clone() };
        view::plan(found, request, &self.config, Trust::Any, &self.kernel)
    }

    /// All that [`Self::open`] reads. In place of a config that does not load, it has the last that did.
    /// `reports` are more files for it.
    pub fn capture(&self, reports: Vec<(&str, String)>) -> BTreeMap<PathBuf, Entry> {
        let (found, sources) = (&self.found.node, &self.snapshot.node().config.sources);
        collect::collect(&*self.kernel, &found.inventory, sources, found.records.clone(), reports)
    }
}

/// What is wrong with the config that these files make up together, each with its help on a second line.
pub fn validate(files: &[PathBuf]) -> Vec<String> {
    let errors = config::read_named(files)
        .and_then(config::parse)
        .map_or_else(|error| vec![error], |it| config::lint(&it));
    errors.iter().map(ToString::to_string).collect()
}

/// Whether the text is a valid config file. `label` is its name in the error.
pub fn check_config(label: &str, text: &str) -> Result<(), Status> {
    Ok(config::parse(vec![Source { path: label.into(), drop_in: None, text: text.into() }]).map(drop)?)
}
