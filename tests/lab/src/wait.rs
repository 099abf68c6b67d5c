//! Waiting on a condition.

use std::env;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

/// Only ends a wait that would never end: no scenario asserts how long something takes.
const PATIENCE: Duration = Duration::from_secs(150);

/// Tries until `attempt` succeeds. Its last error says what never came true.
pub(crate) fn until<T>(attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let seconds = env::var("PCIE_LAB_PATIENCE").ok().map(|text| text.parse()).transpose();
    let seconds = seconds.context("PCIE_LAB_PATIENCE is not a number of seconds")?;
    patiently(seconds.map_or(PATIENCE, Duration::from_secs), attempt)
}

pub(crate) fn patiently<T>(patience: Duration, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        let tried = Instant::now();
        match attempt() {
            Err(_) if start.elapsed() < patience => {
                // Asking costs the emulated guest time that it needs for the work awaited.
                sleep(tried.elapsed().clamp(Duration::from_millis(400), Duration::from_secs(2)));
            }
            result => return result.with_context(|| format!("still so after {} s", patience.as_secs())),
        }
    }
}
