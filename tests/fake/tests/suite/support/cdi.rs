//! CDI specs, read as a container runtime reads them.

use std::collections::BTreeMap;

use pcie_fake::FakeKernel;
use serde_json::Value;

/// By file name.
pub(crate) fn specs(kernel: &FakeKernel) -> BTreeMap<String, Value> {
    let entries = std::fs::read_dir(kernel.path("run/cdi")).into_iter().flatten().flatten();
    let spec = |entry: std::fs::DirEntry| {
        let name = entry.file_name().into_string().ok().filter(|name| name.ends_with(".json"))?;
        Some((name, serde_json::from_slice(&std::fs::read(entry.path()).ok()?).unwrap()))
    };
    entries.filter_map(spec).collect()
}

/// The edits of the spec, then of the device. A runtime refuses a name that is defined twice.
pub(crate) fn resolve(kernel: &FakeKernel, name: &str) -> [Value; 2] {
    let (kind, device) = name.split_once('=').unwrap();
    let specs = specs(kernel);
    let mut found = specs.values().filter(|spec| spec["kind"] == kind).flat_map(|spec| {
        let named = spec["devices"].as_array().unwrap().iter().filter(|entry| entry["name"] == device);
        named.map(|entry| [spec["containerEdits"].clone(), entry["containerEdits"].clone()])
    });
    let edits = found.next().unwrap_or_else(|| panic!("no CDI spec has {name}"));
    assert!(found.next().is_none(), "{name} is defined twice");
    edits
}
