//! The harness. Start from [`Node`].

mod ask;
mod capture;
pub(crate) mod cdi;
mod node;
mod process;
mod protocol;
mod runtime;

use std::io::Write;

pub(crate) use capture::Capture;
pub(crate) use node::{CONFIG, FALLBACK, Node, STATE};
pub(crate) use process::Daemon;
pub(crate) use protocol::{tenant, uid};
pub(crate) use runtime::Container;

/// Addresses for a test's cards. A PF's VFs are on the next bus.
pub(crate) const A: &str = "0000:02:00.0";
pub(crate) const B: &str = "0000:04:00.0";
pub(crate) const C: &str = "0000:06:00.0";
/// The second function of the card at [`A`].
pub(crate) const A1: &str = "0000:02:00.1";
/// The first VFs of a PF at [`A`].
pub(crate) const VF: [&str; 4] = ["0000:03:00.0", "0000:03:00.1", "0000:03:00.2", "0000:03:00.3"];
pub(crate) const NONE: [&str; 0] = [];
pub(crate) const VFIO: &str = "vfio-pci";

/// The pool that [`pool`] makes.
pub(crate) const POOL: &str = "example.com/pool";

/// A `[[pool]]` rule. More keys can be appended.
pub(crate) fn pool(selector: &str) -> String {
    named_pool(POOL, selector)
}

pub(crate) fn named_pool(name: &str, selector: &str) -> String {
    format!("[[pool]]\nname = \"{name}\"\nmatch = {{ {selector} }}\n")
}

/// [`POOL`], of every accelerator.
pub(crate) fn accelerators() -> String {
    pool(r#"id = "1af4:10f0""#)
}

pub(crate) fn at(address: &str) -> String {
    format!("address = \"{address}\"")
}

/// A `[[sriov]]` rule for the PF at [`A`]. More keys can be appended.
pub(crate) fn sriov(vfs: u16) -> String {
    format!("[[sriov]]\nmatch = {{ {} }}\nvfs = {vfs}\n", at(A))
}

/// [`POOL`], of the VFs of the PF at [`A`].
pub(crate) fn vf_pool() -> String {
    pool(&format!("parent = \"{A}\""))
}

/// An owner that this process can give a file to: only root can give one away.
pub(crate) fn possible_owner() -> pcie_vfio::Owner {
    match (nix::unistd::geteuid().as_raw(), nix::unistd::getegid().as_raw()) {
        (0, _) => pcie_vfio::Owner { uid: 107, gid: 108 },
        (uid, gid) => pcie_vfio::Owner { uid, gid },
    }
}

/// `quick` rounds, or `long` ones where `PCIE_SOAK` is set.
pub(crate) fn rounds(quick: u64, long: u64) -> u64 {
    if std::env::var_os("PCIE_SOAK").is_some() { long } else { quick }
}

#[track_caller]
pub(crate) fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}

/// Prints past the test runner's capture, so that a passing run shows it too.
pub(crate) fn announce(line: &str) {
    writeln!(std::io::stderr(), "{line}").unwrap();
}
