//! `list`.

use pcie_agent_api::Device;

use super::parts;
use crate::cli::{Filter, Global};
use crate::error::{Error, Exit, Result};
use crate::source::{self, Source};
use crate::term::{Line, Table, Terminal, closest};

pub(crate) fn list(global: &Global, term: &mut Terminal<'_>, filter: &Filter) -> Result<Exit> {
    let source = Source::any_noted(global, term)?;
    let mut devices = source.devices("")?;
    if let Some(pool) = &filter.pool {
        require_pool(&source, pool)?;
        devices.retain(|device| device.pool.as_ref() == Some(pool));
    }
    source::name(global, &mut devices);
    term.report(&devices, |term| {
        if devices.is_empty() {
            return term.note("no devices");
        }
        let shown = devices.iter().filter(|it| filter.all || !parts::is_bridge(it) || it.state != "host");
        term.lines(table(shown).lines());
    });
    Ok(Exit::Done)
}

fn require_pool(source: &Source, name: &str) -> Result<()> {
    let pools = source.status()?.pools;
    if pools.iter().any(|pool| pool.name == name) {
        return Ok(());
    }
    let help = match closest(name, pools.iter().map(|pool| pool.name.as_str())) {
        Some(pool) => format!("did you mean {pool}?"),
        None => "`agentctl status` shows the pools".to_owned(),
    };
    Err(Error::usage(format!("there is no pool {name:?}")).help(help))
}

fn table<'a>(devices: impl Iterator<Item = &'a Device>) -> Table<9> {
    let mut table =
        Table::new(["ADDRESS", "ID", "DRIVER", "GROUP", "NUMA", "INTERFACE", "POOL", "STATE", "NAME"]);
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
            Line::from(&device.name),
        ]);
    }
    table
}
