//! Stands in for sriov-network-device-plugin: it offers VFs that are on VFIO already, and knows no holder.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use anyhow::Result;
use pcie_shim::kubelet::device_plugin::device_plugin_server::{DevicePlugin, DevicePluginServer};
use pcie_shim::kubelet::device_plugin::registration_client::RegistrationClient;
use pcie_shim::kubelet::device_plugin::*;
use tokio::net::UnixListener;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::codegen::BoxStream;
use tonic::transport::Server;
use tonic::{Request, Response, Status};

const FOLDER: &str = "/var/lib/kubelet/device-plugins";
const SOCKET: &str = "old-plugin.sock";

type Answer<T> = Result<Response<T>, Status>;

struct Plugin {
    variable: String,
    /// The group's node, by address.
    nodes: HashMap<String, String>,
}

pub(crate) fn serve(resource: &str, addresses: &[&str]) -> Result<()> {
    let mut nodes = HashMap::new();
    for &address in addresses {
        nodes.insert(address.to_owned(), crate::vfio::group_node(address)?);
    }
    let variable = format!("PCIDEVICE_{}", resource.to_uppercase().replace(['.', '/'], "_"));
    let socket = Path::new(FOLDER).join(SOCKET);
    if socket.exists() {
        fs::remove_file(&socket)?;
    }
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let connections = UnixListenerStream::new(UnixListener::bind(socket)?);
        let service = DevicePluginServer::new(Plugin { variable, nodes });
        let server = tokio::spawn(Server::builder().serve_with_incoming(service, connections));
        let request = RegisterRequest {
            version: "v1beta1".into(),
            endpoint: SOCKET.into(),
            resource_name: resource.into(),
            options: None,
        };
        RegistrationClient::connect(format!("unix://{FOLDER}/kubelet.sock")).await?.register(request).await?;
        Ok(server.await??)
    })
}

#[tonic::async_trait]
impl DevicePlugin for Plugin {
    type ListAndWatchStream = BoxStream<ListAndWatchResponse>;

    async fn get_device_plugin_options(&self, _: Request<Empty>) -> Answer<DevicePluginOptions> {
        Ok(Response::new(DevicePluginOptions::default()))
    }

    async fn list_and_watch(&self, _: Request<Empty>) -> Answer<Self::ListAndWatchStream> {
        let device = |id: &String| Device { id: id.clone(), health: "Healthy".into(), topology: None };
        let list = ListAndWatchResponse { devices: self.nodes.keys().map(device).collect() };
        Ok(Response::new(Box::pin(tokio_stream::once(Ok(list)).chain(tokio_stream::pending()))))
    }

    async fn allocate(&self, request: Request<AllocateRequest>) -> Answer<AllocateResponse> {
        let grant = |ContainerAllocateRequest { devices_ids: ids }| {
            let nodes = ids.iter().map(|id| self.nodes[id].as_str()).chain(["/dev/vfio/vfio"]);
            let spec = |node: &str| DeviceSpec {
                container_path: node.into(),
                host_path: node.into(),
                permissions: "rw".into(),
            };
            ContainerAllocateResponse {
                envs: [(self.variable.clone(), ids.join(","))].into(),
                devices: nodes.map(spec).collect(),
                ..Default::default()
            }
        };
        let container_responses = request.into_inner().container_requests.into_iter().map(grant).collect();
        Ok(Response::new(AllocateResponse { container_responses }))
    }

    async fn get_preferred_allocation(
        &self,
        _: Request<PreferredAllocationRequest>,
    ) -> Answer<PreferredAllocationResponse> {
        Err(Status::unimplemented("its options do not ask for this"))
    }

    async fn pre_start_container(
        &self,
        _: Request<PreStartContainerRequest>,
    ) -> Answer<PreStartContainerResponse> {
        Err(Status::unimplemented("its options do not ask for this"))
    }
}
