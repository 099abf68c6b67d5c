//! Reads the kubelet's sources, in the order that makes one report safe to act on.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use pcie_agent_api::service::chain;
use pcie_agent_api::{Registration, Report, Serve, now_ns};
use tokio::time::Instant;

use super::deleted::{DeletedPods, KubeletRun};
use super::join::{Joined, Sources, join};
use super::pod_logs::PodLogs;
use super::pod_watch::Digest;
use crate::checkpoint::Checkpoint;
use crate::kubelet::pod_resources::PodResources;
use crate::node::{Node, Rewrite};
use crate::pod_resources::{self, Lister};
use crate::pool::Served;

/// What a running kubelet said.
#[derive(Default)]
struct Answers {
    withheld: Vec<String>,
    /// The kubelet has yet to take in a list that was sent.
    lagging: bool,
    pods: Vec<PodResources>,
}

/// A disagreement that outlived a rewrite of the checkpoint.
struct Lasting {
    digest: u64,
    since: Instant,
    rewritten: Instant,
}

#[derive(Default)]
pub(super) struct ReportBuilder {
    lasting: Option<Lasting>,
    deleted: DeletedPods,
    lagging: bool,
    /// Of the pods that the last report went by.
    pub(super) pods: Digest,
    last_error: Option<String>,
}

async fn ask(node: &Node, pools: &[Arc<Served>]) -> Result<Answers, pod_resources::Error> {
    let mut lister = Lister::connect(&node.paths.pod_resources).await?;
    let mut answers = Answers::default();
    // Before List: only a unit that could no longer be handed out is known to stay without a holder.
    let unhealthy: Vec<_> = pools.iter().map(|pool| pool.listed_unhealthy()).collect();
    if unhealthy.iter().any(|ids| !ids.is_empty()) {
        let allocatable = lister.allocatable().await?;
        for (pool, before) in pools.iter().zip(unhealthy) {
            for id in pool.listed_unhealthy().intersection(&before) {
                if allocatable.has(&pool.name, id) {
                    answers.lagging = true;
                } else {
                    answers.withheld.push(id.clone());
                }
            }
        }
        answers.withheld.sort_unstable();
    }
    answers.pods = lister.list().await?;
    Ok(answers)
}

/// Covers the names of all pods too: one that comes or goes may settle the matter unseen.
fn disagreement(joined: &Joined<'_>, pods: &[PodResources], checkpoint: &Checkpoint) -> Option<u64> {
    if joined.only_checkpoint.is_empty() && joined.only_listed.is_empty() && checkpoint.problem.is_none() {
        return None;
    }
    let names = Vec::from_iter(pods.iter().map(|pod| (&pod.namespace, &pod.name)).sorted_unstable());
    let mut hash = DefaultHasher::new();
    (&joined.only_checkpoint, &joined.only_listed, names).hash(&mut hash);
    Some(hash.finish())
}

impl Lasting {
    /// A kubelet that has not heard from the API server yet keeps ended pods, and gives no sign
    /// when it stops. So it is asked again, each time after twice as long.
    fn is_due(&self, now: Instant) -> bool {
        now - self.rewritten >= (self.rewritten - self.since).max(Duration::from_secs(1))
    }
}

impl ReportBuilder {
    /// Whether another look soon may find more, with no event to announce it.
    pub(super) fn is_unsettled(&self) -> bool {
        self.lagging || self.lasting.is_some()
    }

    async fn ask_kubelet(&mut self, node: &Node, pools: &[Arc<Served>]) -> Option<Answers> {
        // PodResources answers earlier in a kubelet's start, and then knows of no devices.
        if !pools.iter().any(|pool| pool.is_registered()) && !node.paths.device_manager_runs().await {
            return None;
        }
        let answers = ask(node, pools).await.map_err(|error| chain(&error));
        let error = answers.as_ref().err();
        if let Some(error) = error.filter(|_| error != self.last_error.as_ref()) {
            tracing::warn!("{error}; no unit is released meanwhile");
        }
        self.last_error = error.cloned();
        answers.ok()
    }

    pub(super) async fn build(&mut self, node: &Node) -> Report {
        let (began_ns, began) = (now_ns(), Instant::now());
        let pools = node.pools();

        let earlier = node.checkpoint.refresh();
        let run = KubeletRun::behind(&node.paths.pod_resources);
        let answers = self.ask_kubelet(node, &pools).await;
        let run = run
            .filter(|run| answers.is_some() && KubeletRun::behind(&node.paths.pod_resources) == Some(*run));
        let mut complete = answers.is_some();
        let Answers { withheld, lagging, pods } = answers.unwrap_or_default();
        (self.lagging, self.pods) = (lagging, Digest::of(&pods));

        let mut checkpoint = node.checkpoint.refresh();
        let logs = PodLogs::read(&node.paths.pod_logs);
        let look = |checkpoint: &Checkpoint| {
            let (entries, earlier) = (&checkpoint.entries, &earlier.entries);
            let joined = join(&Sources { entries, earlier, pods: &pods, logs: &logs });
            pools.iter().for_each(|pool| pool.saw_pods(&joined.listed, began));
            (disagreement(&joined, &pods, checkpoint), joined.only_listed.is_empty(), joined.holdings)
        };
        let (digest, none_missing, mut holdings) = look(&checkpoint);

        self.lasting.take_if(|lasting| !complete || Some(lasting.digest) != digest);
        if complete && digest.is_some() && self.lasting.as_ref().is_none_or(|lasting| lasting.is_due(began)) {
            match node.rewrite_checkpoint().await {
                Rewrite::Done(rewritten) => {
                    let (left, _, believed) = look(&rewritten);
                    let now = Instant::now();
                    let since = self.lasting.as_ref().map_or(now, |lasting| lasting.since);
                    self.lasting = left.map(|digest| Lasting { digest, since, rewritten: now });
                    (checkpoint, holdings) = (rewritten, believed);
                }
                // A holder too many only delays a release.
                Rewrite::Impossible => complete = none_missing,
                Rewrite::TimedOut => complete = false,
            }
        }

        if let Some(run) = run {
            self.deleted.drop_from(&mut holdings, run, &pods);
        }

        let registration = |pool: &Arc<Served>| {
            let own = pool.registration(&checkpoint);
            Registration { problem: own.problem.or_else(|| self.last_error.clone()), ..own }
        };
        Report {
            serve: Serve::DevicePlugin.into(),
            began_ns,
            complete: complete && checkpoint.problem.is_none(),
            holdings,
            pools: node.pools().iter().map(registration).collect(),
            allocating: node.allocations.lock().unrecorded(&checkpoint, began),
            withheld,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_disagreement_that_lasts_a_day_costs_a_few_writes() {
        let since = Instant::now();
        let (mut lasting, mut writes) = (Lasting { digest: 0, since, rewritten: since }, 0);
        for now in (1..86_400).map(|seconds| since + Duration::from_secs(seconds)) {
            if lasting.is_due(now) {
                (lasting.rewritten, writes) = (now, writes + 1);
            }
        }
        assert_eq!(writes, 17);
    }
}
