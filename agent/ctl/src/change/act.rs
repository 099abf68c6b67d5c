//! `cordon`, `uncordon`, `reset`, `probe` and `forget`.

use std::time::Duration;

use pcie_agent_api::{ActRequest, Action, Probe};
use pcie_term::{Line, Table, Terminal, parts};

use crate::cli::{Global, Target};
use crate::error::{Exit, Result};
use crate::source;

/// Longer than the agent's own deadlines: the kernel waits up to a minute for each function that it resets.
const LIMIT: Duration = Duration::from_secs(600);

pub(crate) fn act(global: &Global, term: &mut Terminal<'_>, action: Action, target: &Target) -> Result<Exit> {
    let (device, dry_run) = (target.device.trim().to_owned(), target.dry_run);
    let request = ActRequest { action: action.into(), device, dry_run };
    let agent = source::agent(global)?;
    term.tick("working");
    let outcome = agent.call(LIMIT, async |client| client.act(request).await)?;
    term.report(&outcome, |term| {
        term.lines(dry_run.then(|| Line::from("Dry run, so nothing has changed. It would end with:")));
        term.lines(outcome.summary.lines().map(Line::from));
        term.lines(parts::steps(&outcome.pending));
        if let Some(probe) = &outcome.probe {
            term.lines(probed(probe).lines());
        }
    });
    let waits = outcome.pending.iter().any(|step| step.waiting_for.is_some());
    Ok(if waits && !target.dry_run { Exit::Waiting } else { Exit::Done })
}

fn probed(probe: &Probe) -> Table<2> {
    let mut table = Table::headless();
    let dma = format!("{} mapped for DMA", size(probe.dma_bytes));
    table.row([format!("  IOMMU group {}", probe.iommu_group), dma]);
    for function in &probe.functions {
        let reset = if function.can_reset { "can be reset" } else { "has no reset" };
        table.row([format!("  {}", function.address), reset.into()]);
        for bar in &function.bars {
            let mapped = if bar.mapped { "mapped" } else { "not mappable" };
            table.row([format!("    BAR {}", bar.index), format!("{}, {mapped}", size(bar.size))]);
        }
    }
    table
}

fn size(bytes: u64) -> String {
    let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
    let unit = units.into_iter().find(|(shift, _)| bytes > 0 && bytes.trailing_zeros() >= *shift);
    let (shift, name) = unit.unwrap_or((0, "B"));
    format!("{} {name}", bytes >> shift)
}
