//! `apply` and `give-back`: start the change, and report until nothing is left to do.

use std::time::Duration;

use pcie_agent_api as api;
use tokio::sync::broadcast::error::TryRecvError;
use tonic::Status;

use super::service::{Service, stopping};
use super::streams::{Stream, stream};
use crate::config::{self, Trust};
use crate::runtime::Command;
use crate::view;

/// Steps change with no event, as when one begins to wait for someone else.
const POLL: Duration = Duration::from_millis(100);

pub(super) async fn follow(service: &Service, give_back: bool) -> Result<Stream<api::Progress>, Status> {
    let handle = service.shared.handle.clone();
    let mut events = handle.events.subscribe();
    let known =
        Vec::from_iter(view::erase_notices(handle.snapshot(false).await.ok_or_else(stopping)?.node()));
    if give_back {
        service.command(Command::GiveBack).await?;
    } else {
        let main = service.shared.config.clone();
        let read =
            tokio::task::spawn_blocking(move || config::read(&main, Trust::OnlyOurs).and_then(config::parse));
        let config = read.await.map_err(|_| stopping())?;
        service.command(|reply| Command::Reload(config, Some(reply))).await?;
    }
    Ok(stream(|client| async move {
        let mut last = None::<api::Progress>;
        while let Some(mut snapshot) = handle.snapshot(true).await {
            let new = view::erase_notices(&snapshot.planner.node).filter(|notice| !known.contains(notice));
            snapshot.problems.extend(new);
            let mut progress = api::Progress {
                events: Vec::new(),
                running: snapshot.status.running(),
                pending: view::pending(&snapshot),
                problems: view::problems(&snapshot),
                changed: last.as_ref().is_some_and(|last| last.changed),
            };
            let mut news = Vec::new();
            loop {
                match events.try_recv() {
                    Ok(batch) => news.extend(batch.iter().cloned()),
                    Err(TryRecvError::Lagged(_)) => progress.changed = true,
                    Err(_) => break,
                }
            }
            progress.changed |= news.iter().any(|it| it.event.is_change());
            let done = progress.pending.is_empty();
            if last.replace(progress.clone()).as_ref() != Some(&progress) || !news.is_empty() {
                progress.events = news.iter().map(view::event).collect();
                let _ = client.send(Ok(progress)).await;
            }
            if done {
                return;
            }
            tokio::time::sleep(POLL).await;
        }
    }))
}
