//! Why a job did not do its work.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use derive_more::Display;
use nix::errno::Errno;
use pcie_vfio::{Address, Driver, Op, OpError};
use serde::{Deserialize, Serialize};

use super::HostUse;

#[derive(Debug, Clone, PartialEq, Display)]
pub(crate) enum JobError {
    /// The hardware is no longer as the planner saw it. Nothing was written.
    #[display("hardware is changing")]
    Outdated,
    /// Nothing was written.
    #[display("{_1}")]
    InUse(Address, HostUse),
    /// Whatever had been written is undone.
    Failed(Cause),
    #[display("{cause}; and the undo failed too: {undo}")]
    UndoFailed { cause: Box<Cause>, undo: Box<Cause> },
    /// An op is past its deadline, and its worker still holds the lock. With the words that the lock has for it.
    #[display("the kernel has not answered the request to {_0}")]
    Stuck(String),
}

impl JobError {
    /// Whether the job found the device unfit for it, and wrote nothing.
    pub(crate) fn is_refusal(&self) -> bool {
        matches!(self, Self::Outdated | Self::InUse(..))
    }

    /// Whether it would only fail again, for as long as the config, the driver and the link are the same.
    pub(crate) fn is_final(&self) -> bool {
        use Errno::{EINVAL, ENOENT, ENOSPC};
        match self {
            Self::Failed(Cause::VfCount { made, wanted, .. }) => *made > usize::from(*wanted),
            Self::Failed(Cause::Op(op, error)) => matches!(
                (op, Errno::from_raw(error.errno)),
                (Op::SetVfCount { .. }, ENOENT | ENOSPC)
                    | (Op::RunVfScript { .. }, ENOENT)
                    | (Op::SetLink { .. }, EINVAL)
            ),
            _ => false,
        }
    }

    /// NVIDIA's script fails for as long as its driver is starting, which can take minutes.
    pub(crate) fn may_be_early(&self) -> bool {
        matches!(
            self,
            Self::Failed(Cause::Op(Op::RunVfScript { .. }, _) | Cause::NoEffect(Op::RunVfScript { .. }))
        )
    }

    /// Whether the job has ended before it touched anything, so that it can be tried any number of times.
    pub(crate) fn is_harmless(&self) -> bool {
        self.is_refusal() || self.is_unstored()
    }

    /// Whether the job was not started, since its record could not be stored.
    pub(crate) fn is_unstored(&self) -> bool {
        *self == Self::Failed(Cause::NotStored)
    }

    pub(crate) fn forbids_bus_reset(&self) -> bool {
        matches!(self, Self::Failed(Cause::Op(Op::ResetBus { .. }, error)) if error.errno == Errno::ENOTTY as i32)
    }
}

#[derive(Debug, Clone, PartialEq, Display)]
pub(crate) enum Cause {
    #[display("cannot {_0}: {_1}{}", meaning(_0, _1).map(|it| format!("; {it}")).unwrap_or_default())]
    Op(Op, OpError),
    #[display("cannot {_0}: {_1}")]
    Nvme(Box<Op>, pcie_nvme::Error),
    #[display("cannot {_0}: it is still bound")]
    StillBound(Op),
    #[display("cannot {_0}: the driver did not take it")]
    NotBound(Op),
    #[display("cannot {_0}: it reported success and did nothing")]
    NoEffect(Op),
    #[display("{_0} does not answer after its reset: its config space reads as all ones")]
    DeadAfterReset(Address),
    #[display("its driver is not loaded; run `modprobe {_0}`")]
    DriverMissing(Driver),
    #[display("the driver of {pf} made {made} VFs, not {wanted}{}", match *made {
        0 => "; some drivers make none while the interface is down",
        made if made > usize::from(*wanted) => "; it makes all or none, so write vfs = \"max\"",
        _ => "",
    })]
    VfCount { pf: Address, made: usize, wanted: u16 },
    #[display("the driver of {_0} does not show the settings of VF {_1}")]
    VfUnreadable(Address, u16),
    #[display("{_0}")]
    Hook(HookError),
    /// The worker process could not be started, has died, or has answered nonsense.
    #[display("cannot {_0}: {_1}")]
    Worker(Op, String),
    #[display("its undo record cannot be stored")]
    NotStored,
}

/// Reads on from "the hook". With its wait status or time limit and the end of its output, or its program and
/// the system's error.
#[derive(Debug, Clone, PartialEq, Display, Serialize, Deserialize)]
pub(crate) enum HookError {
    #[display("failed with {}{}", ExitStatus::from_raw(*_0), after_colon(_1))]
    Exited(i32, String),
    #[display("timed out: it did not end within {} and was killed{}", humantime::format_duration(*_0), after_colon(_1))]
    TimedOut(Duration, String),
    #[display("could not be run as {_0:?}: {_1}")]
    NotRun(String, String),
}

fn after_colon(text: &str) -> String {
    if text.is_empty() { String::new() } else { format!(": {text}") }
}

/// What the kernel means by that errno there.
fn meaning(op: &Op, error: &OpError) -> Option<&'static str> {
    use {Errno::*, Op::*};
    Some(match (op, Errno::from_raw(error.errno)) {
        (Bind { driver, .. }, EINVAL) if driver.is_vfio() => "the device may be on vfio-pci's denylist",
        (SetVfCount { .. }, ENOMEM) => "the firmware has left too little MMIO space or too few bus numbers",
        (SetVfCount { .. }, ENOENT) => "its driver does not support SR-IOV",
        (SetVfCount { .. }, ENOSPC) => {
            "the card is out of MSI-X interrupt vectors; lower `vfs`, or give the PF fewer queues with `ethtool -L`"
        }
        (RunVfScript { .. }, ENOENT) => "it comes with NVIDIA's vGPU host driver",
        (MakeSlice { .. }, EUSERS | ENOSPC) => "its parent is full",
        (ResetBus { .. }, ENOTTY) => "the kernel allows no bus reset of this device",
        (SetLink { .. }, EINVAL) if error.step.as_deref() == Some("mtu") => {
            "`ip -d link` shows the card's limits"
        }
        (ConfigureVf { .. }, EPROTONOSUPPORT) => "the PF's driver has no 802.1ad",
        (ConfigureVf { .. }, EINVAL) if error.step.as_ref().is_some_and(|key| key.ends_with("rate")) => {
            "some drivers take no minimum, and no rate without a link"
        }
        (ConfigureVf { .. }, EOPNOTSUPP) => "the PF's driver lacks this setting, or is in switchdev mode",
        (ConfigureVf { .. }, ENODEV) => "the PF has no network interface on the host",
        _ => return None,
    })
}
