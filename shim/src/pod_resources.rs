//! A client of the kubelet's PodResources socket.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::time::Duration;

use tokio::time::error::Elapsed;
use tokio::time::timeout;
use tonic::transport::Channel;

use crate::kubelet::pod_resources::pod_resources_lister_client::PodResourcesListerClient;
use crate::kubelet::pod_resources::{AllocatableResourcesRequest, ListPodResourcesRequest, PodResources};

const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REPLY_BYTES: usize = 64 << 20;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("cannot connect to the kubelet's PodResources socket (is --kubelet-root its --root-dir?)")]
    Connect(#[from] tonic::transport::Error),
    #[error("the kubelet's PodResources call failed: {}", .0.message())]
    Call(#[from] tonic::Status),
    #[error("the kubelet's PodResources socket does not answer")]
    Silent(#[from] Elapsed),
}

/// The devices that the kubelet would hand out, by resource.
#[derive(Default)]
pub(crate) struct Allocatable(HashMap<String, HashSet<String>>);

impl Allocatable {
    pub(crate) fn has(&self, resource: &str, id: &str) -> bool {
        self.0.get(resource).is_some_and(|ids| ids.contains(id))
    }
}

pub(crate) struct Lister(PodResourcesListerClient<Channel>);

impl Lister {
    pub(crate) async fn connect(socket: &Path) -> Result<Self, Error> {
        let channel = timeout(TIMEOUT, pcie_agent_api::channel(socket)).await??;
        Ok(Self(PodResourcesListerClient::new(channel).max_decoding_message_size(MAX_REPLY_BYTES)))
    }

    pub(crate) async fn list(&mut self) -> Result<Vec<PodResources>, Error> {
        Ok(timeout(TIMEOUT, self.0.list(ListPodResourcesRequest {})).await??.into_inner().pod_resources)
    }

    pub(crate) async fn allocatable(&mut self) -> Result<Allocatable, Error> {
        let reply =
            timeout(TIMEOUT, self.0.get_allocatable_resources(AllocatableResourcesRequest {})).await??;
        let mut all = Allocatable::default();
        for row in reply.into_inner().devices {
            all.0.entry(row.resource_name).or_default().extend(row.device_ids);
        }
        Ok(all)
    }
}
