//! Keeps a pool registered. The kubelet never dials again by itself, so whatever ends one
//! registration starts the next.

use std::convert::Infallible;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use pcie_agent_api::service::chain;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::Served;
use super::plugin::{ListSender, OPTIONS, Plugin};
use super::socket::{self, Identity, Socket, identity};
use crate::kubelet::device_plugin::RegisterRequest;
use crate::kubelet::device_plugin::registration_client::RegistrationClient;
use crate::node::Node;

/// The kubelet allows itself 10 s to dial back.
const STREAM_TIMEOUT: Duration = Duration::from_secs(15);
/// A kubelet that sees an old stream end after a new registration drops the new one.
const SAME_KUBELET_PAUSE: Duration = Duration::from_millis(50);
const TAKES_A_LIST_WITHIN: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
enum Ended {
    #[error("no kubelet listens on {0:?}")]
    NoKubelet(PathBuf),
    #[error("cannot listen on {0:?}")]
    Listen(PathBuf, #[source] io::Error),
    #[error("the kubelet refused the registration (it must be 1.26 or later): {}", .0.message())]
    Refused(tonic::Status),
    #[error("the kubelet did not ask for the device list within {STREAM_TIMEOUT:?}")]
    NoStream,
    #[error("the kubelet closed the device list")]
    Closed,
    #[error("the kubelet's socket was replaced")]
    Replaced,
    #[error("the pool's socket was removed")]
    Removed,
}

pub(crate) async fn keep_registered(node: Arc<Node>, pool: Arc<Served>) -> Infallible {
    let kubelet_socket = node.paths.registration();
    let mut sockets = node.sockets.subscribe();
    let (mut tried, mut trying_since) = (None, Instant::now());
    loop {
        let kubelet = identity(&kubelet_socket);
        if std::mem::replace(&mut tried, kubelet) != kubelet {
            trying_since = Instant::now();
        }
        let began = Instant::now();
        let Err(ended) = session(&node, &pool).await;
        if pool.is_registered() && began.elapsed() > LONGEST_PAUSE {
            trying_since = Instant::now();
        }
        let problem = chain(&ended);
        if pool.stream_closed(&problem) {
            tracing::info!("{} is not registered: {problem}", pool.name);
            node.report_due.notify_one();
        }
        // The kubelet binds before it listens, so a refusal just after is worth a retry at once.
        let least = if matches!(ended, Ended::NoKubelet(_)) { Duration::ZERO } else { SAME_KUBELET_PAUSE };
        let pause = (trying_since.elapsed() / 2).clamp(least, LONGEST_PAUSE);
        let new_kubelet =
            sockets.wait_for(|()| identity(&kubelet_socket).is_some_and(|now| Some(now) != tried));
        tokio::select! {
            _ = new_kubelet => {}
            () = sleep(if tried.is_some() { pause } else { LONGEST_PAUSE }) => {}
        }
    }
}

async fn session(node: &Arc<Node>, pool: &Arc<Served>) -> Result<Infallible, Ended> {
    // Connect before binding: a starting kubelet removes every socket, and only then listens.
    let kubelet_socket = node.paths.registration();
    let channel =
        pcie_agent_api::channel(&kubelet_socket).await.map_err(|_| Ended::NoKubelet(kubelet_socket))?;
    let kubelet = identity(&node.paths.registration());
    node.checkpoint.refresh();

    let endpoint = socket::fresh_name(&node.paths.device_plugins, &pool.name);
    let path = node.paths.device_plugins.join(&endpoint);
    let (streams, opened) = mpsc::channel(1);
    let plugin = Plugin { node: node.clone(), pool: pool.clone(), streams };
    let socket = Socket::serve(&path, plugin).map_err(|error| Ended::Listen(path, error))?;

    let version = "v1beta1".to_owned();
    let request =
        RegisterRequest { version, endpoint, resource_name: pool.name.clone(), options: Some(OPTIONS) };
    let refused = async {
        RegistrationClient::new(channel).register(request).await.map_err(Ended::Refused)?;
        std::future::pending().await
    };
    // The stream may open before Register has returned.
    tokio::select! {
        ended = refused => ended,
        ended = send_lists(node, pool, opened) => ended,
        ended = displaced(node, kubelet, &socket) => Err(ended),
    }
}

async fn displaced(node: &Node, kubelet: Option<Identity>, socket: &Socket) -> Ended {
    let mut sockets = node.sockets.subscribe();
    let _ =
        sockets.wait_for(|()| !socket.is_in_place() || identity(&node.paths.registration()) != kubelet).await;
    if socket.is_in_place() { Ended::Replaced } else { Ended::Removed }
}

async fn send_lists(
    node: &Node,
    pool: &Served,
    mut opened: mpsc::Receiver<ListSender>,
) -> Result<Infallible, Ended> {
    let stream = timeout(STREAM_TIMEOUT, opened.recv()).await.ok().flatten().ok_or(Ended::NoStream)?;
    drop(opened);
    let (mut checkpoints, mut agent_gone) = (node.checkpoint.subscribe(), node.agent_gone.subscribe());
    pool.stream_opened(&node.checkpoint.last());
    tracing::info!("{} is registered", pool.name);
    let (mut sent, mut patience) = (Instant::now(), TAKES_A_LIST_WITHIN);
    loop {
        // Room first, so that a slow kubelet gets the latest list and not a queue of old ones.
        let room = stream.reserve().await.map_err(|_| Ended::Closed)?;
        let checkpoint = checkpoints.borrow_and_update().clone();
        let blocked = super::cards::blocked(&pool.offer(), || node.offers(), &checkpoint);
        if let Some(list) = pool.next_list(&blocked, &checkpoint, *agent_gone.borrow_and_update()) {
            room.send(Ok(list));
            sent = Instant::now();
            node.report_due.notify_one();
        } else if pool.grace_matters() {
            node.report_due.notify_one();
        }
        let overwritten = pool.is_overwritten(&checkpoint);
        patience = if overwritten { patience } else { TAKES_A_LIST_WITHIN };
        drop(checkpoint);
        tokio::select! {
            // Ever more rarely, in case the kubelet cannot write its checkpoint.
            () = sleep_until(sent + patience), if overwritten => {
                patience *= 2;
                pool.send_list_again();
            }
            () = stream.closed() => return Err(Ended::Closed),
            () = pool.relist.notified() => {}
            _ = checkpoints.changed() => {}
            _ = agent_gone.changed() => {}
        }
    }
}
