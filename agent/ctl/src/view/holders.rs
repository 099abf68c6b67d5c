//! `who` and `history`.

use std::time::Duration;

use pcie_term::{Line, Table, Terminal, Tone, parts, tables};

use crate::cli::Global;
use crate::error::{Error, Exit, Result};
use crate::source::Source;

pub(crate) fn who(global: &Global, term: &mut Terminal<'_>, subject: &str) -> Result<Exit> {
    let holders = Source::open(global).map_err(offer_saved_state)?.holders(subject)?;
    term.report(&holders, |term| {
        if holders.is_empty() {
            return term.line(nothing("No holder", subject));
        }
        term.lines(tables::holders(&holders).lines());
    });
    Ok(Exit::Done)
}

pub(crate) fn history(global: &Global, term: &mut Terminal<'_>, subject: &str) -> Result<Exit> {
    let tenures = Source::open(global).map_err(offer_saved_state)?.history(subject)?;
    term.report(&tenures, |term| {
        if tenures.is_empty() {
            return term.line(nothing("No history", subject));
        }
        let mut table =
            Table::new(["FROM", "UNTIL", "DEVICE", "POOL", "HOLDER", "CONTAINER", "STEPS", "POD UID"]);
        for tenure in &tenures {
            let holder = tenure.holder.clone().unwrap_or_default();
            table.row([
                Line::or_dash(holder.since.as_ref()),
                tenure.until.as_deref().unwrap_or("now").into(),
                Line::from(&holder.device_id),
                Line::or_dash(holder.resource.as_ref()),
                parts::holder(&holder).into(),
                Line::or_dash(holder.container.as_ref()),
                Line::or_dash(Some(tenure.steps.join(","))),
                Line::or_dash(holder.pod_uid.as_ref()),
            ]);
        }
        term.lines(table.lines());
        for (tenure, holder) in tenures.iter().filter_map(|tenure| Some((tenure, tenure.holder.as_ref()?))) {
            let about = format!("{}, in the row from {}: ", holder.device_id, holder.since());
            term.lines(tenure.erase.iter().map(|erase| {
                let (time, by) =
                    (Duration::from_secs(erase.seconds), erase.method.as_ref().map(|it| format!(" by {it}")));
                let result = if erase.succeeded { "succeeded" } else { "failed" };
                let text = format!(
                    "the erase{} {result} after {}",
                    by.unwrap_or_default(),
                    humantime::format_duration(time)
                );
                Line::toned(Tone::Dim, &about).then(text)
            }));
            term.lines(tenure.failure.iter().map(|why| Line::toned(Tone::Bad, &about).then(why)));
        }
    });
    Ok(Exit::Done)
}

fn nothing(what: &str, subject: &str) -> String {
    if subject.is_empty() { format!("{what}.") } else { format!("{what} for {subject}.") }
}

/// Leases may have ended or begun since the agent stopped, so its saved state is shown only on request.
fn offer_saved_state(error: Error) -> Error {
    match error.exit {
        Exit::NoAgent => {
            error.help("start it with `systemctl start pcie-agent`, or add `--root /` for what it last saved")
        }
        _ => error,
    }
}
