//! Timings, and what `/proc` says of processes.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::rig::Process;

#[derive(Default)]
pub(crate) struct Samples(pub(crate) Vec<Duration>);

impl Samples {
    pub(crate) fn take(count: usize, mut one: impl FnMut() -> Result<Duration>) -> Result<Self> {
        (0..count).map(|_| one()).collect::<Result<_>>().map(Self)
    }

    pub(crate) fn percentile(&self, percent: usize) -> Duration {
        let mut sorted = self.0.clone();
        sorted.sort_unstable();
        sorted[sorted.len() * percent / 100]
    }

    pub(crate) fn median(&self) -> Duration {
        self.percentile(50)
    }
}

/// The IDs of these processes and of their living children.
fn family(processes: &[Process]) -> Result<Vec<u32>> {
    let parents: Vec<_> = processes.iter().map(|process| process.0.id()).collect();
    let pids = fs::read_dir("/proc")?.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let is_child = |pid| {
        field(pid, "status", "PPid:")
            .is_ok_and(|parent| parents.iter().any(|ours| f64::from(*ours) == parent))
    };
    Ok(pids.filter(|pid| parents.contains(pid) || is_child(*pid)).collect())
}

fn field(pid: u32, file: &str, key: &str) -> Result<f64> {
    let text = fs::read_to_string(format!("/proc/{pid}/{file}"))?;
    let value = text.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next());
    Ok(value.with_context(|| format!("process {pid} shows no {key}"))?.parse()?)
}

/// Pages that two of them share count twice.
pub(crate) fn resident_mib(processes: &[Process]) -> Result<f64> {
    family(processes)?.into_iter().map(|pid| Ok(field(pid, "status", "VmRSS:")? / 1024.0)).sum()
}

pub(crate) fn bytes_written(processes: &[Process]) -> Result<f64> {
    family(processes)?.into_iter().map(|pid| field(pid, "io", "write_bytes:")).sum()
}

/// With that of threads and children that have ended.
pub(crate) fn cpu_time(processes: &[Process]) -> Result<Duration> {
    const TICK: Duration = Duration::from_millis(10);
    let one = |pid: u32| {
        let clock = nix::time::clock_getcpuclockid(nix::unistd::Pid::from_raw(pid.try_into()?))?;
        let stat = fs::read_to_string(format!("/proc/{pid}/stat"))?;
        let children = stat.rsplit(") ").next().context("a stat file")?.split(' ').skip(13).take(2);
        let ticks = children.map(str::parse::<u32>).sum::<Result<u32, _>>()?;
        Ok(Duration::from(clock.now()?) + TICK * ticks)
    };
    family(processes)?.into_iter().map(one).sum()
}
