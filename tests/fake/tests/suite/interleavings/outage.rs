//! Faults of the store. A write fails by a folder where the agent would put the file's draft.

use std::fs;
use std::path::PathBuf;

use pcie_fake::FakeKernel;

pub(super) struct Outage {
    kernel: FakeKernel,
    obstacles: Vec<PathBuf>,
}

impl Outage {
    pub(super) fn new(kernel: &FakeKernel) -> Self {
        Self { kernel: kernel.clone(), obstacles: Vec::new() }
    }

    pub(super) fn state_dir(&self) -> PathBuf {
        self.kernel.path("var/lib/pcie-agent")
    }

    pub(super) fn is_on(&self) -> bool {
        !self.obstacles.is_empty()
    }

    pub(super) fn records_are_on_disk(&self) -> bool {
        !self.is_on() && !self.kernel.path("run/pcie-agent/state.json").exists()
    }

    /// False if there is none.
    pub(super) fn lose_database(&self) -> bool {
        fs::remove_dir_all(self.state_dir().join("sled")).is_ok()
    }

    pub(super) fn begin(&mut self, places: u8) {
        let specs =
            fs::read_dir(self.kernel.path("run/cdi")).into_iter().flatten().map(|spec| spec.unwrap().path());
        let files = [
            vec![self.state_dir().join("state.json")],
            vec![self.kernel.path("run/pcie-agent/state.json")],
            specs.filter(|spec| spec.is_file()).collect(),
        ];
        for file in (0..).zip(files).filter(|(bit, _)| places >> bit & 1 == 1).flat_map(|(_, files)| files) {
            let draft = file.with_file_name(format!(".{}.new", file.file_name().unwrap().display()));
            fs::create_dir_all(&draft).unwrap();
            self.obstacles.push(draft);
        }
    }

    pub(super) fn end(&mut self) {
        self.obstacles.drain(..).for_each(|draft| drop(fs::remove_dir(draft)));
    }
}
