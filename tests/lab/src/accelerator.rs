//! Chooses between KVM and emulation.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, bail};

use crate::wait;

const KVM: &str = "-accel kvm -cpu host";
/// The oldest processor that DPDK runs on: newer vector instructions are slow to emulate.
const TCG: &str = "-accel tcg,thread=multi -cpu Westmere,+x2apic,+rdrand";

/// QEMU's arguments.
pub(crate) fn choose(kernel: &Path) -> Result<&'static str> {
    match env::var("PCIE_LAB_ACCEL").as_deref() {
        Ok("kvm") => Ok(KVM),
        Ok("tcg") => Ok(TCG),
        Ok(other) => bail!("PCIE_LAB_ACCEL is {other:?}; set it to kvm or tcg, or unset it"),
        Err(_) => Ok(if fs::exists("/dev/kvm")? && boots_with_kvm(kernel)? { KVM } else { TCG }),
    }
}

/// Some virtual machines offer a /dev/kvm on which no ordinary kernel runs. A kernel that does run finds
/// no root disk, panics and so ends QEMU.
fn boots_with_kvm(kernel: &Path) -> Result<bool> {
    let mut qemu = Command::new("qemu-system-x86_64")
        .args(KVM.split(' '))
        .args("-machine q35 -m 512 -nodefaults -display none -no-reboot -append panic=-1 -kernel".split(' '))
        .arg(kernel)
        .stdin(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .context("cannot start QEMU; `make deps` installs it")?;
    let ended = wait::patiently(Duration::from_secs(5), || qemu.try_wait()?.context("running"));
    qemu.kill()?;
    qemu.wait()?;
    Ok(ended.is_ok_and(|status| status.success()))
}
