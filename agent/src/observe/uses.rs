//! How the host uses each function, as the chain that explains it.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use pcie_vfio::{Address, Disk, DiskUse, Function, Kernel, LinkUse, Netdev, Network};

use crate::model::{HostUse, printable};

/// Drivers that give a NIC no interface.
const WITHOUT_NETDEV: &[&str] = &["pci-stub", "uio_pci_generic", "igb_uio"];

pub(super) struct HostView {
    pub(super) netdevs: BTreeMap<Address, Vec<Netdev>>,
    pub(super) network: io::Result<Network>,
    pub(super) disks: io::Result<Vec<Disk>>,
}

impl HostView {
    pub(super) fn read(kernel: &dyn Kernel, every_namespace: bool) -> Self {
        let netdevs = kernel.root().netdevs();
        let network = if netdevs.is_empty() { Ok(Network::new()) } else { kernel.network() };
        Self { netdevs, network, disks: kernel.root().disks(every_namespace) }
    }

    pub(super) fn uses(
        &self,
        functions: &BTreeMap<Address, Arc<Function>>,
    ) -> BTreeMap<Address, Vec<HostUse>> {
        let mut all = BTreeMap::<_, Vec<_>>::new();
        for function in functions.values() {
            let uses = self.uses_of(function);
            if uses.is_empty() {
                continue;
            }
            // A VMD controller is an endpoint, and yet has disks behind it.
            for above in function
                .bridges
                .iter()
                .filter(|above| functions.get(above).is_some_and(|it| !it.class.is_bridge()))
            {
                all.entry(*above).or_default().extend(uses.clone());
            }
            all.entry(function.address).or_default().extend(uses);
        }
        all
    }

    pub(super) fn uses_of(&self, function: &Function) -> Vec<HostUse> {
        if function.on_vfio() {
            return Vec::new();
        }
        let mut uses = Vec::new();
        let netdevs = self.netdevs.get(&function.address).map_or(&[][..], Vec::as_slice);
        for netdev in netdevs {
            uses.extend(match &self.network {
                Ok(network) => netdev_use(netdev, network)
                    .map(|used| HostUse::Lasting(format!("{} {used}", printable(&netdev.name)))),
                Err(error) => Some(HostUse::Passing(format!("addresses and routes cannot be read: {error}"))),
            });
        }
        if netdevs.is_empty() && wants_netdev(function) {
            uses.push(HostUse::OutOfSight);
        }
        match &self.disks {
            Ok(disks) => uses.extend(
                disks.iter().filter(|disk| disk.functions.contains(&function.address)).filter_map(disk_use),
            ),
            Err(error) if function.driver.is_some() => {
                uses.push(HostUse::Passing(format!("mounts cannot be read: {error}")))
            }
            Err(_) => {}
        }
        if function.boot_display {
            uses.push(HostUse::Passing("screen is the boot display".into()));
        }
        uses
    }
}

pub(super) fn wants_netdev(function: &Function) -> bool {
    let on_host_driver = function
        .driver
        .as_ref()
        .is_some_and(|driver| !driver.is_vfio() && !WITHOUT_NETDEV.contains(&driver.as_str()));
    function.class.is_network() && on_host_driver
}

/// Reads on from the interface's name. A port of a bridge or of Open vSwitch may carry the
/// traffic of others with no address anywhere above it, so any upper device counts.
fn netdev_use(netdev: &Netdev, network: &Network) -> Option<String> {
    addressed(netdev, network).or_else(|| Some(format!("is in {}", printable(&netdev.uppers.first()?.name))))
}

fn addressed(netdev: &Netdev, network: &Network) -> Option<String> {
    let own = network.get(&netdev.name).and_then(|link| link.used).map(|used| match used {
        LinkUse::DefaultRoute => "has the default route".into(),
        LinkUse::Address(address) => format!("has the address {address}"),
        LinkUse::Route => "has a route".into(),
    });
    let through = |upper: &Netdev| {
        Some(format!("is in {}, which {}", printable(&upper.name), addressed(upper, network)?))
    };
    own.or_else(|| netdev.uppers.iter().find_map(through))
}

fn disk_use(disk: &Disk) -> Option<HostUse> {
    let how = match disk.used.as_ref()? {
        DiskUse::Mounted(at) => format!("is mounted at {}", printable(at)),
        DiskUse::Swap => "is swap".into(),
        DiskUse::Member(of) => format!("is a member of {of}"),
    };
    Some(HostUse::Lasting(format!("{} {how}", disk.name)))
}
