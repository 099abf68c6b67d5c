//! `agentctl capture`, and reading what it has saved.

use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use super::Node;

pub(crate) struct Capture(TempDir);

fn offline(root: &Path, line: &str) -> String {
    let (mut out, root) = (Vec::new(), root.to_str().unwrap().trim_end_matches('/'));
    let args = ["agentctl", "--root", root].into_iter().chain(line.split(' '));
    assert_eq!(agentctl::run(args, &mut out, &mut std::io::stderr()), 0);
    String::from_utf8(out).unwrap().replace(root, "")
}

impl Capture {
    pub(crate) fn of(node: &Node) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let archive = folder.path().join("node.tar.gz");
        node.ctl(&format!("capture {}", archive.display())).exits(0);
        assert!(
            Command::new("tar")
                .arg("-xf")
                .arg(archive)
                .arg("-C")
                .arg(folder.path())
                .status()
                .unwrap()
                .success()
        );
        Self(folder)
    }

    pub(crate) fn ctl(&self, line: &str) -> String {
        offline(&self.0.path().join("node"), line)
    }

    /// The files that have this text.
    pub(crate) fn grep(&self, text: &str) -> Vec<String> {
        let found =
            Command::new("grep").args(["-rlF", text]).current_dir(self.0.path().join("node")).output();
        String::from_utf8(found.unwrap().stdout).unwrap().lines().map(String::from).collect()
    }

    /// Asserts that the commands print the same for it as for the node's own tree.
    #[track_caller]
    pub(crate) fn assert_reads_as(&self, node: &Node) {
        for line in ["list -o json", "plan", "history"] {
            assert_eq!(self.ctl(line), offline(&node.kernel.path(""), line), "{line}");
        }
    }
}
