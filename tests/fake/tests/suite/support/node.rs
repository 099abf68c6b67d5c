//! One made-up node: the real agent and shim as processes, on a fake kernel, beside a stand-in kubelet.

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use pcie_agent_api::{DEFAULT_SOCKET, Empty};
use pcie_fake::{Device, FakeKernel, Kubelet, ROOT_VARIABLE, wait_until};

use super::Daemon;

pub(crate) const CONFIG: &str = "etc/pcie-agent/config.toml";
pub(crate) const STATE: &str = "var/lib/pcie-agent";
pub(crate) const FALLBACK: &str = "run/pcie-agent";

/// When dropped, it fails the test if a device in use was unbound, reset or destroyed. A test that
/// fails prints the logs and the ops.
pub(crate) struct Node {
    pub(crate) agent: Option<Daemon>,
    pub(crate) shim: Option<Daemon>,
    pub(crate) kubelet: Kubelet,
    pub(crate) kernel: FakeKernel,
    /// For the agent, from its next start.
    pub(crate) environment: Vec<(&'static str, &'static str)>,
}

impl Node {
    /// With nothing started yet.
    pub(crate) fn on(kernel: FakeKernel, config: &str) -> Self {
        kernel.serve();
        let kubelet = Kubelet::new(&kernel.path(""));
        let node = Self { agent: None, shim: None, kubelet, kernel, environment: Vec::new() };
        node.configure(config);
        node
    }

    pub(crate) fn new(devices: impl IntoIterator<Item = Device>, config: &str) -> Self {
        Self::on(FakeKernel::new(devices), config)
    }

    /// Starts the agent alone, and waits until it has done what it can.
    pub(crate) fn with_agent(mut self) -> Self {
        self.start_agent();
        self.settle();
        self
    }

    /// Starts the agent, the shim and the kubelet, and waits until every pool is listed.
    pub(crate) fn with_kubelet(self) -> Self {
        let mut node = self.with_agent();
        node.kubelet.start();
        node.start_shim();
        node.wait_listed();
        node
    }

    /// Writes the main config file, and no more.
    pub(crate) fn configure(&self, config: &str) {
        self.write(CONFIG, config, 0o644);
    }

    pub(crate) fn write(&self, path: &str, text: &str, mode: u32) {
        self.kernel.write(path, text);
        let path = self.kernel.path(path);
        std::fs::set_permissions(&path, PermissionsExt::from_mode(mode)).unwrap();
        std::fs::set_permissions(path.parent().unwrap(), PermissionsExt::from_mode(0o755)).unwrap();
    }

    pub(crate) fn socket(&self) -> PathBuf {
        self.kernel.path(DEFAULT_SOCKET)
    }

    pub(crate) fn agent_command(&self) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_fake-agent"));
        command.env(ROOT_VARIABLE, self.kernel.path("")).envs(self.environment.iter().copied());
        command.arg("--config").arg(self.kernel.path(CONFIG)).arg("--state-dir").arg(self.kernel.path(STATE));
        command.arg("--socket").arg(self.socket());
        command
    }

    pub(crate) fn spawn_agent(&mut self) {
        self.spawn_agent_as(self.agent_command());
    }

    pub(crate) fn spawn_agent_as(&mut self, mut command: Command) {
        self.kill_agent();
        let log = self.kernel.path("agent.log");
        self.kernel.revive(|| Some(self.agent.insert(Daemon::spawn(&mut command, &log)).pid()));
    }

    /// Kills the one before, and waits until the new one answers.
    pub(crate) fn start_agent(&mut self) {
        self.spawn_agent();
        wait_until("the agent to answer", || {
            assert!(!self.agent_has_ended(), "the agent has ended");
            self.call(async |agent| agent.get_status(Empty {}).await).is_ok()
        });
    }

    /// The agent reads the copy of its records, and then neither the disk nor `/run` takes a write.
    pub(crate) fn start_agent_with_no_store(&mut self) {
        self.kill_agent();
        self.kernel.remove(&format!("{STATE}/sled"));
        self.block_copies();
        self.start_agent();
    }

    /// Each file is written under this name first, so a folder there makes its writes fail.
    pub(crate) fn block_copies(&self) {
        for folder in [STATE, FALLBACK] {
            self.kernel.write(&format!("{folder}/.state.json.new/in-the-way"), "");
        }
    }

    /// These folders take writes again.
    pub(crate) fn repair_store(&self, folders: &[&str]) {
        folders.iter().for_each(|folder| self.kernel.remove(&format!("{folder}/.state.json.new")));
    }

    /// SIGKILL, for its workers too.
    pub(crate) fn kill_agent(&mut self) {
        self.kernel.revive(|| {
            self.agent = None;
            None
        });
    }

    pub(crate) fn agent_has_ended(&self) -> bool {
        self.agent.as_ref().is_none_or(Daemon::has_ended)
    }

    /// Kills the one before.
    pub(crate) fn start_shim(&mut self) {
        self.shim = None;
        let mut command = Command::new(env!("CARGO_BIN_EXE_fake-shim"));
        command.env(ROOT_VARIABLE, self.kernel.path(""));
        self.shim = Some(Daemon::spawn(&mut command, &self.kernel.path("shim.log")));
    }

    /// A power cut and a boot that starts nothing.
    pub(crate) fn power_cycle(&mut self) {
        self.kill_agent();
        self.shim = None;
        self.kubelet.stop();
        self.kernel.reboot();
        self.kernel.clear_log();
    }

    pub(crate) fn log(&self) -> String {
        self.kernel.read("agent.log").unwrap_or_default()
    }

    fn wait_listed(&self) {
        wait_until("every pool to be listed", || {
            self.status().pools.iter().all(|pool| pool.registered && self.kubelet.list(&pool.name).is_some())
        });
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        let harm = self.kernel.harm();
        if std::thread::panicking() || !harm.is_empty() {
            let status = self.call(async |agent| agent.get_status(Empty {}).await);
            eprintln!(
                "--- agent\n{}--- shim\n{}",
                self.log(),
                self.kernel.read("shim.log").unwrap_or_default()
            );
            eprintln!("--- writes\n{}\n--- status\n{status:?}", self.kernel.writes().join("\n"));
        }
        self.kill_agent();
        assert!(std::thread::panicking() || harm.is_empty(), "the kernel {}", harm.join(", and "));
    }
}
