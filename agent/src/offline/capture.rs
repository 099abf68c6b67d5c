//! A copy of a host's `/sys` and `/proc`, which has files and no kernel behind them.

use std::collections::BTreeMap;
use std::io;

use pcie_vfio::{Address, Event, Handle, Kernel, LinkUse, Network, Op, OpError, Reply, Root, VfSettings};
use serde::{Deserialize, Serialize};

/// What the host's kernel has answered that is in no file. Only `agentctl capture` saves it.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Answers {
    pub(super) network: Option<Network>,
    pub(super) vf_settings: BTreeMap<Address, BTreeMap<u16, VfSettings>>,
    pub(super) handles: Option<Result<Vec<Handle>, String>>,
}

impl Answers {
    pub(super) const FILE: &str = "capture/kernel.json";
}

pub(crate) struct Capture(pub(crate) Root);

impl Capture {
    fn answers(&self) -> io::Result<Answers> {
        match std::fs::read(self.0.join(Answers::FILE)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Answers::default()),
            bytes => Ok(serde_json::from_slice(&bytes?)?),
        }
    }
}

impl Kernel for Capture {
    fn root(&self) -> &Root {
        &self.0
    }

    fn is_capture(&self) -> bool {
        true
    }

    fn perform(&self, _: &Op) -> Result<Reply, OpError> {
        Err(OpError::new(nix::errno::Errno::EROFS as i32))
    }

    /// Of all that netlink tells, only the main table's IPv4 routes are in a file.
    fn network(&self) -> io::Result<Network> {
        if let Some(network) = self.answers()?.network {
            return Ok(network);
        }
        let routes = std::fs::read_to_string(self.0.join("proc/net/route")).unwrap_or_default();
        let mut network = Network::new();
        for line in routes.lines().skip(1) {
            let (name, used) = match line.split_whitespace().collect::<Vec<_>>()[..] {
                [name, "00000000", ..] => (name, LinkUse::DefaultRoute),
                // 169.254, with the bytes reversed.
                [name, to, ..] if !to.ends_with("FEA9") => (name, LinkUse::Route),
                _ => continue,
            };
            let link = network.entry(name.into()).or_default();
            link.used = link.used.max(Some(used));
        }
        Ok(network)
    }

    fn vf_settings(&self, pf: Address) -> io::Result<BTreeMap<u16, VfSettings>> {
        self.answers()?.vf_settings.remove(&pf).ok_or(io::ErrorKind::Unsupported.into())
    }

    fn handles(&self) -> io::Result<Vec<Handle>> {
        self.answers()?.handles.unwrap_or(Ok(Vec::new())).map_err(io::Error::other)
    }

    fn watch(&self, _: Box<dyn Fn(Event) + Send>) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
