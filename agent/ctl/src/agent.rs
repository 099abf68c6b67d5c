//! Blocking calls to the running agent.

use std::io;
use std::path::Path;
use std::time::Duration;

use pcie_agent_api::service::chain;
use pcie_agent_api::{Client, Empty};
use tokio::runtime::Runtime;
use tonic::{Response, Status, Streaming};

use crate::error::{Error, Exit, Result};

/// For a call that makes the agent read the host, or write to its store.
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);
/// Its status waits for no device and no write, so an agent that takes this long over it is hung.
pub(crate) const HUNG: Duration = Duration::from_secs(10);

type Reply<T> = std::result::Result<Response<T>, Status>;

pub(crate) struct Agent {
    client: Client,
    runtime: Runtime,
}

pub(crate) enum Next<T> {
    Message(T),
    Silence,
    End,
}

impl Agent {
    pub(crate) fn connect(socket: &Path) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|error| Error::new(Exit::Failed, format!("cannot start: {error}")))?;
        let client =
            runtime.block_on(pcie_agent_api::connect(socket)).map_err(|why| unreachable(socket, &why))?;
        Ok(Self { client, runtime })
    }

    /// The kernel accepts a connection for an agent that hangs, so only an answer shows that it is there.
    pub(crate) fn answering(self, within: Duration) -> Result<Self> {
        self.call(within.clamp(Duration::from_secs(3), HUNG), async |it| it.get_status(Empty {}).await)?;
        Ok(self)
    }

    pub(crate) fn ask<T>(&self, call: impl AsyncFnOnce(&mut Client) -> Reply<T>) -> Result<T> {
        self.call(PATIENCE, call)
    }

    pub(crate) fn call<T>(
        &self,
        limit: Duration,
        call: impl AsyncFnOnce(&mut Client) -> Reply<T>,
    ) -> Result<T> {
        let mut client = self.client.clone();
        let reply = self.runtime.block_on(async { tokio::time::timeout(limit, call(&mut client)).await });
        Ok(reply.map_err(|_| silent(limit))??.into_inner())
    }

    pub(crate) fn next<T>(&self, stream: &mut Streaming<T>, limit: Duration) -> Result<Next<T>> {
        match self.runtime.block_on(async { tokio::time::timeout(limit, stream.message()).await }) {
            Ok(message) => Ok(message?.map_or(Next::End, Next::Message)),
            Err(_) => Ok(Next::Silence),
        }
    }
}

pub(crate) fn silent(limit: Duration) -> Error {
    Error::new(Exit::NoAgent, format!("the agent did not answer within {} s", limit.as_secs()))
        .help("see `journalctl -u pcie-agent`; restarting it disturbs no pod")
}

fn unreachable(socket: &Path, error: &(dyn std::error::Error + 'static)) -> Error {
    let cause = std::iter::successors(Some(error), |error| error.source())
        .find_map(|error| error.downcast_ref::<io::Error>());
    let socket = socket.display();
    match cause {
        Some(cause) if cause.kind() == io::ErrorKind::PermissionDenied => {
            Error::refused(format!("you may not connect to {socket}"))
                .help("run it as root; members of the group pcie-agent may read")
        }
        _ => {
            let cause = cause.map_or_else(|| chain(error), ToString::to_string);
            Error::new(Exit::NoAgent, format!("no agent answers on {socket}: {cause}"))
                .help("start it with `systemctl start pcie-agent`")
        }
    }
}
