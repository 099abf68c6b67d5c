//! An agent that answers from a script, for the states that a real one is seldom in.

use std::path::PathBuf;
use std::pin::Pin;
use std::sync::{Arc, Mutex};

use pcie_agent_api::agent_server::{Agent, AgentServer};
use pcie_agent_api::{self as api, Empty, Query};
use tempfile::TempDir;
use tokio::sync::oneshot;
use tokio_stream::wrappers::UnixListenerStream;
use tokio_stream::{Stream, StreamExt};
use tonic::{Request, Response, Status};

use crate::support::{Ran, text};

#[derive(Default)]
pub(crate) struct Script {
    pub(crate) status: api::Status,
    pub(crate) devices: Vec<api::Device>,
    pub(crate) tenures: Vec<api::Tenure>,
    pub(crate) plan: api::Plan,
    /// After these, the stream stays open.
    pub(crate) progress: Vec<Result<api::Progress, Status>>,
    pub(crate) events: Vec<api::Event>,
    pub(crate) outcome: Option<api::Outcome>,
}

pub(crate) struct Scripted {
    dir: TempDir,
    changes: Arc<Mutex<Vec<String>>>,
    _stop: oneshot::Sender<()>,
}

impl Script {
    pub(crate) fn serve(mut self) -> Scripted {
        let dir = tempfile::tempdir().unwrap();
        self.status.config = text(&dir.path().join("config.toml")).to_owned();
        let changes = Arc::default();
        let server = AgentServer::new(Server { script: self, changes: Arc::clone(&changes) });
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let listener = runtime.block_on(async { tokio::net::UnixListener::bind(dir.path().join("sock")) });
        let incoming = UnixListenerStream::new(listener.unwrap());
        runtime.spawn(tonic::transport::Server::builder().serve_with_incoming(server, incoming));
        let (stop, stopped) = oneshot::channel();
        std::thread::spawn(move || runtime.block_on(stopped));
        Scripted { dir, changes, _stop: stop }
    }
}

impl Scripted {
    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub(crate) fn run(&self, args: &[&str]) -> Ran {
        Ran::of(&[args, &["--socket", text(&self.path("sock"))]].concat(), self.dir.path())
    }

    pub(crate) fn drop_in(&self) -> Option<String> {
        std::fs::read_to_string(self.path("conf.d/agentctl.toml")).ok()
    }

    /// The requests so far that would have changed something.
    pub(crate) fn changes(&self) -> Vec<String> {
        self.changes.lock().unwrap().clone()
    }
}

struct Server {
    script: Script,
    changes: Arc<Mutex<Vec<String>>>,
}

type Reply<T> = Result<Response<T>, Status>;
type Replies<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;

fn not_for_agentctl<T>() -> Reply<T> {
    Err(Status::unimplemented("that is the kubelet's side"))
}

#[tonic::async_trait]
impl Agent for Server {
    type WatchEventsStream = Replies<api::Event>;
    type ApplyStream = Replies<api::Progress>;
    type WatchOfferStream = Replies<api::Offer>;

    async fn get_status(&self, _: Request<Empty>) -> Reply<api::Status> {
        Ok(self.script.status.clone().into())
    }

    async fn list_devices(&self, query: Request<Query>) -> Reply<api::Devices> {
        let subject = query.into_inner().subject;
        let mut devices = self.script.devices.clone();
        devices.retain(|device| subject.is_empty() || device.address == subject);
        Ok(api::Devices { devices }.into())
    }

    async fn list_holders(&self, _: Request<Query>) -> Reply<api::Holders> {
        let lasting = self.script.tenures.iter().filter(|tenure| tenure.until.is_none());
        Ok(api::Holders { holders: lasting.filter_map(|tenure| tenure.holder.clone()).collect() }.into())
    }

    async fn get_history(&self, _: Request<Query>) -> Reply<api::History> {
        Ok(api::History { tenures: self.script.tenures.clone() }.into())
    }

    async fn get_plan(&self, _: Request<api::PlanRequest>) -> Reply<api::Plan> {
        Ok(self.script.plan.clone().into())
    }

    async fn get_metrics(&self, _: Request<Empty>) -> Reply<api::Metrics> {
        Ok(api::Metrics { text: "pcie_pending_steps 0\n# EOF\n".to_owned() }.into())
    }

    async fn watch_events(&self, _: Request<Empty>) -> Reply<Self::WatchEventsStream> {
        Ok(Response::new(Box::pin(tokio_stream::iter(self.script.events.clone()).map(Ok))))
    }

    async fn apply(&self, request: Request<api::ApplyRequest>) -> Reply<Self::ApplyStream> {
        let name = if request.get_ref().give_back { "give-back" } else { "apply" };
        self.changes.lock().unwrap().push(name.to_owned());
        Ok(Response::new(Box::pin(
            tokio_stream::iter(self.script.progress.clone()).chain(tokio_stream::pending()),
        )))
    }

    async fn act(&self, request: Request<api::ActRequest>) -> Reply<api::Outcome> {
        let request = request.into_inner();
        if !request.dry_run {
            self.changes.lock().unwrap().push(format!("{:?} {}", request.action(), request.device));
        }
        self.script
            .outcome
            .clone()
            .map(Response::new)
            .ok_or_else(|| Status::failed_precondition("it is held"))
    }

    async fn watch_offer(&self, _: Request<api::OfferRequest>) -> Reply<Self::WatchOfferStream> {
        not_for_agentctl()
    }

    async fn allocate(&self, _: Request<api::Units>) -> Reply<api::Grant> {
        not_for_agentctl()
    }

    async fn prepare(&self, _: Request<api::PrepareRequest>) -> Reply<api::Grant> {
        not_for_agentctl()
    }

    async fn release(&self, _: Request<api::ReleaseRequest>) -> Reply<Empty> {
        not_for_agentctl()
    }

    async fn report_holders(&self, _: Request<api::Report>) -> Reply<Empty> {
        not_for_agentctl()
    }
}

pub(crate) fn problem(kind: &str, address: &str) -> api::Problem {
    api::Problem {
        override_key: None,
        kind: kind.to_owned(),
        address: Some(address.to_owned()),
        rule: Some(api::Origin { file: "/etc/pcie-agent/config.toml".to_owned(), line: 7 }),
        summary: format!("cannot take {address}"),
        reason: "ens1f0 is in bond0\nbond0 has the default route".to_owned(),
        help: "use VFs of this card instead".to_owned(),
    }
}

pub(crate) fn step(address: &str, waiting_for: Option<&str>) -> api::Step {
    api::Step {
        action: "give-back".to_owned(),
        address: address.to_owned(),
        summary: "return it to igb".to_owned(),
        waiting_for: waiting_for.map(str::to_owned),
        ..api::Step::default()
    }
}

pub(crate) fn event(message: &str) -> api::Event {
    api::Event {
        time: "2026-01-05T10:00:00Z".to_owned(),
        kind: "take".to_owned(),
        address: Some("0000:10:00.0".to_owned()),
        message: message.to_owned(),
        ..api::Event::default()
    }
}
