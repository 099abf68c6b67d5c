//! What the tasks share.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{self as core, NodeCondition};
use pcie_agent_api as api;
use pcie_kube::node::{Device, PcieNode, PolicyStatus};
use pcie_kube::policy::PciePolicy;
use pcie_kube::{Cluster, Mirror};
use tokio::sync::watch;

use crate::readiness::Readiness;

pub(crate) const CONDITION: &str = "PCIeReady";
pub(crate) const ANNOTATION: &str = "pcie-agent.io/devices";

pub(crate) struct Node {
    pub name: String,
    pub socket: PathBuf,
    pub cluster: Cluster,
    pub object: Mirror<NodeObject>,
    pub published: Mirror<PcieNode>,
    pub policies: Mirror<PciePolicy>,
    pub pods: Mirror<Pod>,
    /// These three are none until they are first known, so that a restart wipes nothing.
    pub seen: watch::Sender<Option<Arc<Seen>>>,
    pub readiness: watch::Sender<Option<Readiness>>,
    pub policy_status: watch::Sender<Option<Vec<PolicyStatus>>>,
    /// Why changes of the policies do not reach the node.
    pub policies_stalled: watch::Sender<Option<String>>,
}

/// What the agent last said.
#[derive(Default, PartialEq)]
pub(crate) struct Seen {
    pub status: api::Status,
    pub devices: Vec<Device>,
    /// Why each device is unhealthy that is so for a fault, by its address.
    pub faults: BTreeMap<String, String>,
    pub holders: Vec<api::Holder>,
    pub policy_file: api::PolicyFile,
}

/// What matters here of the Node.
#[derive(Clone, PartialEq)]
pub(crate) struct NodeObject {
    pub uid: String,
    pub labels: BTreeMap<String, String>,
    pub condition: Option<NodeCondition>,
}

/// What matters here of a pod that has not ended.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Pod {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    /// The kubelet knows a static pod by another UID than the API server knows its mirror.
    pub uid_on_node: String,
    pub annotation: Option<String>,
}

impl Node {
    pub(crate) fn new(name: String, socket: PathBuf, cluster: Cluster) -> Self {
        let (object, published, policies, pods, seen, readiness, policy_status, policies_stalled) =
            Default::default();
        Self {
            name,
            socket,
            cluster,
            object,
            published,
            policies,
            pods,
            seen,
            readiness,
            policy_status,
            policies_stalled,
        }
    }

    /// None while the API server is out of reach.
    pub(crate) fn own_object(&self) -> Result<Option<NodeObject>, pcie_kube::Error> {
        let missing = || pcie_kube::Error::NoNode(self.name.clone());
        self.object
            .view
            .borrow()
            .current()
            .map(|all| all.values().next().cloned().ok_or_else(missing))
            .transpose()
    }

    /// Gives a function that ends with the next change, of anything, since it last ended.
    pub(crate) fn changes(&self) -> impl AsyncFnMut() + use<> {
        let (mut object, mut published) = (self.object.view.subscribe(), self.published.view.subscribe());
        let (mut policies, mut pods) = (self.policies.view.subscribe(), self.pods.view.subscribe());
        let (mut seen, mut readiness) = (self.seen.subscribe(), self.readiness.subscribe());
        let (mut policy_status, mut stalled) =
            (self.policy_status.subscribe(), self.policies_stalled.subscribe());
        async move || {
            tokio::select! {
                _ = object.changed() => {}
                _ = published.changed() => {}
                _ = policies.changed() => {}
                _ = pods.changed() => {}
                _ = seen.changed() => {}
                _ = readiness.changed() => {}
                _ = policy_status.changed() => {}
                _ = stalled.changed() => {}
            }
        }
    }
}

impl NodeObject {
    pub(crate) fn of(node: core::Node) -> Option<Self> {
        let mut conditions = node.status.and_then(|status| status.conditions).into_iter().flatten();
        let (uid, labels) = (node.metadata.uid?, node.metadata.labels.unwrap_or_default());
        Some(Self { uid, labels, condition: conditions.find(|it| it.type_ == CONDITION) })
    }
}

impl Pod {
    pub(crate) fn of(pod: core::Pod) -> Option<Self> {
        let phase = pod.status.and_then(|status| status.phase);
        if pod.metadata.deletion_timestamp.is_some()
            || matches!(phase.as_deref(), Some("Succeeded" | "Failed"))
        {
            return None;
        }
        let (uid, mut annotations) = (pod.metadata.uid?, pod.metadata.annotations.unwrap_or_default());
        Some(Self {
            namespace: pod.metadata.namespace?,
            name: pod.metadata.name?,
            uid_on_node: annotations.remove("kubernetes.io/config.mirror").unwrap_or_else(|| uid.clone()),
            uid,
            annotation: annotations.remove(ANNOTATION),
        })
    }
}
