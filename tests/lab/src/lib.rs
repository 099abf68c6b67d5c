//! What the harness on the host and the tool in the guest say to each other.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Where the guest takes commands. Only the lab's own network namespace reaches it.
pub const COMMAND_PORT: u16 = 7000;

/// Where the `note` hook writes: a folder that the agent's sandbox leaves writable.
pub const HOOK_LOG: &str = "/run/pcie-agent/lab-hooks";

#[derive(Serialize, Deserialize)]
pub struct Request {
    pub argv: Vec<String>,
    pub stdin: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Reply {
    /// Absent if a signal ended the command.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// What a holder found, printed as one line once its devices are open.
#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    pub boot_id: String,
    /// Seconds since boot at which the holder started.
    pub started: f64,
    pub uid: u32,
    /// Every variable whose name starts with `PCI`.
    pub variables: BTreeMap<String, String>,
    /// The entries of `/dev/vfio`, sorted.
    pub nodes: Vec<String>,
    pub opened: Vec<String>,
    /// The `edu` devices that copied memory to themselves and back.
    pub dma: Vec<String>,
}
