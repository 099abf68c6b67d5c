//! Keeps the PcieNode as the node is, whoever changes either.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::Api;
use kube::api::PostParams;
use pcie_kube::Error;
use pcie_kube::node::{NodeStatus, PcieNode, PcieNodeSpec};
use tokio::time::{sleep, timeout};

use crate::node::Node;
use crate::status;

/// How long our own write may take to come back through the watch.
const ECHO_TIMEOUT: Duration = Duration::from_secs(10);
/// Each write stores the whole object, so a busy node writes less often the larger that is.
const BYTES_PER_MILLISECOND: usize = 200;
const SHORTEST_PAUSE: Duration = Duration::from_millis(500);

pub(crate) async fn step(node: &Node) -> Result<(), Error> {
    let stored = node.published.view.borrow().current().map(|all| all.values().next().cloned());
    let (Some(own), Some(stored)) = (node.own_object()?, stored) else { return Ok(()) };
    let (params, name) = (&PostParams::default(), &node.name);
    let (written, pause) = match stored {
        None => {
            let mut object = PcieNode::new(name, PcieNodeSpec {});
            // So that it goes when the node does.
            let (api_version, kind) = ("v1".into(), "Node".into());
            let owner =
                OwnerReference { api_version, kind, name: name.clone(), uid: own.uid, ..Default::default() };
            object.metadata.owner_references = Some(vec![owner]);
            let create = async |client| Api::all(client).create(params, &object).await;
            (node.cluster.ask(create).await, Duration::ZERO)
        }
        Some(mut object) => {
            let old = object.status.take().unwrap_or_default();
            let new = wanted(node, &old);
            if new == old {
                return Ok(());
            }
            let pause = Duration::from_millis((status::bytes(&new) / BYTES_PER_MILLISECOND) as u64);
            object.status = Some(new);
            let replace = async |client| Api::all(client).replace_status(name, params, &object).await;
            (node.cluster.ask(replace).await, pause.max(SHORTEST_PAUSE))
        }
    };
    if let Err(Error::Refused { code: 404 | 409, .. }) = written {
        node.published.doubt();
    }
    let (version, mut views) = (written?.metadata.resource_version, node.published.view.subscribe());
    let echoed = views.wait_for(|view| view.items.values().any(|it| it.metadata.resource_version == version));
    if timeout(ECHO_TIMEOUT, echoed).await.is_err() {
        node.published.doubt();
    }
    sleep(pause).await;
    Ok(())
}

fn wanted(node: &Node, stored: &NodeStatus) -> NodeStatus {
    let (seen, readiness, policies) =
        (node.seen.borrow(), node.readiness.borrow(), node.policy_status.borrow());
    let status = status::of(stored, seen.as_deref(), readiness.as_ref(), policies.as_ref());
    NodeStatus { policies_stalled: node.policies_stalled.borrow().clone(), ..status }
}
