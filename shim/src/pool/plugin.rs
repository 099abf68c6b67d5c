//! The calls that the kubelet makes on a pool's socket.

use std::sync::Arc;
use std::time::Duration;

use pcie_agent_api::{Grant, Units};
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status};

use super::cards::{Choice, card_of, has_cards};
use super::{Served, last_admission, prefer, prestart};
use crate::kubelet::device_plugin::device_plugin_server::DevicePlugin;
use crate::kubelet::device_plugin::*;
use crate::node::Node;

/// The kubelet handles no pod at all while Allocate runs, and sets no deadline itself.
const ALLOCATE_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) const OPTIONS: DevicePluginOptions =
    DevicePluginOptions { pre_start_required: true, get_preferred_allocation_available: true };

type Answer<T> = Result<Response<T>, Status>;
pub(super) type ListSender = mpsc::Sender<Result<ListAndWatchResponse, Status>>;

pub(super) struct Plugin {
    pub node: Arc<Node>,
    pub pool: Arc<Served>,
    /// Hands the kubelet's stream to the pool's task.
    pub streams: mpsc::Sender<ListSender>,
}

impl Plugin {
    fn mark(&self, ids: &[String]) {
        self.node.allocations.lock().mark(ids, &self.node.checkpoint.last(), Instant::now());
    }

    async fn grant(&self, ids: &[String]) -> Result<Grant, Status> {
        self.mark(ids);
        let agent = self.node.agent.client.borrow().clone();
        let units = Units { pool: self.pool.name.clone(), ids: ids.to_vec() };
        let why = match agent {
            None => "it is not connected".to_owned(),
            Some(mut agent) => match timeout(ALLOCATE_TIMEOUT, agent.allocate(units)).await {
                Ok(Ok(grant)) => return Ok(grant.into_inner()),
                // An error here would fail the pod for good; PreStart can refuse and be retried.
                Ok(Err(status)) => status.message().to_owned(),
                Err(_) => format!("it did not answer within {ALLOCATE_TIMEOUT:?}"),
            },
        };
        tracing::warn!("allocating {ids:?} of {} without the agent: {why}", self.pool.name);
        self.mark(ids);
        self.node.report_due.notify_one();
        self.pool.offer().grant(ids).map_err(|error| Status::not_found(error.to_string()))
    }
}

fn reply(grant: Grant) -> ContainerAllocateResponse {
    let device =
        |path: String| DeviceSpec { container_path: path.clone(), host_path: path, permissions: "rw".into() };
    ContainerAllocateResponse {
        envs: grant.variables,
        devices: grant.nodes.into_iter().map(device).collect(),
        cdi_devices: grant.cdi_names.into_iter().map(|name| CdiDevice { name }).collect(),
        ..ContainerAllocateResponse::default()
    }
}

#[tonic::async_trait]
impl DevicePlugin for Plugin {
    type ListAndWatchStream = ReceiverStream<Result<ListAndWatchResponse, Status>>;

    async fn get_device_plugin_options(&self, _: Request<Empty>) -> Answer<DevicePluginOptions> {
        Ok(Response::new(OPTIONS))
    }

    async fn list_and_watch(&self, _: Request<Empty>) -> Answer<Self::ListAndWatchStream> {
        let (sender, lists) = mpsc::channel(1);
        self.streams
            .try_send(sender)
            .or(Err(Status::already_exists("each registration has one device list")))?;
        Ok(Response::new(ReceiverStream::new(lists)))
    }

    async fn get_preferred_allocation(
        &self,
        request: Request<PreferredAllocationRequest>,
    ) -> Answer<PreferredAllocationResponse> {
        self.node.admissions.begin();
        let (pool, requests) = (self.pool.offer(), request.into_inner().container_requests);
        let own = if has_cards(&pool) { Some(last_admission::own_cards(&self.node).await) } else { None };
        let choices = requests.iter().map(|asked| {
            let size = usize::try_from(asked.allocation_size).unwrap_or(0);
            let (available, must_include) = (&asked.available_device_ids, &asked.must_include_device_ids);
            if let Some(cards) = own.as_ref().filter(|cards| !cards.is_empty()) {
                tracing::info!("{} follows the pod's cards {cards:?}", pool.name);
            }
            let device_ids = match &own {
                Some(own) => Choice {
                    pool: &pool,
                    pools: &self.node.offers(),
                    checkpoint: &self.node.checkpoint.refresh(),
                    own,
                }
                .choose(available, must_include, size),
                None => prefer::choose(&pool, available, must_include, size),
            };
            ContainerPreferredAllocationResponse { device_ids }
        });
        Ok(Response::new(PreferredAllocationResponse { container_responses: choices.collect() }))
    }

    async fn allocate(&self, request: Request<AllocateRequest>) -> Answer<AllocateResponse> {
        self.node.admissions.begin();
        let mut container_responses = Vec::new();
        for container in request.into_inner().container_requests {
            let pool = self.pool.offer();
            let cards = container.devices_ids.iter().filter_map(|id| card_of(&pool, id).map(String::from));
            last_admission::note(&self.node, cards.collect());
            container_responses.push(reply(self.grant(&container.devices_ids).await?));
        }
        self.node.admissions.end();
        Ok(Response::new(AllocateResponse { container_responses }))
    }

    async fn pre_start_container(
        &self,
        request: Request<PreStartContainerRequest>,
    ) -> Answer<PreStartContainerResponse> {
        let prepared = prestart::prepare(&self.node, &self.pool, request.into_inner().devices_ids).await;
        self.node.report_due.notify_one();
        prepared.inspect_err(|status| tracing::warn!("a container must wait: {:?}", status.message()))?;
        Ok(Response::new(PreStartContainerResponse {}))
    }
}
