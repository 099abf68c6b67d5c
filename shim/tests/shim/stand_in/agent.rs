//! An agent that offers what it is told to, and writes down what it hears. pcie-dra's tests use it too.

use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

use pcie_agent_api::agent_server::{self, AgentServer};
use pcie_agent_api::*;
use tokio::sync::watch;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::WatchStream;
use tonic::codegen::BoxStream;
use tonic::{Request, Response};

use super::process::{Process, listen, until};

#[derive(Default)]
pub(crate) struct Memory {
    /// Allocate and Prepare never return.
    pub silent: bool,
    pub refusal: Option<&'static str>,
    pub prepared: Vec<PrepareRequest>,
    pub released: Vec<String>,
    pub reports: Vec<Report>,
}

#[derive(Clone, Default)]
struct Service {
    offer: watch::Sender<Offer>,
    memory: Arc<Mutex<Memory>>,
}

pub(crate) struct Agent {
    service: Service,
    _process: Process,
}

impl Agent {
    pub(crate) fn start(socket: &Path, pools: Vec<Pool>) -> Self {
        let service = Service::default();
        service.offer.send_modify(|offer| offer.pools = Some(Pools { pools }));
        let server = AgentServer::new(service.clone());
        let serve = || {
            _ = tokio::spawn(tonic::transport::Server::builder().serve_with_incoming(server, listen(socket)))
        };
        Self { service, _process: Process::spawn(serve) }
    }

    pub(crate) fn offer(&self, pools: Vec<Pool>) {
        self.service.offer.send_modify(|offer| offer.pools = Some(Pools { pools }));
    }

    pub(crate) fn want_reports(&self) {
        self.service.offer.send_modify(|offer| offer.wants_reports = true);
    }

    pub(crate) fn memory(&self) -> MutexGuard<'_, Memory> {
        self.service.memory.lock().unwrap()
    }

    /// Waits until the latest report is such a one.
    pub(crate) async fn report(&self, what: &str, wanted: impl Fn(&Report) -> bool) -> Report {
        until(what, || self.memory().reports.last().filter(|report| wanted(report)).cloned()).await
    }
}

type Reply<T> = Result<Response<T>, tonic::Status>;

fn unused<T>() -> Reply<T> {
    Err(tonic::Status::unimplemented("not for the kubelet's side"))
}

impl Service {
    async fn grant(&self, units: &Units) -> Reply<Grant> {
        if self.memory.lock().unwrap().silent {
            std::future::pending::<()>().await;
        }
        if let Some(refusal) = self.memory.lock().unwrap().refusal {
            return Err(tonic::Status::aborted(refusal));
        }
        let pools = self.offer.borrow().pools.clone().unwrap().pools;
        let mut grant = pools.iter().find(|pool| pool.name == units.pool).unwrap().grant(&units.ids).unwrap();
        grant.variables.insert("FROM".into(), "agent".into());
        Ok(Response::new(grant))
    }
}

#[tonic::async_trait]
impl agent_server::Agent for Service {
    type WatchOfferStream = BoxStream<Offer>;
    type WatchEventsStream = BoxStream<Event>;
    type ApplyStream = BoxStream<Progress>;

    async fn watch_offer(&self, _: Request<OfferRequest>) -> Reply<Self::WatchOfferStream> {
        Ok(Response::new(Box::pin(WatchStream::new(self.offer.subscribe()).map(Ok))))
    }
    async fn allocate(&self, units: Request<Units>) -> Reply<Grant> {
        self.grant(units.get_ref()).await
    }
    async fn prepare(&self, request: Request<PrepareRequest>) -> Reply<Grant> {
        self.memory.lock().unwrap().prepared.push(request.get_ref().clone());
        self.grant(request.get_ref().units.as_ref().unwrap()).await
    }
    async fn release(&self, request: Request<ReleaseRequest>) -> Reply<Empty> {
        self.memory.lock().unwrap().released.push(request.into_inner().claim_uid);
        Ok(Response::new(Empty {}))
    }
    async fn report_holders(&self, report: Request<Report>) -> Reply<Empty> {
        self.memory.lock().unwrap().reports.push(report.into_inner());
        Ok(Response::new(Empty {}))
    }

    async fn get_status(&self, _: Request<Empty>) -> Reply<Status> {
        unused()
    }
    async fn list_devices(&self, _: Request<Query>) -> Reply<Devices> {
        unused()
    }
    async fn list_holders(&self, _: Request<Query>) -> Reply<Holders> {
        unused()
    }
    async fn get_history(&self, _: Request<Query>) -> Reply<History> {
        unused()
    }
    async fn get_plan(&self, _: Request<PlanRequest>) -> Reply<Plan> {
        unused()
    }
    async fn get_metrics(&self, _: Request<Empty>) -> Reply<Metrics> {
        unused()
    }
    async fn watch_events(&self, _: Request<Empty>) -> Reply<Self::WatchEventsStream> {
        unused()
    }
    async fn apply(&self, _: Request<ApplyRequest>) -> Reply<Self::ApplyStream> {
        unused()
    }
    async fn act(&self, _: Request<ActRequest>) -> Reply<Outcome> {
        unused()
    }
}
