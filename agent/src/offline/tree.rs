//! A copy in memory of chosen files, folders and links under a root.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use itertools::Itertools;
use pcie_agent_api::files::read_at_most;

/// `modules.alias` is the largest that is read, at about 2 MiB.
const MAX_BYTES: u64 = 16 << 20;

#[derive(Debug, Clone, PartialEq)]
pub enum Entry {
    Folder,
    File(Vec<u8>),
    /// Always relative.
    Link(PathBuf),
}

/// No path in it leads through a link.
pub(super) struct Tree {
    /// Without links.
    root: PathBuf,
    pub(super) entries: BTreeMap<PathBuf, Entry>,
}

impl Tree {
    pub(super) fn new(root: &Path) -> Self {
        Self { root: root.canonicalize().unwrap_or(root.to_owned()), entries: BTreeMap::new() }
    }

    fn find(&self, pattern: &str) -> Vec<PathBuf> {
        let pattern = Path::new(&glob::Pattern::escape(&self.root.to_string_lossy())).join(pattern);
        glob::glob(&pattern.to_string_lossy())
            .expect("the patterns are the program's own")
            .flatten()
            .collect()
    }

    /// Where in the tree a path of the host belongs.
    fn place(&self, path: &Path) -> Option<PathBuf> {
        let real = path.parent()?.canonicalize().ok()?.join(path.file_name()?);
        Some(real.strip_prefix(&self.root).ok()?.to_owned())
    }

    /// That they exist, and where links lead. No file is opened.
    pub(super) fn note(&mut self, pattern: &str) {
        self.find(pattern).iter().for_each(|path| self.note_path(path).unwrap_or_default());
    }

    fn note_path(&mut self, path: &Path) -> Option<()> {
        let place = self.place(path)?;
        let entry = match path.read_link() {
            // Such as the name of a namespace.
            Ok(written) if written.is_relative() && (!path.exists() || place.starts_with("proc")) => {
                Entry::Link(written)
            }
            Ok(written) => {
                let real = path.canonicalize().ok()?;
                self.note_path(&real)?;
                let up = place.iter().skip(1).map(|_| Component::ParentDir);
                let from_root =
                    PathBuf::from_iter(up.chain(real.strip_prefix(&self.root).ok()?.components()));
                // The text of a link in sysfs is read for the devices along it, so it stays as it is.
                Entry::Link(if written.is_relative() && place.starts_with("sys") {
                    written
                } else {
                    from_root
                })
            }
            Err(_) if path.is_dir() => Entry::Folder,
            Err(_) => Entry::File(Vec::new()),
        };
        self.entries.entry(place).or_insert(entry);
        Some(())
    }

    /// A file that cannot be read is left out, as drivers give an error for what they do not have.
    pub(super) fn copy(&mut self, pattern: &str) {
        for path in self.find(pattern) {
            self.entries.extend(self.place(&path).zip(read_at_most(&path, MAX_BYTES).ok().map(Entry::File)));
        }
    }

    /// Copies text files to the paths by which they were found, with what `keep` leaves of each line.
    pub(super) fn copy_lines(&mut self, pattern: &str, keep: fn(&str) -> Option<String>) {
        for path in self.find(pattern) {
            if let (Ok(place), Ok(bytes)) = (path.strip_prefix(&self.root), read_at_most(&path, MAX_BYTES)) {
                self.write(place, String::from_utf8_lossy(&bytes).lines().filter_map(keep).join("\n"));
            }
        }
    }

    pub(super) fn write(&mut self, place: impl AsRef<Path>, content: impl Into<Vec<u8>>) {
        self.entries.insert(place.as_ref().to_owned(), Entry::File(content.into()));
    }

    /// Writes a file into a folder that is named by a path with links in it.
    pub(super) fn write_through_links(&mut self, path: &str, content: Vec<u8>) {
        self.entries.extend(self.place(&self.root.join(path)).map(|place| (place, Entry::File(content))));
    }
}
