//! The tables of `status`, `list` and `who`.

use pcie_agent_api::{Device, Holder, PoolStatus};

use crate::{Line, Table, Tone, parts};

pub fn pools(pools: &[PoolStatus]) -> Table<7> {
    let mut table = Table::new(["POOL", "DRIVER", "TOTAL", "FREE", "LEASED", "UNHEALTHY", "KUBELET"]);
    for pool in pools {
        let health = if pool.unhealthy > 0 { Tone::Bad } else { Tone::Plain };
        table.row([
            Line::from(&pool.name),
            Line::from(&pool.driver),
            pool.total.to_string().into(),
            pool.free.to_string().into(),
            pool.leased.to_string().into(),
            Line::toned(health, pool.unhealthy.to_string()),
            registration(pool),
        ]);
    }
    table
}

fn registration(pool: &PoolStatus) -> Line {
    let (tone, word) =
        if pool.registered { (Tone::Good, "registered") } else { (Tone::Warn, "not registered") };
    Line::toned(tone, word)
        .then(if pool.serve == "dra" { " (DRA)" } else { "" })
        .then(if pool.retiring { ", until its last lease ends" } else { "" })
        .then(pool.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default())
}

pub fn devices<'a>(devices: impl Iterator<Item = &'a Device>) -> Table<10> {
    let mut table = Table::new([
        "ADDRESS",
        "ID",
        "DRIVER",
        "GROUP",
        "NUMA",
        "INTERFACE",
        "POOL",
        "STATE",
        "SERIAL",
        "NAME",
    ]);
    for device in devices {
        table.row([
            Line::from(&device.address),
            Line::from(&device.id),
            Line::or_dash(device.driver.as_ref()),
            Line::or_dash(device.iommu_group),
            Line::or_dash(device.numa_node),
            Line::or_dash(Some(device.interfaces.join(","))),
            Line::or_dash(device.pool.as_ref()),
            parts::state(device),
            Line::or_dash(device.serial.as_ref()),
            Line::from(&device.name),
        ]);
    }
    table
}

pub fn holders(holders: &[Holder]) -> Table<7> {
    let mut table = Table::new(["ADDRESSES", "POOL", "HOLDER", "CONTAINER", "STATE", "SINCE", "POD UID"]);
    for holder in holders {
        // The unit's ID leads, since that is the address that the pod was told.
        let others = holder.addresses.iter().filter(|address| **address != holder.device_id);
        table.row([
            others.fold(Line::from(&holder.device_id), |line, address| line.then(",").then(address)),
            Line::or_dash(holder.resource.as_ref()),
            parts::holder(holder).into(),
            Line::or_dash(holder.container.as_ref()),
            Line::from(&holder.state),
            Line::or_dash(holder.since.as_ref()),
            Line::or_dash(holder.pod_uid.as_ref()),
        ]);
    }
    table
}
