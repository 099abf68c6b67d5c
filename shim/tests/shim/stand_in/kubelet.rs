//! A kubelet that registers plugins, keeps a checkpoint as lazily as the real one, and leaves
//! the rest to the test.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use base64::Engine;
use pcie_shim::kubelet::device_plugin::device_plugin_client::DevicePluginClient;
use pcie_shim::kubelet::device_plugin::registration_server::{Registration, RegistrationServer};
use pcie_shim::kubelet::device_plugin::{ContainerAllocateResponse, Device, Empty, RegisterRequest};
use pcie_shim::kubelet::pod_resources::pod_resources_lister_server::{
    PodResourcesLister, PodResourcesListerServer,
};
use pcie_shim::kubelet::pod_resources::*;
use prost::Message;
use serde_json::json;
use tokio::task::AbortHandle;
use tonic::transport::{Channel, Server};
use tonic::{Request, Response, Status};

use super::process::{Process, listen, until};

/// One container's devices. The pod's UID is `uid-<pod>`.
#[derive(Clone, Default)]
pub(crate) struct Allocation {
    pub pod: &'static str,
    pub container: &'static str,
    pub resource: &'static str,
    pub ids: Vec<&'static str>,
    pub reply: ContainerAllocateResponse,
    /// Not heard of from the API server yet, so not listed.
    pub unadmitted: bool,
    /// Dropped from memory at the next List, and from the file at the write after that.
    pub ended: bool,
}

pub(crate) struct Plugin {
    pub socket: PathBuf,
    /// Every list of this registration.
    pub lists: Vec<Vec<Device>>,
    pub stream: AbortHandle,
}

#[derive(Default)]
pub(crate) struct Memory {
    pub allocations: Vec<Allocation>,
    pub plugins: BTreeMap<String, Plugin>,
    pub registrations: usize,
    pub writes: usize,
    pub disk_full: bool,
}

#[derive(Clone)]
struct Service {
    folder: PathBuf,
    memory: Arc<Mutex<Memory>>,
}

pub(crate) struct Kubelet {
    service: Service,
    _process: Process,
}

impl Kubelet {
    pub(crate) fn start(root: &Path, allocations: Vec<Allocation>) -> Self {
        let memory = Arc::new(Mutex::new(Memory { allocations, ..Memory::default() }));
        let service = Service { folder: root.join("device-plugins"), memory };
        std::fs::create_dir_all(&service.folder).unwrap();
        std::fs::create_dir_all(root.join("pod-resources")).unwrap();
        service.write_checkpoint();
        let files = service.folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
        files.filter(|file| file.extension().is_some_and(|end| end == "sock")).for_each(|socket| {
            let _ = std::fs::remove_file(socket);
        });
        let process = Process::spawn(|| {
            let (lister, socket) =
                (PodResourcesListerServer::new(service.clone()), root.join("pod-resources/kubelet.sock"));
            tokio::spawn(Server::builder().serve_with_incoming(lister, listen(&socket)));
            let (registrar, socket) =
                (RegistrationServer::new(service.clone()), service.folder.join("kubelet.sock"));
            tokio::spawn(Server::builder().serve_with_incoming(registrar, listen(&socket)));
        });
        Self { service, _process: process }
    }

    pub(crate) fn memory(&self) -> MutexGuard<'_, Memory> {
        self.service.memory.lock().unwrap()
    }

    pub(crate) fn record(&self, allocation: Allocation) {
        self.memory().allocations.push(allocation);
        self.service.write_checkpoint();
    }

    /// Waits until the latest list is this one: each ID, and whether it is Healthy.
    pub(crate) async fn lists(&self, resource: &str, expected: &[(&str, bool)]) {
        until(&format!("{resource} was listed as {expected:?}"), || {
            let memory = self.memory();
            (health(memory.plugins.get(resource)?.lists.last()?) == expected).then_some(())
        })
        .await;
    }

    pub(crate) async fn plugin(&self, resource: &str) -> DevicePluginClient<Channel> {
        let listed =
            || Some(self.memory().plugins.get(resource).filter(|it| !it.lists.is_empty())?.socket.clone());
        let socket = until("the pool registered", listed).await;
        DevicePluginClient::new(pcie_agent_api::channel(&socket).await.unwrap())
    }
}

pub(crate) fn health(list: &[Device]) -> Vec<(&str, bool)> {
    list.iter().map(|device| (device.id.as_str(), device.health == "Healthy")).collect()
}

impl Service {
    fn write_checkpoint(&self) {
        let mut memory = self.memory.lock().unwrap();
        if memory.disk_full {
            return;
        }
        memory.writes += 1;
        let entries = memory.allocations.iter().map(|held| {
            json!({
                "PodUID": format!("uid-{}", held.pod), "ContainerName": held.container,
                "ResourceName": held.resource, "DeviceIDs": {"-1": held.ids},
                "AllocResp": base64::prelude::BASE64_STANDARD.encode(held.reply.encode_to_vec()),
            })
        });
        let file = json!({"Data": {"PodDeviceEntries": entries.collect::<Vec<_>>()}, "Checksum": 0});
        std::fs::write(self.folder.join(".draft"), file.to_string()).unwrap();
        std::fs::rename(self.folder.join(".draft"), self.folder.join("kubelet_internal_checkpoint")).unwrap();
    }
}

#[tonic::async_trait]
impl Registration for Service {
    async fn register(&self, request: Request<RegisterRequest>) -> Result<Response<Empty>, Status> {
        let RegisterRequest { version, endpoint, resource_name, .. } = request.into_inner();
        assert_eq!(version, "v1beta1");
        let socket = self.folder.join(endpoint);
        let channel =
            pcie_agent_api::channel(&socket).await.map_err(|error| Status::unknown(error.to_string()))?;
        let mut plugin = DevicePluginClient::new(channel);
        assert!(plugin.get_device_plugin_options(Empty {}).await?.get_ref().pre_start_required);
        let (service, resource) = (self.clone(), resource_name.clone());
        let stream = tokio::spawn(async move {
            let mut lists = plugin.list_and_watch(Empty {}).await.unwrap().into_inner();
            while let Ok(Some(list)) = lists.message().await {
                service.memory.lock().unwrap().plugins.get_mut(&resource).unwrap().lists.push(list.devices);
                service.write_checkpoint();
            }
        });
        let mut memory = self.memory.lock().unwrap();
        memory.registrations += 1;
        memory
            .plugins
            .insert(resource_name, Plugin { socket, lists: Vec::new(), stream: stream.abort_handle() });
        Ok(Response::new(Empty {}))
    }
}

#[tonic::async_trait]
impl PodResourcesLister for Service {
    async fn list(
        &self,
        _: Request<ListPodResourcesRequest>,
    ) -> Result<Response<ListPodResourcesResponse>, Status> {
        let mut memory = self.memory.lock().unwrap();
        memory.allocations.retain(|held| !held.ended);
        let pods = memory.allocations.iter().filter(|held| !held.unadmitted).map(|held| {
            let device_ids = held.ids.iter().map(ToString::to_string).collect();
            let devices = vec![ContainerDevices { resource_name: held.resource.into(), device_ids }];
            let listed = (held.container != "init")
                .then(|| ContainerResources { name: held.container.into(), devices });
            PodResources {
                name: held.pod.into(),
                namespace: "ns".into(),
                containers: listed.into_iter().collect(),
            }
        });
        Ok(Response::new(ListPodResourcesResponse { pod_resources: pods.collect() }))
    }

    async fn get_allocatable_resources(
        &self,
        _: Request<AllocatableResourcesRequest>,
    ) -> Result<Response<AllocatableResourcesResponse>, Status> {
        let memory = self.memory.lock().unwrap();
        let devices = memory.plugins.iter().map(|(resource, plugin)| {
            let healthy =
                plugin.lists.last().into_iter().flatten().filter(|device| device.health == "Healthy");
            ContainerDevices {
                resource_name: resource.clone(),
                device_ids: healthy.map(|it| it.id.clone()).collect(),
            }
        });
        Ok(Response::new(AllocatableResourcesResponse { devices: devices.collect() }))
    }
}
