//! What the guest's kernel says has happened, so that no scenario need take the agent's word for it.

use anyhow::{Context, Result, ensure};
use pcie_lab::HOOK_LOG;

use crate::lab::Lab;

const TRACING: &str = "/sys/kernel/tracing";

pub(crate) fn sysfs(address: &str) -> String {
    format!("/sys/bus/pci/devices/{address}")
}

/// A reset or a hook's run.
#[derive(Debug)]
pub(crate) struct Step {
    /// Seconds since boot.
    pub(crate) time: f64,
    /// `reset`, or a hook's name and the pod's UID, such as `prepare 1f0c…`.
    pub(crate) what: String,
}

#[derive(Debug)]
pub(crate) struct BusReset {
    pub(crate) port: String,
    /// By a process, through VFIO. The others are VFIO's own, at a last close.
    pub(crate) asked_for: bool,
}

impl Lab {
    /// The name of a device's driver; empty if it has none.
    pub(crate) fn driver(&self, address: &str) -> Result<String> {
        let link = self.sh(&format!("cd {}; readlink driver || true", sysfs(address)))?;
        Ok(link.rsplit('/').next().unwrap_or_default().to_owned())
    }

    pub(crate) fn group(&self, address: &str) -> Result<String> {
        let link = self.sh(&format!("readlink {}/iommu_group", sysfs(address)))?;
        Ok(link.rsplit('/').next().unwrap_or_default().to_owned())
    }

    pub(crate) fn attribute(&self, address: &str, name: &str) -> Result<String> {
        self.sh(&format!("cat {}/{name}", sysfs(address)))
    }

    /// Every device's driver and override, and every PF's VF count and autoprobe setting.
    pub(crate) fn hardware(&self) -> Result<String> {
        self.sh("cd /sys/bus/pci; echo drivers/*/0000:* | tr ' ' '\\n'
                 grep . devices/*/driver_override devices/*/sriov_numvfs devices/*/sriov_drivers_autoprobe")
    }

    /// The kernel's PCI events in this boot, one a line.
    pub(crate) fn uevents(&self) -> Result<String> {
        self.sh("cat /run/uevents")
    }

    /// Fails if, during `action`, one of these devices came, went, or was bound or unbound.
    pub(crate) fn untouched<T>(&self, addresses: &[&str], action: impl FnOnce() -> Result<T>) -> Result<T> {
        let overrides: Vec<_> = addresses.iter().map(|address| sysfs(address) + "/driver_override").collect();
        let read_overrides = || self.sh(&format!("cat {}", overrides.join(" ")));
        let (events, before) = (self.uevents()?.len(), read_overrides()?);
        let result = action()?;
        for event in self.uevents()?[events..].lines() {
            ensure!(!addresses.iter().any(|address| event.ends_with(&format!("{address} (pci)"))), "{event}");
        }
        ensure!(read_overrides()? == before, "an override of {addresses:?} has changed");
        Ok(result)
    }

    /// Traces calls of these kernel functions from now on, and of no others.
    pub(crate) fn trace(&self, functions: &[&str]) -> Result<()> {
        let probes: Vec<_> = functions.iter().map(|name| format!("p:lab/{name} {name}")).collect();
        self.set_probes(&probes.join("\n"))
    }

    /// The traced calls, one a line.
    pub(crate) fn traced(&self) -> Result<String> {
        self.sh(&format!("sed '/^#/d' {TRACING}/trace"))
    }

    fn set_probes(&self, probes: &str) -> Result<()> {
        self.sh(&format!(
            "cd {TRACING}; echo 0 >events/enable; echo '{probes}' >kprobe_events
             echo boot >trace_clock; echo 1 >events/lab/enable"
        ))
        .map(drop)
    }

    /// Forgets the steps so far, and traces each write to a `reset` file from now on.
    pub(crate) fn record_steps(&self) -> Result<()> {
        // VFIO's own resets, at the first open and the last close, take another path.
        let probe =
            |name: &str| self.set_probes(&format!("p:lab/reset pci_reset_function device={name}:string"));
        // In Linux 6.1 a probe knows no fields. This is where Debian's has that one.
        probe("dev->dev.kobj.name").or_else(|_| probe("+0(+208($arg1))"))?;
        self.sh(&format!("rm -f {HOOK_LOG}")).map(drop)
    }

    pub(crate) fn record_bus_resets(&self) -> Result<()> {
        // The compiler may have added a suffix to the name.
        let ioctl = self.sh("grep -o -m1 ' vfio_pci_dev_set_hot_reset[a-z0-9.]*' /proc/kallsyms")?;
        self.set_probes(&format!(
            "p:lab/bus pci_bridge_secondary_bus_reset port=dev->dev.kobj.name:string
             p:lab/asked {ioctl}\nr:lab/answered {ioctl}"
        ))
    }

    pub(crate) fn bus_resets(&self) -> Result<Vec<BusReset>> {
        let (mut resets, mut asked_for) = (Vec::new(), false);
        for line in self.traced()?.lines() {
            match line.split_once("port=") {
                Some((_, port)) => resets.push(BusReset { port: port.trim_matches('"').into(), asked_for }),
                None => asked_for = line.contains(" asked:"),
            }
        }
        Ok(resets)
    }

    /// The resets of a device and the runs of the `note` hook for it, in order.
    pub(crate) fn steps(&self, address: &str) -> Result<Vec<Step>> {
        let mut steps = Vec::new();
        let log = self.sh(&format!("[ ! -e {HOOK_LOG} ] || cat {HOOK_LOG}"))? + "\n" + &self.traced()?;
        for line in log.lines().filter(|line| line.contains(address)) {
            let (time, what) = match (line.split_once(": reset:"), line.split(' ').collect::<Vec<_>>()) {
                (Some((head, _)), _) => (head.rsplit(' ').next().context("no time")?, "reset".to_owned()),
                (None, words) => (words[0], format!("{} {}", words[1], words[3])),
            };
            steps.push(Step { time: time.parse()?, what });
        }
        steps.sort_by(|a, b| a.time.total_cmp(&b.time));
        Ok(steps)
    }
}
