//! `bench [SECTION...]`: the release binaries beside a null plugin, on a made-up host.
//!
//! Prints one Markdown table. `docs/performance.md` has the method.

mod allocate;
mod footprint;
mod leases;
mod meter;
mod notice;
mod rig;
mod sandbox;
mod scale;
mod start;
mod table;
mod uevents;

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};

use crate::sandbox::Sandbox;
use crate::table::Table;

type Section = fn(&Sandbox, &mut Table) -> Result<()>;

const SECTIONS: [(&str, Section); 10] = [
    ("allocate", allocate::quiet_and_busy),
    ("prestart", leases::prestart),
    ("start", start::first_list),
    ("register", start::new_kubelet),
    ("uevent", uevents::changed_list),
    ("scale", scale::tenfold),
    ("notice", notice::dead_and_ended),
    ("agentctl", leases::agentctl),
    ("idle", footprint::idle),
    ("cycles", footprint::cycles),
];

fn main() -> Result<()> {
    let chosen: Vec<_> = std::env::args().skip(1).collect();
    if let Some(unknown) = chosen.iter().find(|name| SECTIONS.iter().all(|(known, _)| known != name)) {
        bail!("there is no section {unknown:?}, only {}", SECTIONS.map(|(name, _)| name).join(", "));
    }
    let programs = PathBuf::from(std::env::current_exe()?.parent().context("a folder")?);
    let Some(sandbox) = Sandbox::inside(&programs)? else {
        ensure!(!cfg!(debug_assertions), "figures come from a release build: run `make bench`");
        return sandbox::enter(&programs, &chosen);
    };
    let mut table = Table::begin()?;
    for (name, section) in SECTIONS {
        if chosen.is_empty() || chosen.iter().any(|chosen| chosen == name) {
            section(&sandbox, &mut table).with_context(|| format!("in the section {name}"))?;
        }
    }
    table.end();
    Ok(())
}
