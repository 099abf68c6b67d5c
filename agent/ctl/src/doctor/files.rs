//! The host's files, by their absolute paths, under a root.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use itertools::Itertools;

/// Where programs are looked for. A running process's own path is not trusted, since `doctor` runs as
/// root and anybody can name a process "kubelet".
const PROGRAM_DIRS: [&str; 5] =
    ["/usr/local/bin", "/usr/bin", "/usr/sbin", "/opt/bin", "/var/lib/rancher/rke2/bin"];

pub(super) struct Files {
    /// `None` on the live host.
    root: Option<PathBuf>,
    /// Each process's pid and the name of its program, cut to 15 bytes as the kernel does.
    processes: Vec<(u32, String)>,
}

impl Files {
    pub(super) fn new(root: Option<&Path>) -> Self {
        let mut files = Self { root: root.map(Path::to_owned), processes: Vec::new() };
        let pids = files.names("/proc").into_iter().filter_map(|name| name.parse().ok());
        files.processes =
            pids.filter_map(|pid| Some((pid, files.read(&format!("/proc/{pid}/comm"))?))).collect();
        files
    }

    fn path(&self, path: &str) -> PathBuf {
        self.root.as_deref().unwrap_or(Path::new("/")).join(path.trim_start_matches('/'))
    }

    pub(super) fn exists(&self, path: &str) -> bool {
        self.path(path).symlink_metadata().is_ok()
    }

    pub(super) fn link(&self, path: &str) -> Option<PathBuf> {
        self.path(path).read_link().ok()
    }

    pub(super) fn modified(&self, path: &str) -> Option<std::time::SystemTime> {
        self.path(path).metadata().and_then(|file| file.modified()).ok()
    }

    /// Trimmed.
    pub(super) fn read(&self, path: &str) -> Option<String> {
        fs::read(self.path(path)).ok().map(|bytes| String::from_utf8_lossy(&bytes).trim().to_owned())
    }

    /// Whether a module's parameter is on.
    pub(super) fn is_on(&self, module: &str, parameter: &str) -> bool {
        self.read(&format!("/sys/module/{module}/parameters/{parameter}"))
            .is_some_and(|it| it == "Y" || it == "1")
    }

    /// Sorted.
    pub(super) fn names(&self, dir: &str) -> Vec<String> {
        names_in(&self.path(dir))
    }

    pub(super) fn pid_of(&self, program: &str) -> Option<u32> {
        let cut = program.get(..15).unwrap_or(program);
        self.processes.iter().filter(|(_, name)| name == cut).map(|(pid, _)| *pid).min()
    }

    pub(super) fn version_of(&self, program: &str) -> Option<Version> {
        version(&self.version_text(program)?)
    }

    /// Asks a program. Nothing in a captured tree is run.
    pub(super) fn version_text(&self, program: &str) -> Option<String> {
        let mut paths = PROGRAM_DIRS.iter().map(|dir| Path::new(dir).join(program));
        let path = paths.find(|path| self.root.is_none() && path.is_file())?;
        let output = Command::new(path).arg("--version").stdin(Stdio::null()).output().ok()?;
        String::from_utf8_lossy(&output.stdout).lines().find(|line| version(line).is_some()).map(String::from)
    }
}

/// Sorted. The path is taken as it is, under no root.
pub(super) fn names_in(dir: &Path) -> Vec<String> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).sorted().collect()
}

pub(super) type Version = (u32, u32);

/// The first MAJOR.MINOR in text such as "Kubernetes v1.34.3" or "6.12.9-amd64".
pub(super) fn version(text: &str) -> Option<Version> {
    text.split_whitespace().find_map(|word| {
        let (major, rest) = word.trim_start_matches('v').split_once('.')?;
        Some((major.parse().ok()?, rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()?))
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::version;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_version_is_found_in_what_programs_print(
            before in "(Kubernetes |containerd github.com/containerd/containerd/v2 |k3s version )?v?",
            (major, minor) in (0..99u32, 0..999u32),
            after in "(\\.[0-9]+)?([-+~][a-z0-9.]+)?( go1\\.22)?",
        ) {
            prop_assert_eq!(version(&format!("{before}{major}.{minor}{after}")), Some((major, minor)));
        }
    }
}
