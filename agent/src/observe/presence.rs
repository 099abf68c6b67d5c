//! Who is at a unit: which processes have it open, and which pods still run.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::io;

use pcie_vfio::{Address, Disk, Function, Handle, Kernel, Node, Root};

use super::uses::wants_netdev;
use crate::model::{Moment, NetdevPlace, Presence, Process, Uid};
use crate::plan::{Ask, Depth, Idle};

type Lazy<'a, T> = LazyCell<T, Box<dyn FnOnce() -> T + 'a>>;

/// What takes a search of all processes or all nodes: done at most once, and only if needed.
pub(super) struct Searches<'a> {
    root: &'a Root,
    pub(super) handles: Lazy<'a, io::Result<Vec<Handle>>>,
    pods: Lazy<'a, BTreeMap<Uid, Vec<u32>>>,
    chars: Lazy<'a, Vec<(Address, Node, String)>>,
    disks: Lazy<'a, Vec<Disk>>,
    interfaces: Lazy<'a, Vec<Address>>,
}

impl<'a> Searches<'a> {
    pub(super) fn new(kernel: &'a dyn Kernel) -> Self {
        let root = kernel.root();
        Self {
            root,
            handles: LazyCell::new(Box::new(|| kernel.handles())),
            pods: LazyCell::new(Box::new(|| pods(root))),
            chars: LazyCell::new(Box::new(|| root.char_devices())),
            disks: LazyCell::new(Box::new(|| root.disks(false).unwrap_or_default())),
            interfaces: LazyCell::new(Box::new(|| root.netdevs().into_keys().collect())),
        }
    }

    /// The nodes that lead to a function, each with its name.
    pub(super) fn nodes(&self, function: &Function) -> Vec<(Node, String)> {
        if function.on_vfio() || function.driver.is_none() {
            return self
                .root
                .vfio_nodes(function)
                .into_iter()
                .map(|node| (node, "VFIO node".into()))
                .collect();
        }
        let chars = self
            .chars
            .iter()
            .filter(|(address, ..)| *address == function.address)
            .map(|(_, node, name)| (*node, name.clone()));
        let disks = self.disks.iter().filter(|disk| disk.functions.contains(&function.address));
        chars.chain(disks.filter_map(|disk| Some((disk.node?, disk.name.clone())))).collect()
    }

    pub(super) fn openers(&self, nodes: &[(Node, String)]) -> Result<Vec<(Process, Node)>, &io::Error> {
        if nodes.is_empty() {
            return Ok(Vec::new());
        }
        let handles =
            self.handles.as_ref()?.iter().filter(|handle| nodes.iter().any(|(node, _)| *node == handle.node));
        let process =
            |pid| Some(Process { pid, command: self.root.command(pid)?, pod: pod_of(self.root, pid) });
        // One that has just ended has no name, and holds nothing.
        Ok(handles.filter_map(|handle| Some((process(handle.pid)?, handle.node))).collect())
    }
}

/// vfio-pci counts its opens in `enable`. So it does during an unbind that waits for the last
/// close, when the driver link is gone and the group's node is not.
pub(super) fn counts_open(root: &Root, Idle { function, count, .. }: &Idle) -> bool {
    root.enabled(function.address).is_some_and(|enabled| enabled > *count)
        && (function.on_vfio() || (function.driver.is_none() && !root.vfio_nodes(function).is_empty()))
}

pub(crate) fn answer(kernel: &dyn Kernel, asks: &[Ask], began: Moment) -> Vec<Presence> {
    let searches = Searches::new(kernel);
    asks.iter().map(|ask| presence(&searches, ask, began)).collect()
}

fn presence(searches: &Searches<'_>, ask: &Ask, began: Moment) -> Presence {
    let root = searches.root;
    let mut presence = Presence { began, ..Presence::default() };
    let functions = || ask.functions.iter().map(|idle| &*idle.function);
    // Pods first: one that ends between the two looks has closed the device by the second.
    if ask.depth == Depth::Pods {
        presence.alive = ask.pods.iter().filter(|pod| searches.pods.contains_key(pod)).cloned().collect();
    }
    presence.changed = !functions().all(|function| root.unchanged(function));
    presence.open = ask.functions.iter().any(|idle| counts_open(root, idle));
    let still_there = |process: &Process| root.command(process.pid).as_ref() == Some(&process.command);
    if presence.open
        && !ask.known.is_empty()
        && ask.known.iter().all(still_there)
        && ask.depth != Depth::Quick
    {
        presence.processes.clone_from(&ask.known);
    } else if presence.open || ask.depth != Depth::Quick || !ask.known.is_empty() {
        match searches.openers(&functions().flat_map(|function| searches.nodes(function)).collect::<Vec<_>>())
        {
            Ok(openers) => presence.processes = openers.into_iter().map(|(process, _)| process).collect(),
            Err(error) => presence.unknown = Some(error.to_string()),
        }
        presence.processes.dedup();
        presence.open |= !presence.processes.is_empty() || presence.unknown.is_some();
    }
    if ask.host_driver && functions().any(wants_netdev) && !searches.interfaces.contains(&ask.id) {
        let has_it = |pod: &&Uid| {
            searches.pods.get(*pod).into_iter().flatten().any(|pid| root.sees_netdev(*pid, ask.id))
        };
        presence.netdev =
            ask.pods.iter().find(has_it).cloned().map_or(NetdevPlace::Elsewhere, NetdevPlace::Pod);
    }
    presence
}

fn pods(root: &Root) -> BTreeMap<Uid, Vec<u32>> {
    let mut pods = BTreeMap::<_, Vec<_>>::new();
    for pid in root.pids() {
        if let Some(pod) = pod_of(root, pid) {
            pods.entry(pod).or_default().push(pid);
        }
    }
    pods
}

fn pod_of(root: &Root, pid: u32) -> Option<Uid> {
    pod_in(&root.cgroups(pid)?)
}

/// The kubelet names a pod's cgroup `pod<UID>`, or with systemd `kubepods-<class>-pod<U_I_D>.slice`.
fn pod_in(cgroups: &str) -> Option<Uid> {
    let lines = cgroups.lines().filter(|line| line.contains("kubepods"));
    lines.flat_map(|line| line.split('/')).find_map(|part| match part.split_once(".slice") {
        Some((slice, _)) => Some(Uid(slice.split_once("-pod")?.1.replace('_', "-"))),
        None => Some(Uid(part.strip_prefix("pod")?.into())),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_is_known_by_its_cgroup_under_either_driver() {
        for (cgroups, pod) in [
            (
                "0::/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod1a_2b.slice/cri-containerd-9.scope",
                Some("1a-2b"),
            ),
            ("0::/system.slice/containerd.service/kubepods-pod1a_2b.slice:cri-containerd:9", Some("1a-2b")),
            ("3:cpuset:/\n2:pids:/kubepods/besteffort/pod1a-2b/9", Some("1a-2b")),
            ("0::/kubepods.slice", None),
            ("0::/system.slice/podman.service", None),
        ] {
            assert_eq!(pod_in(cgroups), pod.map(|pod| Uid(pod.into())), "{cgroups}");
        }
    }
}
