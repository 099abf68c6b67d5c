//! All records as one JSON file, replaced in one step.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::Path;

use pcie_agent_api::files::{Durability, read_at_most, replace};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use super::Rows;
use crate::model::{FORMAT, Records, Unreadable};

/// Ten thousand leased VFs and a full history take a fifth of this.
const MAX_BYTES: u64 = 64 << 20;

#[derive(Deserialize)]
pub(super) struct Copy<R> {
    format: u32,
    pub(super) sequence: u64,
    /// No later commit exists anywhere.
    pub(super) exact: bool,
    pub(super) records: R,
}

/// None if there is no such file.
pub(super) fn read<R: DeserializeOwned>(path: &Path) -> Option<Result<Copy<R>, Unreadable>> {
    #[derive(Deserialize)]
    struct Versioned {
        format: u32,
    }
    let damaged = |why: &dyn std::fmt::Display| Unreadable::Damaged(format!("{}: {why}", path.display()));
    let bytes = match read_at_most(path, MAX_BYTES) {
        Err(error) if error.kind() == ErrorKind::NotFound => return None,
        Err(error) => return Some(Err(damaged(&error))),
        Ok(bytes) => bytes,
    };
    let copy = serde_json::from_slice::<Copy<R>>(&bytes);
    // A newer format need have nothing else in common with this one.
    let versioned = |_| serde_json::from_slice::<Versioned>(&bytes).map_or(0, |it| it.format);
    let format = copy.as_ref().map_or_else(versioned, |copy| copy.format);
    Some(if format > FORMAT { Err(Unreadable::Newer(format)) } else { copy.map_err(|error| damaged(&error)) })
}

pub(super) fn read_rows(path: &Path) -> Option<Result<Copy<Rows>, Unreadable>> {
    Some(read(path)?.map(|copy: Copy<BTreeMap<String, Box<RawValue>>>| {
        let records = copy.records.into_iter().map(|(key, value)| (key, value.get().into())).collect();
        Copy { format: copy.format, sequence: copy.sequence, exact: copy.exact, records }
    }))
}

pub(super) fn write(path: &Path, sequence: u64, exact: bool, records: &Rows) -> io::Result<()> {
    write_as(FORMAT, path, sequence, exact, records)
}

pub(super) fn write_as(format: u32, path: &Path, sequence: u64, exact: bool, rows: &Rows) -> io::Result<()> {
    replace(path, 0o644, Durability::Synced, |file| encode(file, format, sequence, exact, rows))
}

/// The file as it would be with these records.
pub(crate) fn copy_of(mut records: Records) -> Vec<u8> {
    records.change_all();
    let rows =
        records.drain_changes().into_iter().filter_map(|(key, value)| Some((key, value?.into()))).collect();
    let mut bytes = Vec::new();
    encode(&mut bytes, FORMAT, 0, false, &rows).expect("memory takes every write");
    bytes
}

fn encode(
    mut file: &mut dyn io::Write,
    format: u32,
    sequence: u64,
    exact: bool,
    rows: &Rows,
) -> io::Result<()> {
    // The rows are JSON already, and serde would parse each again.
    write!(file, r#"{{"format":{format},"sequence":{sequence},"exact":{exact},"records":{{"#)?;
    for (index, (key, value)) in rows.iter().enumerate() {
        file.write_all(if index == 0 { b"" } else { b"," })?;
        serde_json::to_writer(&mut file, key)?;
        file.write_all(b":").and_then(|()| file.write_all(value))?;
    }
    file.write_all(b"}}")
}
