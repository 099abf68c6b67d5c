//! An agent and a kubelet for the shim to talk to.

pub(crate) mod agent;
pub(crate) mod kubelet;
pub(crate) mod process;
