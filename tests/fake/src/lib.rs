//! A fake kernel and a model kubelet, and the tests that run on them.

mod kernel;

pub use kernel::{
    Attachment, Commit, Device, FakeKernel, Fault, Platform, Point, ROOT_VARIABLE, Remote, Setup, Sriov,
    Trap, parsed, subject,
};
