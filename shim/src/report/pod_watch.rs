//! Notices that a pod has ended, for a small part of what a report costs.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use tokio::time::sleep;

use crate::kubelet::pod_resources::PodResources;
use crate::node::Node;
use crate::pod_resources::{Error, Lister};

const INTERVAL: Duration = Duration::from_secs(3);

/// Of the pods' names and how many devices each has. The kubelet lists them in any order.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Digest(u64);

impl Digest {
    pub(super) fn of(pods: &[PodResources]) -> Self {
        let own = |pod: &PodResources| {
            let rows = pod.containers.iter().flat_map(|container| &container.devices);
            let mut hash = DefaultHasher::new();
            (&pod.namespace, &pod.name, rows.map(|row| row.device_ids.len()).sum::<usize>()).hash(&mut hash);
            hash.finish()
        };
        Self(pods.iter().map(own).fold(0, u64::wrapping_add))
    }

    /// Ends once the kubelet lists something else. With an error, it leaves the matter to the next report.
    pub(super) async fn changed(self, node: &Node) -> Result<(), Error> {
        sleep(INTERVAL).await;
        let mut lister = Lister::connect(&node.paths.pod_resources).await?;
        while Self::of(&lister.list().await?) == self {
            sleep(INTERVAL).await;
        }
        Ok(())
    }
}
