//! Raises a PCIe error through the kernel's `aer_inject` module.

use std::fs;

use anyhow::{Context, Result, bail};

/// Uncorrectable, and by default not fatal.
const COMPLETER_ABORT: u32 = 1 << 15;

pub(crate) fn inject_uncorrectable(address: &str) -> Result<()> {
    let ["0000", bus, device, function] = address.split([':', '.']).collect::<Vec<_>>()[..] else {
        bail!("{address} is not a full PCI address in domain 0000");
    };
    // The kernel's `struct aer_error_inj`. The correctable status, header log and domain stay zero.
    let mut error = [0; 32];
    for (byte, text) in error.iter_mut().zip([bus, device, function]) {
        *byte = u8::from_str_radix(text, 16)?;
    }
    error[4..8].copy_from_slice(&COMPLETER_ABORT.to_ne_bytes());
    fs::write("/dev/aer_inject", error).context("cannot inject the error; is aer_inject loaded?")
}
