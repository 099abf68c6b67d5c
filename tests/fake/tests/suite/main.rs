//! The real agent, shim and agentctl on the fake kernel. `PCIE_SOAK=1` makes the long runs longer.
#![cfg(test)]

mod binding;
mod capture;
mod changes;
mod claims;
mod cleanup;
mod commands;
mod config;
mod drives;
mod dry_run;
mod files;
mod gpus;
mod grants;
mod guards;
mod health;
mod hooks;
mod interleavings;
mod leases;
mod limits;
mod liveness;
mod naming;
mod nics;
mod output;
mod policies;
mod prometheus;
mod registration;
mod released;
mod resets;
mod runtimes;
mod selectors;
mod sriov;
mod store;
mod stuck;
mod support;
mod sweep;
