//! The last and deepest look before a write.

use pcie_vfio::{Address, Kernel};

use super::presence::{Searches, counts_open};
use super::uses::HostView;
use crate::model::{HostUse, list, printable};
use crate::plan::{Fault, Order, Work};

/// Whether the order's functions are still as the plan saw them, and unused. Returns their disks,
/// of which only an exclusive open can tell whether something in the kernel has them.
pub(crate) fn recheck(kernel: &dyn Kernel, order: &Order) -> Result<Vec<(Address, String)>, Fault> {
    let (root, searches) = (kernel.root(), Searches::new(kernel));
    let view = std::cell::LazyCell::new(|| HostView::read(kernel, true));
    let foreign = std::cell::LazyCell::new(|| kernel.foreign_uppers());
    let mut disks = Vec::new();
    for idle in &order.idle {
        let (function, address) = (&idle.function, idle.function.address);
        let in_use = |how, lasting| Err(Fault::InUse { address, how, lasting });
        if !root.unchanged(function) {
            return Err(Fault::Outdated);
        }
        let open = counts_open(root, idle);
        // A reset follows a search that has just been made.
        if !open && (idle.forced || matches!(order.work, Work::Reset(_))) {
            continue;
        }
        if function.driver.is_some() && !function.on_vfio() {
            if let Some(used) = view.uses_of(function).first() {
                return in_use(used.to_string(), matches!(used, HostUse::Lasting(_)));
            }
            let mut netdevs = view.netdevs.get(&address).into_iter().flatten();
            if let Some((netdev, upper)) =
                netdevs.find_map(|netdev| Some((netdev, foreign.get(&netdev.name)?)))
            {
                let (name, upper) = (printable(&netdev.name), printable(upper));
                return in_use(
                    format!("{name} carries {upper}, which is in another network namespace"),
                    true,
                );
            }
            let own = view.disks.iter().flatten().filter(|disk| disk.functions.contains(&address));
            disks.extend(own.map(|disk| (address, disk.name.clone())));
        }
        let nodes = searches.nodes(function);
        match searches.openers(&nodes).as_deref() {
            Err(error) => return in_use(format!("users are not known: {error}"), false),
            Ok([]) if open => return in_use("device is open or mapped in some process".into(), false),
            Ok([]) => {}
            Ok(openers @ [(_, node), ..]) => {
                let name = nodes.iter().find(|(own, _)| own == node).map_or("", |(_, name)| name);
                let processes = openers.iter().filter(|(_, other)| other == node).map(|(process, _)| process);
                return in_use(
                    format!("{name} is open in {}", list(processes)),
                    disks.iter().any(|(at, _)| *at == address),
                );
            }
        }
    }
    Ok(disks)
}
