//! The files that the agent reads. It reads them at any moment, so each changes in one step.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

pub(super) struct Tree {
    root: PathBuf,
    buried: u64,
}

impl Tree {
    pub(super) fn new(root: &Path) -> Self {
        Self { root: root.to_owned(), buried: 0 }
    }

    pub(super) fn path(&self, path: &str) -> PathBuf {
        self.root.join(path)
    }

    pub(super) fn folder(&self, path: &str) {
        self.make(path, |path| fs::create_dir_all(path));
    }

    /// For a file that nothing leads a reader to yet.
    pub(super) fn create(&self, path: &str, content: impl AsRef<[u8]>) {
        self.make(path, |path| fs::write(path, &content));
    }

    pub(super) fn replace(&self, path: &str, content: impl AsRef<[u8]>) {
        self.create(".next", content);
        self.make(path, |path| fs::rename(self.path(".next"), path));
    }

    /// A relative link, as sysfs makes them.
    pub(super) fn link(&self, path: &str, target: &str) {
        let shared = path.split('/').zip(target.split('/')).take_while(|(ours, theirs)| ours == theirs);
        let shared = shared.count().min(target.matches('/').count());
        let down: Vec<_> = target.split('/').skip(shared).collect();
        let relative = "../".repeat(path.matches('/').count() - shared) + &down.join("/");
        self.make(path, |path| symlink(&relative, path));
    }

    pub(super) fn remove(&self, path: &str) {
        let path = self.path(path);
        let removed = fs::remove_file(&path).or_else(|error| match error.kind() {
            ErrorKind::NotFound => Ok(()),
            _ => fs::remove_dir_all(&path),
        });
        removed.unwrap_or_else(|error| panic!("cannot remove {}: {error}", path.display()));
    }

    /// Removes a link but keeps its inode, whose number a disk file system would give out again.
    pub(super) fn bury(&mut self, path: &str) {
        self.buried += 1;
        self.make(&format!(".buried/{}", self.buried), |grave| fs::rename(self.path(path), grave));
    }

    fn make(&self, path: &str, make: impl Fn(&Path) -> io::Result<()>) {
        let path = self.path(path);
        let made = make(&path).or_else(|_| {
            fs::create_dir_all(path.parent().unwrap_or(&self.root))?;
            make(&path)
        });
        made.unwrap_or_else(|error| panic!("cannot make {}: {error}", path.display()));
    }
}
