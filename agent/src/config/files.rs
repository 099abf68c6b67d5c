//! Finds and reads the main file and its drop-ins.

use std::collections::BTreeSet;
use std::fs::{Metadata, OpenOptions};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use itertools::{Itertools, chain};
use nix::fcntl::OFlag;
use nix::unistd::{getegid, geteuid};
use pcie_agent_api::files::{decode, read_open};
use serde::{Deserialize, Serialize};

use super::Error;

const MAX_BYTES: usize = 1 << 20;
const MAX_FILES: usize = 256;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Source {
    /// As errors name it.
    pub(crate) path: PathBuf,
    /// Its name in `conf.d`; none for the main file.
    pub(crate) drop_in: Option<String>,
    pub(crate) text: String,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Trust {
    /// Hooks run as root, so whoever can write the config is root.
    OnlyOurs,
    /// For files that are looked at and never acted on.
    Any,
}

pub(crate) fn read(main: &Path, trust: Trust) -> Result<Vec<Source>, Error> {
    substitute(main, trust, None)
}

/// The files, with `stand_in` in place of the one that it is for.
pub(crate) fn substitute(main: &Path, trust: Trust, stand_in: Option<Source>) -> Result<Vec<Source>, Error> {
    let home = main.parent().filter(|home| *home != Path::new("")).unwrap_or(Path::new("."));
    let folder = home.join("conf.d");
    let mut names = BTreeSet::from_iter(drop_ins(&folder)?.into_iter().map(Some).chain([None]));
    names.extend(stand_in.iter().map(|source| source.drop_in.clone()));
    if names.len() > MAX_FILES {
        return Err(too_many(&folder));
    }
    for folder in [home, &folder].into_iter().filter(|_| trust == Trust::OnlyOurs) {
        folder.metadata().map_or(Ok(()), |about| check_writers(folder, &about))?;
    }
    let (mut sources, mut bytes) = (Vec::new(), 0);
    for drop_in in names {
        let source = match stand_in.as_ref().filter(|source| source.drop_in == drop_in) {
            Some(source) => source.clone(),
            None => {
                let path = drop_in.as_ref().map_or(main.to_owned(), |name| folder.join(name));
                // A drop-in can be tried out on a machine that has no config yet.
                if drop_in.is_none() && trust == Trust::Any && !path.exists() {
                    continue;
                }
                Source { text: read_text(&path, trust)?, path, drop_in }
            }
        };
        bytes += source.text.len();
        if bytes > MAX_BYTES {
            return Err(too_large(&source.path));
        }
        sources.push(source);
    }
    Ok(sources)
}

/// The node's own files that are not as they were when these were read.
pub(crate) fn unapplied(main: &Path, in_force: &[Source]) -> Vec<PathBuf> {
    let on_disk = match read(main, Trust::Any) {
        Ok(sources) => sources,
        Err(error) => return vec![error.file],
    };
    let lacks = |all: &[Source], it: &Source| {
        all.iter().all(|own| (&own.drop_in, &own.text) != (&it.drop_in, &it.text))
    };
    let differing = chain(
        on_disk.iter().filter(|it| lacks(in_force, it)),
        in_force.iter().filter(|it| lacks(&on_disk, it)),
    );
    differing
        .filter(|it| !it.holds_policies())
        .unique_by(|it| &it.drop_in)
        .map(|it| it.path.clone())
        .collect()
}

/// Files that make up one config, wherever they lie. A folder stands for the `.toml` files in it and in its `conf.d`.
pub(crate) fn read_named(paths: &[PathBuf]) -> Result<Vec<Source>, Error> {
    let source = |path: &PathBuf| {
        let in_folder = path.parent().is_some_and(|folder| folder.ends_with("conf.d"));
        let drop_in = path.file_name().filter(|_| in_folder).map(|name| name.to_string_lossy().into_owned());
        Ok(Source { text: read_text(path, Trust::Any)?, path: path.clone(), drop_in })
    };
    let mut files = Vec::new();
    for path in paths {
        if !path.is_dir() {
            files.push(path.clone());
            continue;
        }
        for folder in [path.clone(), path.join("conf.d")] {
            files.extend(drop_ins(&folder)?.into_iter().sorted().map(|name| folder.join(name)));
        }
    }
    if let ([], [folder, ..]) = (&files[..], paths) {
        return Err(Error::of_file(
            folder,
            "it has no .toml file",
            "name the config's files, or their folder",
        ));
    }
    let once = files.iter().unique_by(|path| path.canonicalize().unwrap_or_else(|_| path.to_path_buf()));
    let sources: Vec<_> = once.take(MAX_FILES + 1).map(source).try_collect()?;
    check_limits(&sources).map(|()| sources)
}

/// None if there is no such file.
pub(crate) fn read_policies(main: &Path) -> Result<Option<Source>, Error> {
    let empty = Source::of_policies(main, String::new());
    if !empty.path.try_exists().map_err(|error| unreadable(&empty.path, &error))? {
        return Ok(None);
    }
    for folder in empty.path.ancestors().skip(1).take(2) {
        folder.metadata().map_or(Ok(()), |about| check_writers(folder, &about))?;
    }
    Ok(Some(Source { text: read_text(&empty.path, Trust::OnlyOurs)?, ..empty }))
}

/// Whether these files could be read again.
pub(super) fn check_limits(sources: &[Source]) -> Result<(), Error> {
    let bytes: usize = sources.iter().map(|source| source.text.len()).sum();
    match sources.iter().max_by_key(|source| source.text.len()) {
        Some(largest) if bytes > MAX_BYTES => Err(too_large(&largest.path)),
        Some(largest) if sources.len() > MAX_FILES => Err(too_many(&largest.path)),
        _ => Ok(()),
    }
}

fn too_many(path: &Path) -> Error {
    Error::of_file(path, format!("there are more than {MAX_FILES} files"), "merge some of them")
}

fn too_large(path: &Path) -> Error {
    Error::of_file(path, "the config is larger than 1 MiB", "match devices by ID or class, not one by one")
}

fn drop_ins(folder: &Path) -> Result<Vec<String>, Error> {
    let entries: Vec<_> = match std::fs::read_dir(folder).and_then(Iterator::collect) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        other => other.map_err(|error| unreadable(folder, &error))?,
    };
    let names = entries.iter().map(|entry| entry.file_name().to_string_lossy().into_owned());
    // Editors keep their locks and backups in hidden files.
    Ok(names.filter(|name| name.ends_with(".toml") && !name.starts_with('.')).collect())
}

fn unreadable(path: &Path, error: &io::Error) -> Error {
    let help = match error.kind() {
        io::ErrorKind::NotFound => "create it; an empty file claims nothing",
        _ => "make it a plain file that root can read",
    };
    Error::of_file(path, format!("cannot read it: {error}"), help)
}

fn read_text(path: &Path, trust: Trust) -> Result<String, Error> {
    let failed = |error| unreadable(path, &error);
    let file =
        OpenOptions::new().read(true).custom_flags(OFlag::O_NONBLOCK.bits()).open(path).map_err(failed)?;
    let about = file.metadata().map_err(failed)?;
    if !about.is_file() {
        return Err(failed(io::Error::other("it is not a plain file")));
    }
    if trust == Trust::OnlyOurs {
        check_writers(path, &about)?;
    }
    match read_open(&file, MAX_BYTES as u64) {
        Err(error) if error.kind() == io::ErrorKind::FileTooLarge => Err(too_large(path)),
        read => decode(&read.map_err(failed)?)
            .map_err(|_| Error::of_file(path, "it is not UTF-8 text", "save it as UTF-8")),
    }
}

fn check_writers(path: &Path, about: &Metadata) -> Result<(), Error> {
    // In a sticky folder nobody can replace our files, and theirs fail the check of the owner.
    let sticky = about.is_dir() && about.mode() & 0o1000 != 0;
    let other_group = about.mode() & 0o020 != 0 && (geteuid().is_root() || about.gid() != getegid().as_raw());
    let cause = if ![0, geteuid().as_raw()].contains(&about.uid()) {
        format!("it belongs to user {}, who could run hooks as root", about.uid())
    } else if !sticky && (about.mode() & 0o002 != 0 || other_group) {
        format!("others can write to it (mode {:o}), and so could run hooks as root", about.mode() & 0o777)
    } else {
        return Ok(());
    };
    Err(Error::of_file(path, cause, "run `chown root` and `chmod go-w` on it"))
}
