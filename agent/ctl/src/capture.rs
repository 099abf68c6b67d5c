//! `capture`: an archive of the tree that `--root` reads, with what only this node could tell.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use flate2::Compression;
use flate2::write::GzEncoder;
use itertools::chain;
use pcie_agent::offline::Entry;
use pcie_term::{Output, Screen, Terminal};
use tar::{EntryType, Header};

use crate::cli::{Filter, Global};
use crate::error::{Error, Exit, Result};
use crate::source::{self, Source};
use crate::{doctor, view};

pub(crate) const DOCTOR: &str = "capture/doctor.txt";
const JOURNAL: &str = "--no-pager --quiet --output=short-iso-precise";
const MAX_LINES: usize = 20_000;
/// Our programs log under these names too.
const UNITS: [&str; 5] = ["pcie-agent", "pcie-shim", "pcie-dra", "pcie-cluster", "pcie-gate"];

pub(crate) fn run(global: &Global, term: &mut Terminal<'_>, file: &Path) -> Result<Exit> {
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    let folder = name
        .strip_suffix(".tar.gz")
        .or(name.strip_suffix(".tgz"))
        .filter(|stem| !stem.trim_matches('.').is_empty());
    let folder = folder.ok_or_else(|| {
        Error::usage(format!("{} is no name for the archive", file.display()))
            .help("write it like node1.tar.gz")
    })?;
    if file.symlink_metadata().is_ok() {
        return Err(
            Error::usage(format!("{} exists", file.display())).help("choose another name, or remove it")
        );
    }
    if global.root.is_none() && !nix::unistd::geteuid().is_root() {
        return Err(Error::refused("only root can read all that a capture needs").help("run it with sudo"));
    }
    if !file.with_file_name(".").is_dir() {
        return Err(
            Error::usage(format!("the folder of {} does not exist", file.display())).help("make it first")
        );
    }
    let host = source::host(global)?;
    for problem in host.status().problems.iter().filter(|it| ["config", "store"].contains(&it.kind.as_str()))
    {
        term.note(&format!("{}: {}", problem.summary, problem.reason));
    }
    let entries = host.capture(reports(global));
    // The error itself would name the temporary file.
    let unwritten = |error: io::Error| Error::file("write", file, &error.kind().into());
    // It is made with mode 600.
    let mut temporary = tempfile::NamedTempFile::new_in(file.with_file_name(".")).map_err(unwritten)?;
    pack(&mut temporary, Path::new(folder), &entries).map_err(unwritten)?;
    temporary.persist_noclobber(file).map_err(|error| unwritten(error.error))?;
    term.report(&serde_json::json!({ "file": file.to_string_lossy(), "folder": folder }), |term| {
        term.line(format!(
            "Saved {}. Unpack it anywhere, and give its folder {folder:?} to --root.",
            file.display()
        ));
    });
    Ok(Exit::Done)
}

fn reports(global: &Global) -> Vec<(&'static str, String)> {
    let all = Filter { pool: None, all: true };
    let mut reports = vec![
        (DOCTOR, printed(Output::Text, |term| doctor::run(global, term))),
        ("capture/status.json", printed(Output::Json, |term| view::status(global, term))),
        ("capture/devices.json", printed(Output::Json, |term| view::list(global, term, &all))),
        ("capture/versions.txt", versions(global)),
    ];
    if global.root.is_none() {
        reports.push(("capture/journal.txt", journal(own_messages(), |_| true)));
        reports.push(("capture/kernel.txt", journal(["--dmesg".into()], is_about_devices)));
    }
    reports
}

/// What a command prints on standard output, or its error.
fn printed(output: Output, command: impl FnOnce(&mut Terminal<'_>) -> Result<Exit>) -> String {
    let mut out = Vec::new();
    let ended = command(&mut Terminal::new(&mut out, &mut io::sink(), [Screen::Pipe; 2], output));
    ended.map_or_else(
        |error| serde_json::json!({ "error": error.message }).to_string(),
        |_| String::from_utf8_lossy(&out).into(),
    )
}

fn versions(global: &Global) -> String {
    let running = Source::open(global).and_then(|source| source.status()).map(|status| status.version);
    let ours = [("agentctl", Some(env!("CARGO_PKG_VERSION").to_owned())), ("pcie-agent", running.ok())];
    let all = ours.into_iter().chain(doctor::versions(global));
    all.map(|(program, version)| format!("{program}: {}\n", version.as_deref().unwrap_or("unknown")))
        .collect()
}

/// A hook runs in the agent's unit, and what it sends to syslog may hold a password.
fn own_messages() -> impl Iterator<Item = String> {
    let authors = UNITS.iter().chain(&["systemd"]).map(|name| format!("--identifier={name}"));
    chain!(UNITS.map(|name| format!("--unit={name}.service")), authors, [format!("--lines={MAX_LINES}")])
}

/// Of too many lines it keeps both ends, since the kernel tells of the IOMMU at boot.
fn journal(filter: impl IntoIterator<Item = String>, keep: fn(&str) -> bool) -> String {
    match Command::new("journalctl").args(JOURNAL.split(' ')).args(filter).stdin(Stdio::null()).output() {
        Ok(output) => {
            let [text, errors] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
            let mut lines = Vec::from_iter(text.split_inclusive('\n').filter(|line| keep(line)));
            if lines.len() > MAX_LINES {
                lines.splice(MAX_LINES / 2..lines.len() - MAX_LINES / 2, ["(lines are left out here)\n"]);
            }
            lines.concat() + &errors
        }
        Err(error) => format!("cannot run journalctl: {error}\n"),
    }
}

/// The kernel also logs its command line, in several forms, and that can hold the password of a network disk.
fn is_about_devices(line: &str) -> bool {
    const SOURCES: [&str; 8] = ["DMAR", "AMD-Vi", "arm-smmu", "iommu", "VFIO", "vfio", "nvme", "NVRM"];
    let message = line.split_once(" kernel: ").map_or("", |(_, message)| message);
    let device = message.split(' ').nth(1).unwrap_or_default().trim_end_matches(':');
    SOURCES.iter().any(|source| message.starts_with(source))
        || device.parse::<pcie_vfio::PciAddress>().is_ok()
}

/// All under one folder, so that unpacking it as root overwrites nothing of that machine.
fn pack(file: impl Write, folder: &Path, entries: &BTreeMap<PathBuf, Entry>) -> io::Result<()> {
    let mut archive = tar::Builder::new(GzEncoder::new(file, Compression::default()));
    for (path, entry) in entries {
        let (kind, mode, content) = match entry {
            Entry::Folder => (EntryType::Directory, 0o755, &[][..]),
            Entry::File(content) => (EntryType::Regular, 0o644, &content[..]),
            Entry::Link(_) => (EntryType::Symlink, 0o777, &[][..]),
        };
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_size(content.len() as u64);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
        match entry {
            Entry::Link(target) => archive.append_link(&mut header, folder.join(path), target)?,
            _ => archive.append_data(&mut header, folder.join(path), content)?,
        }
    }
    archive.into_inner()?.finish().map(drop)
}
