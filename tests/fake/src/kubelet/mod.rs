//! A stand-in for the kubelet: registration, device lists, admission, checkpoint and PodResources.

mod manager;
mod services;

use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Instant;

use pcie_shim::kubelet::device_plugin::device_plugin_client::DevicePluginClient;
use pcie_shim::kubelet::device_plugin::registration_server::RegistrationServer;
use pcie_shim::kubelet::device_plugin::{
    AllocateRequest, ContainerAllocateRequest, ContainerPreferredAllocationRequest, PreStartContainerRequest,
    PreferredAllocationRequest,
};
use pcie_shim::kubelet::pod_resources::pod_resources_lister_server::PodResourcesListerServer;
use tokio::net::UnixListener;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::Status;
use tonic::transport::{Channel, Server};

pub use manager::{List, Pod};
use manager::{Manager, NAMESPACE};
use services::Services;

/// Its pods outlast a stop, as they do in the checkpoint.
pub struct Kubelet {
    root: PathBuf,
    pod_logs: PathBuf,
    services: Services,
    running: Option<Running>,
}

struct Running {
    runtime: Handle,
    stop: oneshot::Sender<()>,
    thread: JoinHandle<()>,
}

impl Kubelet {
    /// Makes the kubelet's folders under the root of a made-up host, and does not start yet.
    pub fn new(host: &Path) -> Self {
        let (root, pod_logs) = (host.join("var/lib/kubelet"), host.join("var/log/pods"));
        let manager = Manager { folder: root.join("device-plugins"), ..Manager::default() };
        for folder in [&manager.folder, &root.join("pod-resources"), &pod_logs] {
            fs::create_dir_all(folder).expect("a folder for the kubelet");
        }
        Self { root, pod_logs, services: Services(Arc::new(Mutex::new(manager))), running: None }
    }

    /// Removes every plugin's socket, then listens. Gives the moment just before `kubelet.sock` appeared.
    pub fn start(&mut self) -> Instant {
        self.stop();
        let folders = ["pod-resources", "device-plugins"].map(|name| self.root.join(name));
        for entry in folders.iter().flat_map(|folder| fs::read_dir(folder).expect("its folder")).flatten() {
            if entry.file_type().is_ok_and(|kind| kind.is_socket()) {
                let _gone_already = fs::remove_file(entry.path());
            }
        }
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime");
        let handle = runtime.handle().clone();
        let (stop, stopped) = oneshot::channel::<()>();
        let thread = std::thread::spawn(move || drop(runtime.block_on(stopped)));
        let (_context, services) = (handle.enter(), &self.services);
        let listen = |folder: &Path| {
            UnixListenerStream::new(UnixListener::bind(folder.join("kubelet.sock")).expect("kubelet.sock"))
        };
        let lister = PodResourcesListerServer::new(services.clone());
        handle.spawn(Server::builder().serve_with_incoming(lister, listen(&folders[0])));
        let (began, registration) = (Instant::now(), RegistrationServer::new(services.clone()));
        handle.spawn(Server::builder().serve_with_incoming(registration, listen(&folders[1])));
        self.running = Some(Running { runtime: handle.clone(), stop, thread });
        began
    }

    pub fn stop(&mut self) {
        if let Some(Running { stop, thread, .. }) = self.running.take() {
            drop(stop);
            let _reported_already = thread.join();
            self.services.manager().plugins.clear();
        }
    }

    /// The latest list of a resource whose plugin is connected.
    pub fn list(&self, resource: &str) -> Option<List> {
        self.services.manager().plugins.get(resource)?.last.clone()
    }

    /// The first list since the resource was last registered.
    pub fn first_list(&self, resource: &str) -> Option<List> {
        self.services.manager().plugins.get(resource)?.first.clone()
    }

    pub fn healthy(&self, resource: &str) -> Vec<String> {
        self.list(resource).map(|list| list.healthy()).unwrap_or_default()
    }

    /// How many Register calls have succeeded.
    pub fn registrations(&self) -> usize {
        self.endpoints().len()
    }

    /// The socket that each of them named.
    pub fn endpoints(&self) -> Vec<String> {
        self.services.manager().endpoints.clone()
    }

    /// Another plugin of that name sends an empty list as it leaves, and this one's stream stays open.
    pub fn rival_leaves(&self, resource: &str) {
        let mut manager = self.services.manager();
        manager.plugins.get_mut(resource).expect("a plugin").last =
            Some(List { at: Instant::now(), devices: Vec::new() });
        manager.write_checkpoint();
    }

    pub fn behave_as_1_31(&self) {
        self.services.manager().keeps_last_admitted = true;
    }

    /// How often it has been asked for its pods.
    pub fn pod_lists(&self) -> u64 {
        self.services.manager().pod_lists
    }

    pub fn stop_writing_checkpoints(&self) {
        self.services.manager().disk_full = true;
    }

    /// Cancels a plugin's stream, and leaves every socket alone.
    pub fn hang_up(&self, resource: &str) {
        self.services.manager().plugins.remove(resource).expect("a plugin").stream.abort();
    }

    /// Runs calls to a resource's plugin on the kubelet's own thread.
    pub fn call<T: Send + 'static, F: Future<Output = Result<T, Status>> + Send + 'static>(
        &self,
        resource: &str,
        calls: impl FnOnce(DevicePluginClient<Channel>) -> F,
    ) -> Result<T, Status> {
        let client = self.services.manager().plugins.get(resource).map(|plugin| plugin.client.clone());
        let client = client.ok_or_else(|| Status::unavailable(format!("{resource} is not registered")))?;
        let runtime = &self.running.as_ref().expect("a running kubelet").runtime;
        runtime.block_on(runtime.spawn(calls(client))).expect("calls that end")
    }

    /// Admits a pod on these devices, if the kubelet could choose them.
    pub fn admit(&self, name: &str, resource: &str, ids: &[impl AsRef<str>]) -> Result<Pod, Status> {
        let (ids, free) = (Vec::from_iter(ids.iter().map(|id| id.as_ref().to_owned())), self.free(resource));
        if let Some(id) = ids.iter().find(|id| !free.contains(id)) {
            return Err(Status::resource_exhausted(format!("{id} of {resource} is not healthy and free")));
        }
        let pod = self.allocate(name, &self.next_uid(), resource, ids)?;
        self.write_checkpoint();
        Ok(pod)
    }

    /// Admits a pod on the preferred device of each resource, in that order, and gives it once for each. With
    /// `interrupted`, some plugin's list has the checkpoint written between them.
    pub fn admit_choosing(&self, name: &str, resources: &[&str], interrupted: bool) -> Vec<Pod> {
        self.services.manager().admitting = Some(name.into());
        let uid = self.next_uid();
        let allocate = |resource: &&str| {
            let asked = ContainerPreferredAllocationRequest {
                available_device_ids: self.free(resource),
                must_include_device_ids: Vec::new(),
                allocation_size: 1,
            };
            let request = PreferredAllocationRequest { container_requests: vec![asked] };
            let reply = self
                .call(resource, |mut plugin| async move { plugin.get_preferred_allocation(request).await });
            let ids = reply.expect("a preference").into_inner().container_responses.remove(0).device_ids;
            let part = self.allocate(name, &uid, resource, ids).expect("an allocation");
            interrupted.then(|| self.write_checkpoint());
            part
        };
        let parts = resources.iter().map(allocate).collect();
        self.services.manager().admitting = None;
        self.write_checkpoint();
        parts
    }

    fn free(&self, resource: &str) -> Vec<String> {
        let (mut free, mut manager) = (self.healthy(resource), self.services.manager());
        manager.drop_ended_pods();
        let held =
            manager.pods.iter().filter(|(pod, _)| pod.resource == resource).flat_map(|(pod, _)| &pod.ids);
        let held: std::collections::HashSet<_> = held.collect();
        free.retain(|id| !held.contains(id));
        free
    }

    fn next_uid(&self) -> String {
        let mut manager = self.services.manager();
        manager.admitted += 1;
        format!("{:08x}-aaaa-4bbb-8ccc-dddddddddddd", manager.admitted)
    }

    fn allocate(&self, name: &str, uid: &str, resource: &str, ids: Vec<String>) -> Result<Pod, Status> {
        let request = AllocateRequest {
            container_requests: vec![ContainerAllocateRequest { devices_ids: ids.clone() }],
        };
        let reply = self.call(resource, |mut plugin| async move { plugin.allocate(request).await })?;
        let reply = reply.into_inner().container_responses.pop().ok_or(Status::unknown("an empty reply"))?;
        let pod = Pod { name: name.into(), uid: uid.into(), resource: resource.into(), ids, reply };
        fs::create_dir_all(self.logs_of(&pod)).expect("a log folder");
        self.services.manager().pods.push((pod.clone(), true));
        Ok(pod)
    }

    pub fn prestart(&self, pod: &Pod) -> Result<(), Status> {
        let request = PreStartContainerRequest { devices_ids: pod.ids.clone() };
        self.call(
            &pod.resource,
            |mut plugin| async move { plugin.pre_start_container(request).await.map(drop) },
        )
    }

    /// No plugin is told, and the checkpoint goes on naming the pod.
    pub fn delete(&self, pod: &Pod) {
        fs::remove_dir(self.logs_of(pod)).expect("a pod that exists");
        for (other, exists) in &mut self.services.manager().pods {
            *exists &= other.uid != pod.uid;
        }
    }

    /// As the kubelet does whenever any plugin sends a list.
    pub fn write_checkpoint(&self) {
        self.services.manager().write_checkpoint();
    }

    fn logs_of(&self, pod: &Pod) -> PathBuf {
        self.pod_logs.join(format!("{NAMESPACE}_{}_{}", pod.name, pod.uid))
    }
}

impl Drop for Kubelet {
    fn drop(&mut self) {
        self.stop();
    }
}
