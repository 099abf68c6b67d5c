//! The tasks, on one thread.

use std::convert::Infallible;

use pcie_kube::{Backoff, Error};
use tokio::time::sleep;

use crate::node::{Node, NodeObject, Pod};
use crate::{agent, annotation, condition, events, policies, publish};

/// Neither the agent nor the API server need be there.
pub(crate) async fn serve(node: &Node) -> Infallible {
    let (named, here) = (format!("metadata.name={}", node.name), format!("spec.nodeName={}", node.name));
    let mut told = events::Told::default();
    tokio::select! {
        never = node.object.follow(&node.cluster, &named, NodeObject::of) => never,
        never = node.published.follow(&node.cluster, &named, Some) => never,
        never = node.policies.follow(&node.cluster, "", Some) => never,
        never = node.pods.follow(&node.cluster, &here, Pod::of) => never,
        never = agent::follow(node) => never,
        never = policies::follow(node) => never,
        never = keep(node, "write the PcieNode", async || publish::step(node).await) => never,
        never = keep(node, "set the node's condition", async || condition::step(node).await) => never,
        never = keep(node, "annotate a pod", async || annotation::step(node).await) => never,
        never = keep(node, "write an event", async || told.step(node).await) => never,
    }
}

/// Runs `step` after each change, and again until it succeeds.
async fn keep(node: &Node, what: &str, mut step: impl AsyncFnMut() -> Result<(), Error>) -> Infallible {
    let mut changed = node.changes();
    loop {
        let (mut backoff, mut logged) = (Backoff::default(), String::new());
        while let Err(error) = step().await {
            if std::mem::replace(&mut logged, error.to_string()) != logged {
                tracing::warn!("cannot {what}: {error}");
            }
            match error {
                Error::NoNode(_) => changed().await,
                _ => sleep(backoff.pause()).await,
            }
        }
        changed().await;
    }
}
