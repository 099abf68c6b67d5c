//! What agentctl can tell with no agent running, or from a captured tree. It writes nothing.

mod capture;
mod names;

use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use names::Names;
use pcie_agent_api as api;
use pcie_vfio::{Kernel, Linux, Root};
use tonic::Status;

use crate::config::{self, Config, Source, Trust};
use crate::gate::{Snapshot, view};
use crate::model::{Moment, Problem, ProblemKind, State};
use crate::observe::Surveyor;
use crate::plan::World;
use crate::store;

/// A host as the agent would find it if it started now.
pub struct Host {
    kernel: Arc<dyn Kernel>,
    config: PathBuf,
    found: World,
    snapshot: Snapshot,
}

impl Host {
    /// `config` and `state_dir` are taken as they are, not under `root`.
    pub fn open(root: &Path, config: &Path, state_dir: &Path) -> Result<Self, Status> {
        let live = root.canonicalize().is_ok_and(|root| root == Path::new("/"));
        let kernel: Arc<dyn Kernel> =
            if live { Arc::new(Linux::host()) } else { Arc::new(capture::Capture(Root::new(root))) };
        let facts = Surveyor::new(kernel.clone()).facts;
        if let Some(why) = &facts.unreadable {
            let help = "give --root the folder that holds sys/bus/pci/devices";
            return Err(Status::invalid_argument(format!(
                "cannot list the PCI devices under {}: {why}\n  help: {help}",
                root.display()
            )));
        }
        let (state, troubles) = match store::read_only(&store::Paths::new(kernel.root(), state_dir)) {
            Ok(state) => (state, Vec::new()),
            Err(why) => {
                let (summary, help) = (
                    "the agent's records cannot be read, so holders are not shown",
                    "run this as root, or start the agent",
                );
                (State::default(), vec![Problem::new(ProblemKind::Store, summary, why.to_string(), help)])
            }
        };
        let wall = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let found = World::new(state, facts, Moment::now(), wall);
        let mut world = found.clone();
        world.begin(config::read(config, Trust::Any).and_then(Config::parse));
        let snapshot = Snapshot { troubles, ..view::foresee(world, &kernel) };
        Ok(Self { kernel, config: config.to_owned(), found, snapshot })
    }

    pub fn status(&self) -> api::Status {
        self.snapshot.status(&self.config)
    }

    pub fn devices(&self, subject: &str) -> Result<Vec<api::Device>, Status> {
        self.snapshot.devices(subject)
    }

    pub fn holders(&self, subject: &str) -> Result<Vec<api::Holder>, Status> {
        self.records().and_then(|snapshot| snapshot.holders(subject))
    }

    pub fn history(&self, subject: &str) -> Result<Vec<api::Tenure>, Status> {
        self.records().and_then(|snapshot| snapshot.history(subject))
    }

    /// Records that cannot be read must not pass for no holders.
    fn records(&self) -> Result<&Snapshot, Status> {
        self.snapshot
            .troubles
            .first()
            .map_or(Ok(&self.snapshot), |problem| Err(Status::aborted(problem.to_string())))
    }

    pub fn plan(&self, request: &api::PlanRequest) -> Result<api::Plan, Status> {
        let found = Snapshot { world: self.found.clone(), ..self.snapshot.clone() };
        found.plan(request, &self.config, Trust::Any, &self.kernel)
    }
}

/// Whether the text is a valid config file. `label` is its name in the error.
pub fn check_config(label: &str, text: &str) -> Result<(), Status> {
    Ok(Config::parse(vec![Source { path: label.into(), drop_in: None, text: text.into() }]).map(drop)?)
}
