//! The floor that the benchmark measures against: one process, one resource, and
//! every answer from memory. It registers whenever `kubelet.sock` appears.

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::time::Duration;

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use pcie_shim::kubelet::device_plugin::device_plugin_server::{DevicePlugin, DevicePluginServer};
use pcie_shim::kubelet::device_plugin::registration_client::RegistrationClient;
use pcie_shim::kubelet::device_plugin::{
    AllocateRequest, AllocateResponse, ContainerAllocateRequest, ContainerAllocateResponse, Device,
    DevicePluginOptions, Empty, ListAndWatchResponse, PreStartContainerRequest, PreStartContainerResponse,
    PreferredAllocationRequest, PreferredAllocationResponse, RegisterRequest,
};
use tokio::net::UnixListener;
use tokio::net::unix::pipe;
use tokio_stream::wrappers::UnixListenerStream;
use tokio_stream::{Stream, StreamExt};
use tonic::{Request, Response, Status};

const ENDPOINT: &str = "null.sock";

struct Null {
    devices: usize,
}

type Answer<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl DevicePlugin for Null {
    type ListAndWatchStream = Pin<Box<dyn Stream<Item = Result<ListAndWatchResponse, Status>> + Send>>;

    async fn get_device_plugin_options(&self, _: Request<Empty>) -> Answer<DevicePluginOptions> {
        Ok(Response::new(DevicePluginOptions::default()))
    }

    async fn list_and_watch(&self, _: Request<Empty>) -> Answer<Self::ListAndWatchStream> {
        let device =
            |index| Device { id: format!("null-{index:07}"), health: "Healthy".into(), topology: None };
        let list = ListAndWatchResponse { devices: (0..self.devices).map(device).collect() };
        Ok(Response::new(Box::pin(tokio_stream::once(Ok(list)).chain(tokio_stream::pending()))))
    }

    async fn get_preferred_allocation(
        &self,
        _: Request<PreferredAllocationRequest>,
    ) -> Answer<PreferredAllocationResponse> {
        Ok(Response::new(PreferredAllocationResponse::default()))
    }

    async fn allocate(&self, request: Request<AllocateRequest>) -> Answer<AllocateResponse> {
        let reply = |request: &ContainerAllocateRequest| ContainerAllocateResponse {
            envs: [("NULL_DEVICES".into(), request.devices_ids.join(","))].into(),
            ..ContainerAllocateResponse::default()
        };
        let container_responses = request.get_ref().container_requests.iter().map(reply).collect();
        Ok(Response::new(AllocateResponse { container_responses }))
    }

    async fn pre_start_container(
        &self,
        _: Request<PreStartContainerRequest>,
    ) -> Answer<PreStartContainerResponse> {
        Ok(Response::new(PreStartContainerResponse {}))
    }
}

async fn register(folder: &Path) -> anyhow::Result<()> {
    let request = RegisterRequest {
        version: "v1beta1".into(),
        endpoint: ENDPOINT.into(),
        resource_name: "example.com/null".into(),
        options: None,
    };
    // The socket appears a moment before it listens.
    let mut channel = pcie_agent_api::channel(&folder.join("kubelet.sock")).await;
    for _ in 0..20 {
        if channel.is_err() {
            tokio::time::sleep(Duration::from_millis(1)).await;
            channel = pcie_agent_api::channel(&folder.join("kubelet.sock")).await;
        }
    }
    RegistrationClient::new(channel?).register(request).await?;
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let mut args = std::env::args().skip(1);
    let (Some(folder), Some(Ok(devices))) =
        (args.next().map(PathBuf::from), args.next().map(|count| count.parse()))
    else {
        anyhow::bail!("usage: null-plugin DEVICE_PLUGINS_FOLDER DEVICES");
    };
    let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)?;
    inotify.add_watch(&folder, AddWatchFlags::IN_CREATE)?;
    let events = pipe::Receiver::from_owned_fd_unchecked(inotify.as_fd().try_clone_to_owned()?)?;
    loop {
        let _absent = std::fs::remove_file(folder.join(ENDPOINT));
        let incoming = UnixListenerStream::new(UnixListener::bind(folder.join(ENDPOINT))?);
        let plugin = DevicePluginServer::new(Null { devices });
        let server = tokio::spawn(tonic::transport::Server::builder().serve_with_incoming(plugin, incoming));
        if let Err(error) = register(&folder).await {
            eprintln!("cannot register: {error}");
        }
        loop {
            events.readable().await?;
            let created = events.try_io(|| Ok(inotify.read_events()?)).unwrap_or_default();
            if created.iter().any(|event| event.name.as_ref().is_some_and(|name| name == "kubelet.sock")) {
                break;
            }
        }
        server.abort();
    }
}
