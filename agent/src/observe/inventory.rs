//! The inventory, as a whole snapshot that shares with the last whatever has not changed.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;

use itertools::Itertools;
use pcie_agent_api::service::chain;
use pcie_vfio::{
    Address, Aliases, Driver, Function, Functions, GroupId, Kernel, LinkSettings, LinkType, Parent,
    SliceTypes, VfSettings, sysfs,
};

use super::health::busy;
use super::host_use::HostView;
use crate::model::{BootId, DriverInfo, Inventory, Port};

/// The functions to read again. Those that have come or gone, and all else, are always read.
#[derive(Debug, Default)]
pub(crate) struct ScanScope {
    pub(crate) all: bool,
    pub(crate) functions: BTreeSet<Address>,
    pub(crate) groups: BTreeSet<GroupId>,
}

impl ScanScope {
    pub(crate) fn all() -> Self {
        Self { all: true, ..Self::default() }
    }

    pub(crate) fn of(functions: impl IntoIterator<Item = Address>) -> Self {
        Self { functions: functions.into_iter().collect(), ..Self::default() }
    }

    pub(crate) fn add(&mut self, other: Self) {
        self.all |= other.all;
        self.functions.extend(other.functions);
        self.groups.extend(other.groups);
    }

    fn covers(&self, function: &Function) -> bool {
        self.all
            || self.functions.contains(&function.address)
            || function.group.is_some_and(|group| self.groups.contains(&group))
    }
}

pub(crate) struct InventoryReader {
    pub(crate) kernel: Arc<dyn Kernel>,
    aliases: Aliases,
    pub(crate) inventory: Arc<Inventory>,
}

impl InventoryReader {
    /// Scans once. What is the same as in `known` is not read again.
    pub(crate) fn new(kernel: Arc<dyn Kernel>, known: Option<Arc<Inventory>>) -> Self {
        let boot = BootId(kernel.root().boot_id().unwrap_or_else(|| "unknown".into()).into());
        let inventory = known.unwrap_or_else(|| Inventory { boot, ..Inventory::default() }.into());
        let mut reader = Self { aliases: sysfs::vfio_aliases(kernel.root()), inventory, kernel };
        reader.scan(&ScanScope::default());
        reader
    }

    /// Returns whether anything has changed.
    pub(crate) fn scan(&mut self, scope: &ScanScope) -> bool {
        let (root, last) = (self.kernel.root(), &self.inventory);
        let busy = busy(root);
        let scanned = sysfs::scan(root, &last.functions, |function| scope.covers(function), &busy);
        let is_left_out =
            |error: &&io::Error| error.kind() == io::ErrorKind::NotFound && self.kernel.is_capture();
        let error = scanned.as_ref().err().filter(|error| !is_left_out(error));
        let unreadable = error.map(|error| format!("/sys/bus/pci/devices: {}", chain(error)));
        let functions = scanned.unwrap_or_else(|_| last.functions.clone());
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for function in functions.values() {
            function.group.inspect(|group| groups.entry(*group).or_default().push(function.address));
        }
        let view = HostView::read(&*self.kernel, false);
        // Each is a call into the driver, and a host can have thousands.
        let types_are_due = scope.all
            || !scope.functions.is_empty()
            || last.slice_types.is_empty()
            || functions != last.functions;
        let slice_types = match types_are_due {
            true => self.slice_types(&functions, &busy),
            false => last.slice_types.clone(),
        };
        // A slice that has gone since it was listed would count twice: as itself, and as room for another.
        let mut slices = functions.values().filter(|it| it.readable && it.address.is_mdev());
        if unreadable.is_none() && slices.any(|it| !sysfs::is_listed(root, it.address)) {
            return self.scan(scope);
        }
        let modules = self.aliases.modules().cloned().chain([Driver::vfio_pci()]).unique();
        let variant =
            |function: &Arc<Function>| Some((function.address, self.aliases.variant(function)?.clone()));
        let inventory = Inventory {
            slice_types,
            boot: last.boot.clone(),
            machine: last.machine.clone().or_else(|| root.machine_id()),
            driver_info: self.driver_info(&view, &functions),
            uses: view.uses(&functions),
            slots: sysfs::slots(root),
            variants: functions
                .values()
                .filter(|it| !it.on_vfio() && it.slice.is_none())
                .filter_map(variant)
                .collect(),
            vfio_drivers: modules.filter_map(|it| Some((it.clone(), sysfs::loaded_as(root, &it)?))).collect(),
            vhost_net: ["dev/vhost-net", "dev/net/tun"].iter().all(|node| root.join(node).exists()),
            noiommu_mode: sysfs::noiommu_mode(root),
            vf_settings: self.vf_settings(&view, &functions),
            functions,
            groups,
            unreadable,
        };
        let changed = inventory != **last;
        if changed {
            self.inventory = Arc::new(inventory);
        }
        changed
    }

    /// NVIDIA's script has the driver off its card, so the types of a card that a worker is at stay as they were.
    fn slice_types(&self, functions: &Functions, busy: &[Address]) -> SliceTypes {
        let last = &self.inventory;
        let is_busy = |parent: &Parent| {
            let pf = parent.address().and_then(|it| functions.get(&it)?.vf).map(|vf| vf.parent);
            let card = pf.or(last.card_of(parent).address());
            card.is_some_and(|card| busy.contains(&card) && last.pf(card).is_some_and(|pf| pf.needs_script))
        };
        let mut types = last.slice_types.clone();
        types.retain(|parent, _| is_busy(parent));
        types.extend(sysfs::slice_types(self.kernel.root(), functions, is_busy));
        types
    }

    fn vf_settings(&self, view: &HostView, functions: &Functions) -> BTreeMap<Address, VfSettings> {
        let nics = functions.values().filter(|function| !view.netdevs_of(function.address).is_empty());
        let mut all = BTreeMap::new();
        for (address, pf) in
            nics.filter_map(|it| Some((it.address, it.pf.as_ref().filter(|pf| pf.count() > 0)?)))
        {
            let shown = self.kernel.vf_settings(address).unwrap_or_default().into_iter();
            all.extend(
                shown.filter_map(|(index, settings)| Some((*pf.vfs.get(usize::from(index))?, settings))),
            );
        }
        all
    }

    fn driver_info(&self, view: &HostView, functions: &Functions) -> BTreeMap<Address, DriverInfo> {
        let (root, mut driver_info) = (self.kernel.root(), BTreeMap::<_, DriverInfo>::new());
        for (address, netdevs) in view.netdevs.iter().flatten() {
            let netdevs = Vec::from_iter(netdevs.iter().filter(|netdev| !netdev.representor));
            let links = || netdevs.iter().filter_map(|netdev| view.network.as_ref().ok()?.get(&netdev.name));
            let own = driver_info.entry(*address).or_default();
            own.interfaces = netdevs.iter().map(|netdev| netdev.name.clone()).collect();
            own.altnames = links().flat_map(|link| link.altnames.clone()).collect();
            // The ports of one function appear one by one, so only a lone port's address is an identity.
            own.mac = links().next().filter(|_| netdevs.len() == 1).and_then(|link| link.permanent_mac);
            let Some(name) = own.interfaces.first() else { continue };
            own.link_type = sysfs::link_type(root, name);
            own.pkey =
                (own.link_type == Some(LinkType::Infiniband)).then(|| sysfs::pkey(root, name)).flatten();
            let is_pf = functions.get(address).is_some_and(|function| function.pf.is_some());
            let accept_ra = is_pf.then(|| sysfs::accept_ra(root, name)).flatten();
            own.port = links().next().filter(|link| link.settings.up.is_some()).map(|link| Port {
                settings: LinkSettings { accept_ra, ..link.settings.clone() },
                carrier: link.carrier,
            });
        }
        // If they cannot be read, any drive may still be probing.
        let drives =
            functions.values().filter(|it| it.class.is_nvme() && it.driver.is_some() && !it.on_vfio());
        let serials =
            sysfs::nvme_serials(root).unwrap_or_else(|_| drives.map(|it| (it.address, None)).collect());
        for (address, serial) in serials {
            let own = driver_info.entry(address).or_default();
            (own.probing, own.serial) = (serial.is_none(), serial);
        }
        for (address, rdma) in sysfs::rdma_devices(root).unwrap_or_default() {
            driver_info.entry(address).or_default().rdma = rdma;
        }
        for disk in view.disks.iter().flatten() {
            let Some(content) = sysfs::content(root, disk) else { continue };
            for address in &disk.functions {
                driver_info.entry(*address).or_default().contents.push((disk.name.clone(), content.clone()));
            }
        }
        driver_info
    }
}
