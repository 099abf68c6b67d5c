//! Whose name a program gives to the API server.

use std::path::{Path, PathBuf};

use kube::Config;
use kube::client::AuthError;
use kube::config::{KubeConfigOptions, Kubeconfig, KubeconfigError};
use pcie_agent_api::service::chain;

use crate::Error;

/// Where kubeadm, k3s and RKE2 put the kubelet's kubeconfig. OpenShift has it in the kubelet's own folder.
const KUBELET_KUBECONFIGS: [&str; 3] = [
    "/etc/kubernetes/kubelet.conf",
    "/var/lib/rancher/k3s/agent/kubelet.kubeconfig",
    "/var/lib/rancher/rke2/agent/kubelet.kubeconfig",
];

/// They are looked for anew at each connection: a node that is joining its cluster has none yet.
pub enum Credentials {
    /// The first of these kubeconfigs that exists.
    FirstOf(Vec<PathBuf>),
    /// What kubectl would use, and else the first of these.
    AsKubectlOr(Vec<PathBuf>),
    /// What kubectl's flags of these names mean.
    Flags { kubeconfig: Option<PathBuf>, context: Option<String> },
}

impl Credentials {
    pub fn kubelet_files(kubelet_root: &Path) -> impl Iterator<Item = PathBuf> {
        KUBELET_KUBECONFIGS.iter().map(PathBuf::from).chain([kubelet_root.join("kubeconfig")])
    }

    pub(crate) async fn load(&self) -> Result<Config, Error> {
        let loaded = match self {
            Self::FirstOf(files) => read(first(files)?, None).await,
            Self::AsKubectlOr(files) => match Config::infer().await {
                Ok(config) => Ok(config),
                Err(error) if std::env::var_os("KUBECONFIG").is_some() => return Err(unusable(&error)),
                Err(_) => read(first(files)?, None).await,
            },
            Self::Flags { kubeconfig: Some(path), context } => read(path, context.clone()).await,
            Self::Flags { context: None, .. } => return Config::infer().await.map_err(|it| unusable(&it)),
            Self::Flags { context, .. } => Config::from_kubeconfig(&options(context.clone())).await,
        };
        loaded.map_err(|error| unusable(&error))
    }
}

pub(crate) fn unusable(error: &(dyn std::error::Error + 'static)) -> Error {
    Error::Kubeconfig(without_secrets(error))
}

/// kube's own words quote a kubeconfig's lines, and a credential helper's arguments and output. Ours go to the
/// journal, and from there into captures.
pub(crate) fn without_secrets(error: &(dyn std::error::Error + 'static)) -> String {
    let mut causes = std::iter::successors(Some(error), |error| error.source());
    let own = causes.find_map(|cause| match (cause.downcast_ref(), cause.downcast_ref()) {
        (Some(KubeconfigError::Parse(error)), _) => Some(match error.location() {
            Some(at) => format!("it is malformed at line {}, column {}", at.line(), at.column()),
            None => "it is malformed".to_owned(),
        }),
        (_, Some(AuthError::AuthExecRun { out, .. })) => {
            Some(format!("the credential helper has failed with {}; run it by hand to see why", out.status))
        }
        (_, Some(AuthError::AuthExecParse(_) | AuthError::AuthExec(_))) => {
            Some("the credential helper gives no credentials; run it by hand to see why".to_owned())
        }
        _ => None,
    });
    own.unwrap_or_else(|| chain(error))
}

fn first(files: &[PathBuf]) -> Result<&Path, Error> {
    let found = files.iter().find(|file| file.exists());
    found.map(PathBuf::as_path).ok_or_else(|| Error::Kubeconfig(format!("there is none at {files:?}")))
}

fn options(context: Option<String>) -> KubeConfigOptions {
    KubeConfigOptions { context, ..KubeConfigOptions::default() }
}

async fn read(path: &Path, context: Option<String>) -> Result<Config, KubeconfigError> {
    Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &options(context)).await
}

/// The node's name as the kubelet makes it, from a flag or the host's name.
pub fn node_name(given: Option<String>) -> nix::Result<String> {
    let name = given.map_or_else(|| Ok(nix::unistd::gethostname()?.to_string_lossy().into_owned()), Ok);
    name.map(|name| name.trim().to_lowercase())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Cluster;

    #[tokio::test]
    async fn no_error_quotes_a_token() {
        let helper = |script| {
            format!(
                "{{exec: {{apiVersion: client.authentication.k8s.io/v1, command: /bin/sh, args: [-c, {script:?}]}}}}"
            )
        };
        let file = tempfile::NamedTempFile::new().unwrap();
        for (user, why) in [
            ("\n    token: s3cret\n   username: me".to_owned(), "malformed at line 8"),
            (helper("echo s3cret; exit 7"), "failed with exit status: 7"),
            (helper("echo '[s3cret'"), "gives no credentials"),
        ] {
            let config = format!(
                "current-context: c\nclusters: [{{name: c, cluster: {{server: 'http://127.0.0.1:1'}}}}]\n\
                 contexts: [{{name: c, context: {{cluster: c, user: u}}}}]\nusers:\n- name: u\n  user: {user}\n"
            );
            std::fs::write(&file, config).unwrap();
            let cluster = Cluster::new(Credentials::FirstOf(vec![file.path().into()]));
            let error = cluster.client().await.err().unwrap().to_string();
            assert!(error.contains(why) && !error.contains("s3cret"), "{error}");
        }
    }

    #[tokio::test]
    async fn the_first_kubeconfig_that_exists_is_used_and_none_is_an_error_that_names_the_places() {
        let folder = tempfile::tempdir().unwrap();
        let files = ["one", "two"].map(|name| folder.path().join(name));
        let credentials = Credentials::FirstOf(files.to_vec());
        assert!(credentials.load().await.unwrap_err().to_string().contains("two"));
        for (file, port) in files.iter().zip([1, 2]).rev() {
            let config = serde_json::json!({
                "current-context": "c",
                "clusters": [{"name": "c", "cluster": {"server": format!("http://127.0.0.1:{port}")}}],
                "contexts": [{"name": "c", "context": {"cluster": "c"}}],
            });
            std::fs::write(file, config.to_string()).unwrap();
            assert_eq!(credentials.load().await.unwrap().cluster_url.port_u16(), Some(port));
        }
    }
}
