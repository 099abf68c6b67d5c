//! The kubelet's two sockets.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use pcie_shim::kubelet::device_plugin::device_plugin_client::DevicePluginClient;
use pcie_shim::kubelet::device_plugin::registration_server::Registration;
use pcie_shim::kubelet::device_plugin::{Empty, RegisterRequest};
use pcie_shim::kubelet::pod_resources::pod_resources_lister_server::PodResourcesLister;
use pcie_shim::kubelet::pod_resources::{
    AllocatableResourcesRequest, AllocatableResourcesResponse, ContainerDevices, ContainerResources,
    ListPodResourcesRequest, ListPodResourcesResponse, PodResources,
};
use tonic::transport::Channel;
use tonic::{Request, Response, Status};

use super::manager::{CONTAINER, List, Manager, NAMESPACE, Plugin};

#[derive(Clone)]
pub(super) struct Services(pub(super) Arc<Mutex<Manager>>);

impl Services {
    pub(super) fn manager(&self) -> MutexGuard<'_, Manager> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The kubelet never dials again: a plugin whose stream ends must register again.
    async fn follow(self, resource: String, mut client: DevicePluginClient<Channel>) {
        if let Ok(mut stream) = client.list_and_watch(Empty {}).await.map(Response::into_inner) {
            while let Ok(Some(message)) = stream.message().await {
                let list = List { at: Instant::now(), devices: message.devices };
                let mut manager = self.manager();
                let Some(plugin) = manager.plugins.get_mut(&resource) else { return };
                plugin.first.get_or_insert_with(|| list.clone());
                plugin.last = Some(list);
                manager.write_checkpoint();
            }
        }
        self.manager().plugins.remove(&resource);
    }
}

#[tonic::async_trait]
impl Registration for Services {
    async fn register(&self, request: Request<RegisterRequest>) -> Result<Response<Empty>, Status> {
        let RegisterRequest { version, endpoint, resource_name, .. } = request.into_inner();
        if version != "v1beta1" || !resource_name.contains('/') {
            return Err(Status::unknown(format!("cannot register {resource_name:?} for {version:?}")));
        }
        let socket = self.manager().folder.join(&endpoint);
        let channel =
            pcie_agent_api::channel(&socket).await.map_err(|error| Status::unknown(error.to_string()))?;
        let mut client = DevicePluginClient::new(channel);
        client.get_device_plugin_options(Empty {}).await?;
        let stream = tokio::spawn(self.clone().follow(resource_name.clone(), client.clone())).abort_handle();
        let mut manager = self.manager();
        manager.endpoints.push(endpoint);
        if let Some(old) =
            manager.plugins.insert(resource_name, Plugin { client, stream, first: None, last: None })
        {
            old.stream.abort();
        }
        Ok(Response::new(Empty {}))
    }
}

#[tonic::async_trait]
impl PodResourcesLister for Services {
    async fn list(
        &self,
        _: Request<ListPodResourcesRequest>,
    ) -> Result<Response<ListPodResourcesResponse>, Status> {
        let mut manager = self.manager();
        manager.drop_ended_pods_for_list();
        manager.pod_lists += 1;
        let mut pods = BTreeMap::from_iter(manager.admitting.iter().map(|name| (name, Vec::new())));
        for (pod, _) in manager.pods.iter().filter(|(_, exists)| *exists) {
            let row = |id: &String| ContainerDevices {
                resource_name: pod.resource.clone(),
                device_ids: vec![id.clone()],
            };
            pods.entry(&pod.name).or_default().extend(pod.ids.iter().map(row));
        }
        let listed = |(name, devices): (&String, _)| {
            let containers = vec![ContainerResources { name: CONTAINER.into(), devices }];
            PodResources { name: name.clone(), namespace: NAMESPACE.into(), containers }
        };
        Ok(Response::new(ListPodResourcesResponse { pod_resources: pods.into_iter().map(listed).collect() }))
    }

    async fn get_allocatable_resources(
        &self,
        _: Request<AllocatableResourcesRequest>,
    ) -> Result<Response<AllocatableResourcesResponse>, Status> {
        let row = |(name, plugin): (&String, &Plugin)| ContainerDevices {
            resource_name: name.clone(),
            device_ids: plugin.last.as_ref().map(List::healthy).unwrap_or_default(),
        };
        let devices = self.manager().plugins.iter().map(row).collect();
        Ok(Response::new(AllocatableResourcesResponse { devices }))
    }
}
