//! Up to 1.31 the kubelet counts the pod that it admitted last as active until it admits another, so its checkpoint goes
//! on naming that pod after its deletion.

use std::collections::{HashMap, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use pcie_agent_api::{Holding, Tenant};

use crate::kubelet::pod_resources::PodResources;

/// One run of the kubelet, known by the socket that it has made.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct KubeletRun(u64, i64, i64);

impl KubeletRun {
    pub(super) fn behind(socket: &Path) -> Option<Self> {
        socket.metadata().ok().map(|file| Self(file.ino(), file.ctime(), file.ctime_nsec()))
    }
}

/// A kubelet that has just started lists no pod until it hears from the API server. So only the run that has listed a
/// pod can show that it is gone.
#[derive(Default)]
pub(super) struct DeletedPods {
    run: Option<KubeletRun>,
    /// The namespace and the name of each holder that this run has listed, by its UID.
    listed: HashMap<String, (String, String)>,
}

impl DeletedPods {
    /// `pods` is what `run` has just answered.
    pub(super) fn drop_from(&mut self, holdings: &mut Vec<Holding>, run: KubeletRun, pods: &[PodResources]) {
        if self.run.replace(run) != Some(run) {
            self.listed.clear();
        }
        let names = HashSet::<_>::from_iter(pods.iter().map(|pod| (&pod.namespace, &pod.name)));
        let tenants = || holdings.iter().filter_map(|holding| holding.tenant.as_ref());
        let uids = HashSet::<_>::from_iter(tenants().map(|tenant| &tenant.uid));
        self.listed.retain(|uid, _| uids.contains(uid));
        for Tenant { uid, namespace, pods, .. } in tenants() {
            let name = namespace.as_ref().zip(pods.first().and_then(|pod| pod.name.as_ref()));
            if let Some((namespace, name)) = name.filter(|name| names.contains(name)) {
                self.listed.entry(uid.clone()).or_insert_with(|| (namespace.clone(), name.clone()));
            }
        }
        let is_deleted = |tenant: &Tenant| {
            self.listed.get(&tenant.uid).is_some_and(|(space, name)| !names.contains(&(space, name)))
        };
        holdings.retain(|holding| !holding.tenant.as_ref().is_some_and(is_deleted));
    }
}

#[cfg(test)]
mod tests {
    use pcie_agent_api::Pod;

    use super::*;

    #[test]
    fn p3_only_the_run_that_has_listed_a_pod_can_show_it_gone() {
        let pods = vec![Pod { uid: "u".into(), name: Some("web".into()), ..Pod::default() }];
        let tenant = Tenant { uid: "u".into(), namespace: Some("default".into()), claim: None, pods };
        let web = [PodResources { name: "web".into(), namespace: "default".into(), containers: Vec::new() }];
        let mut deleted = DeletedPods::default();
        for (run, pods, holders) in
            [(1, &[][..], 1), (1, &web, 1), (2, &[], 1), (2, &web, 1), (2, &[], 0), (2, &[], 0), (2, &web, 1)]
        {
            let mut holdings = vec![Holding { tenant: Some(tenant.clone()), ..Holding::default() }];
            deleted.drop_from(&mut holdings, KubeletRun(run, 0, 0), pods);
            assert_eq!(holdings.len(), holders, "run {run}, {} pods", pods.len());
        }
    }
}
