//! The node condition `PCIeReady`. It has no heartbeat, so that an idle fleet writes nothing.

use k8s_openapi::api::core::v1::{self as core, NodeCondition};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::Api;
use kube::api::{Patch, PatchParams};
use pcie_kube::Error;
use serde_json::json;

use crate::node::{CONDITION, Node};
use crate::readiness::Readiness;

pub(crate) async fn step(node: &Node) -> Result<(), Error> {
    let (Some(own), Some(readiness)) = (node.own_object()?, node.readiness.borrow().clone()) else {
        return Ok(());
    };
    let (status, reason, message) = match readiness {
        Readiness::Ready => ("True", "Served".into(), "all pools are served".into()),
        Readiness::NotReady { reason, message } => ("False", reason, message),
    };
    let (old, now) = (own.condition.filter(|old| old.status == status), Time(Timestamp::now()));
    if old
        .as_ref()
        .is_some_and(|old| (old.reason.as_ref(), old.message.as_ref()) == (Some(&reason), Some(&message)))
    {
        return Ok(());
    }
    let condition = NodeCondition {
        type_: CONDITION.into(),
        status: status.into(),
        reason: Some(reason),
        message: Some(message),
        last_transition_time: old.and_then(|old| old.last_transition_time).or(Some(now.clone())),
        last_heartbeat_time: Some(now),
    };
    // This kind of patch merges conditions by their type, and so leaves the kubelet's alone.
    let (patch, params) =
        (Patch::Strategic(json!({"status": {"conditions": [condition]}})), PatchParams::default());
    let write = async |client| Api::<core::Node>::all(client).patch_status(&node.name, &params, &patch).await;
    node.cluster.ask(write).await.map(drop)
}
