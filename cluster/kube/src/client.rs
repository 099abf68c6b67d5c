//! The connection to the API server, and its errors.

use std::time::Duration;

use kube::Client;
use kube::runtime::watcher;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::credentials::{Credentials, unusable, without_secrets};

pub(crate) const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    #[error("cannot use the kubeconfig (see --kubeconfig): {0}")]
    Kubeconfig(String),
    #[error("the API server answers {code}: {message}{}", help(*code))]
    Refused { code: u16, message: String },
    #[error("cannot reach the API server: {0}")]
    Unreachable(String),
    #[error("the cluster has no node {0:?}; pass the kubelet's name for it as --node")]
    NoNode(String),
}

fn help(code: u16) -> &'static str {
    match code {
        401 => "; renew the credentials in the kubeconfig",
        403 => "; apply packaging/kubernetes/, and see that --node is the name in the credentials",
        404 => "; apply packaging/kubernetes/, and for DRA use Kubernetes 1.34 or later",
        _ => "",
    }
}

impl Error {
    pub(crate) fn silence() -> Self {
        Self::Unreachable(format!("no answer within {REQUEST_TIMEOUT:?}"))
    }
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::Refused { code: status.code, message: status.message },
            other => Self::Unreachable(without_secrets(&other)),
        }
    }
}

impl From<watcher::Error> for Error {
    fn from(error: watcher::Error) -> Self {
        use watcher::Error::*;
        match error {
            InitialListFailed(error) | WatchStartFailed(error) | WatchFailed(error) => error.into(),
            WatchError(status) => kube::Error::Api(status).into(),
            NoResourceVersion => Self::Unreachable(error.to_string()),
        }
    }
}

pub struct Cluster {
    credentials: Credentials,
    client: watch::Sender<Option<Client>>,
}

impl Cluster {
    pub fn new(credentials: Credentials) -> Self {
        Self { credentials, client: watch::Sender::default() }
    }

    pub(crate) async fn client(&self) -> Result<Client, Error> {
        if let Some(client) = self.client.borrow().clone() {
            return Ok(client);
        }
        let client = Client::try_from(self.credentials.load().await?).map_err(|error| unusable(&error))?;
        self.client.send_replace(Some(client.clone()));
        Ok(client)
    }

    /// The next call reads the kubeconfig again, and so the certificate that the kubelet has renewed.
    pub(crate) fn disconnect(&self) {
        self.client.send_replace(None);
    }

    /// Makes one request.
    pub async fn ask<T, F>(&self, call: impl FnOnce(Client) -> F) -> Result<T, Error>
    where
        F: Future<Output = kube::Result<T>>,
    {
        let answer = timeout(REQUEST_TIMEOUT, call(self.client().await?)).await;
        let answer = answer.map_or_else(|_| Err(Error::silence()), |answer| Ok(answer?));
        if let Err(Error::Refused { code: 401, .. } | Error::Unreachable(_)) = answer {
            self.disconnect();
        }
        answer
    }
}
