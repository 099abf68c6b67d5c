//! Tells the agent who holds what, as full snapshots.

mod builder;
mod deleted;
mod join;
mod pace;
mod pod_logs;
mod pod_watch;

use std::convert::Infallible;
use std::time::Duration;

use pcie_agent_api::Report;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use self::builder::ReportBuilder;
use self::pace::{Needs, Pace};
use crate::node::Node;

const SEND_TIMEOUT: Duration = Duration::from_secs(10);
/// Lets a burst of changes make one report, and keeps that report out of the way of the
/// PreStart that follows. It also leaves most of the kubelet's rate limit to others.
const SETTLE: Duration = Duration::from_millis(50);

pub(crate) async fn run(node: &Node) -> Infallible {
    let (mut agent, mut wants) = (node.agent.client.subscribe(), node.agent.wants_reports.subscribe());
    let (mut builder, mut pace) = (ReportBuilder::default(), Pace::default());
    // Unlike a complete report, an incomplete one says nothing new by being newer.
    let mut last_incomplete: Option<Report> = None;
    loop {
        let began = Instant::now();
        let report = builder.build(node).await;
        if agent.has_changed().unwrap_or(true) {
            last_incomplete = None;
        }
        let wanted = *wants.borrow();
        let mut needs = Needs {
            urgent: wanted || node.pools().iter().any(|pool| pool.grace_matters()),
            unsettled: !report.complete || !report.allocating.is_empty() || builder.is_unsettled(),
            holders: report.holdings.len(),
        };
        let incomplete = (!report.complete).then(|| Report { began_ns: 0, ..report.clone() });
        let client = agent.borrow_and_update().clone();
        if let Some(mut client) = client
            && (wanted || incomplete.is_none() || incomplete != last_incomplete)
        {
            let sent = timeout(SEND_TIMEOUT, client.report_holders(report)).await;
            if let Ok(Err(status)) = &sent {
                tracing::debug!("the agent did not take a report: {}", status.message());
            }
            let sent = matches!(sent, Ok(Ok(_)));
            needs.unsettled |= !sent;
            last_incomplete = incomplete.filter(|_| sent);
        }

        let mut new_agent = agent.clone();
        tokio::select! {
            biased;
            _ = new_agent.changed() => pace = Pace::default(),
            _ = wants.changed() => pace = Pace::default(),
            () = node.report_due.notified() => {
                pace = Pace::default();
                sleep(SETTLE).await;
            }
            Ok(()) = builder.pods.changed(node), if needs.holders > 0 => pace = Pace::default(),
            () = sleep(pace.next(&needs, Instant::now())) => {}
        }
        sleep_until(began + SETTLE).await;
        // The report that starts now answers whatever has asked for one so far.
        std::pin::pin!(node.report_due.notified()).enable();
    }
}
