//! What the kubelet's device manager knows, and its checkpoint.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Instant;

use base64::Engine;
use pcie_shim::kubelet::device_plugin::device_plugin_client::DevicePluginClient;
use pcie_shim::kubelet::device_plugin::{ContainerAllocateResponse, Device};
use prost::Message;
use serde_json::json;
use tonic::transport::Channel;

pub(super) const CHECKPOINT: &str = "kubelet_internal_checkpoint";
pub(super) const NAMESPACE: &str = "default";
pub(super) const CONTAINER: &str = "main";

/// An admitted pod. It has one container, `main`, and is in the namespace `default`.
#[derive(Debug, Clone)]
pub struct Pod {
    pub name: String,
    pub uid: String,
    pub resource: String,
    pub ids: Vec<String>,
    /// Replayed at each start of the container.
    pub reply: ContainerAllocateResponse,
}

/// One message of a plugin's stream.
#[derive(Debug, Clone)]
pub struct List {
    pub at: Instant,
    pub devices: Vec<Device>,
}

impl List {
    pub fn healthy(&self) -> Vec<String> {
        let healthy = self.devices.iter().filter(|device| device.health == "Healthy");
        healthy.map(|device| device.id.clone()).collect()
    }
}

pub(super) struct Plugin {
    pub(super) client: DevicePluginClient<Channel>,
    pub(super) stream: tokio::task::AbortHandle,
    pub(super) first: Option<List>,
    pub(super) last: Option<List>,
}

#[derive(Default)]
pub(super) struct Manager {
    pub(super) folder: PathBuf,
    pub(super) plugins: BTreeMap<String, Plugin>,
    /// Each with whether it still exists: the kubelet drops an ended pod only when it next looks.
    pub(super) pods: Vec<(Pod, bool)>,
    pub(super) admitted: u64,
    pub(super) pod_lists: u64,
    /// PodResources lists a pod before it has any device.
    pub(super) admitting: Option<String>,
    pub(super) disk_full: bool,
    /// As kubelets up to 1.31 do, until they admit another.
    pub(super) keeps_last_admitted: bool,
    /// The socket of each registration so far.
    pub(super) endpoints: Vec<String>,
}

impl Manager {
    /// From memory alone. The file changes at its next write.
    pub(super) fn drop_ended_pods(&mut self) {
        self.pods.retain(|(_, exists)| *exists);
    }

    /// What a call of List does to them.
    pub(super) fn drop_ended_pods_for_list(&mut self) {
        let kept = self.pods.pop_if(|_| self.keeps_last_admitted);
        self.drop_ended_pods();
        self.pods.extend(kept);
    }

    pub(super) fn write_checkpoint(&self) {
        if self.disk_full {
            return;
        }
        let entry = |(pod, _): &(Pod, bool)| {
            json!({
                "PodUID": pod.uid,
                "ContainerName": CONTAINER,
                "ResourceName": pod.resource,
                "DeviceIDs": { "-1": pod.ids },
                "AllocResp": base64::prelude::BASE64_STANDARD.encode(pod.reply.encode_to_vec()),
            })
        };
        let entries = Some(self.pods.iter().map(entry).collect::<Vec<_>>()).filter(|all| !all.is_empty());
        let registered: BTreeMap<_, _> = self
            .plugins
            .iter()
            .map(|(name, plugin)| (name, plugin.last.as_ref().map(List::healthy)))
            .collect();
        let file = json!({ "Data": { "PodDeviceEntries": entries, "RegisteredDevices": registered }, "Checksum": 0 });
        let next = self.folder.join(".next");
        std::fs::write(&next, file.to_string())
            .and_then(|()| std::fs::rename(&next, self.folder.join(CHECKPOINT)))
            .expect("a checkpoint");
    }
}
