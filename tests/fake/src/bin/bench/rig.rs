//! A made-up host with SR-IOV cards, and the daemons on it.

use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Instant;

use anyhow::{Result, ensure};
use pcie_fake::{Device, FakeKernel, Kubelet, Pod, parsed, wait_for};
use tempfile::TempDir;

use crate::sandbox::Sandbox;

pub(crate) const VFS: usize = 1024;
pub(crate) const VFS_PER_CARD: u16 = 128;
pub(crate) const POOL: &str = "example.com/vf";
pub(crate) const NULL: &str = "example.com/null";
pub(crate) const ONE_POOL: &str = "[[pool]]\nname = \"example.com/vf\"\nmatch = { id = \"1af4:10f1\" }\n";

/// Killed when dropped.
pub(crate) struct Process(pub(crate) Child);

impl Process {
    pub(crate) fn spawn(command: &mut Command) -> Result<Self> {
        Ok(Self(command.stdout(Stdio::null()).spawn()?))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ended_already = self.0.kill().and_then(|()| self.0.wait());
    }
}

pub(crate) struct Rig<'a> {
    pub(crate) sandbox: &'a Sandbox,
    pub(crate) kubelet: Kubelet,
    pub(crate) kernel: FakeKernel,
    pub(crate) vfs: usize,
    pub(crate) state: PathBuf,
    pub(crate) disk: TempDir,
}

pub(crate) fn card_address(card: usize) -> String {
    format!("0000:{:02x}:00.0", 2 * card + 2)
}

/// A card whose first `vfs` VFs are there at boot, and on VFIO.
pub(crate) fn card(index: usize, vfs: u16) -> Device {
    let pf = Device { numa: Some((index % 2 == 1).into()), ..Device::accelerator(&card_address(index)) };
    pf.with_sriov(VFS_PER_CARD)
        .tune_sriov(|sriov| (sriov.preset_vfs, sriov.vf_driver) = (vfs, Some(parsed("vfio-pci"))))
}

impl<'a> Rig<'a> {
    /// The kubelet runs, and no daemon yet.
    pub(crate) fn new(sandbox: &'a Sandbox, vfs: usize, config: &str) -> Result<Self> {
        Self::of_cards(sandbox, vfs, VFS_PER_CARD, config)
    }

    /// With a pool for each half of a card, and their names.
    pub(crate) fn with_pools(sandbox: &'a Sandbox, vfs: usize, per_card: u16) -> Result<(Self, Vec<String>)> {
        let names =
            Vec::from_iter((0..2 * vfs / usize::from(per_card)).map(|index| format!("{POOL}{index}")));
        let rule = |(index, name): (usize, &String)| {
            let (parent, first) = (card_address(index / 2), per_card / 2 * u16::from(index % 2 == 1));
            let vfs = format!("{first}-{}", first + per_card / 2 - 1);
            format!("[[pool]]\nname = \"{name}\"\nmatch = {{ parent = \"{parent}\", vf = \"{vfs}\" }}\n")
        };
        Ok((
            Self::of_cards(sandbox, vfs, per_card, &String::from_iter(names.iter().enumerate().map(rule)))?,
            names,
        ))
    }

    fn of_cards(sandbox: &'a Sandbox, vfs: usize, per_card: u16, config: &str) -> Result<Self> {
        let all: Vec<_> = (0..vfs).collect();
        let cards = all.chunks(per_card.into()).enumerate();
        let kernel = FakeKernel::new(
            cards.map(|(index, vfs)| card(index, vfs.len().try_into().unwrap_or(VFS_PER_CARD))),
        );
        for address in kernel.setups().keys() {
            kernel.write(&format!("sys/bus/pci/devices/{address}/driver_override"), "(null)\n");
        }
        sandbox.show(&kernel)?;
        let disk = sandbox.disk_folder()?;
        let mut kubelet = Kubelet::new(Path::new("/"));
        kubelet.start();
        let rig = Self { sandbox, kubelet, kernel, vfs, state: disk.path().join("state"), disk };
        rig.configure(config)?;
        Ok(rig)
    }

    pub(crate) fn configure(&self, config: &str) -> Result<()> {
        Ok(std::fs::write(self.config(), config)?)
    }

    fn config(&self) -> PathBuf {
        self.disk.path().join("config.toml")
    }

    pub(crate) fn spawn_ours(&self) -> Result<[Process; 2]> {
        let mut agent = self.sandbox.program("pcie-agent");
        agent.arg("--config").arg(self.config()).arg("--state-dir").arg(&self.state);
        Ok([Process::spawn(&mut agent)?, Process::spawn(&mut self.sandbox.program("pcie-shim"))?])
    }

    /// The agent and the shim, once the kubelet has every VF.
    pub(crate) fn ours(&self) -> Result<[Process; 2]> {
        let daemons = self.spawn_ours()?;
        self.listed(POOL, self.vfs);
        Ok(daemons)
    }

    /// The null plugin, once the kubelet has its devices, which are as many as the VFs.
    pub(crate) fn null(&self) -> Result<Process> {
        let mut null = self.sandbox.program("null-plugin");
        let process = Process::spawn(null.arg("/var/lib/kubelet/device-plugins").arg(self.vfs.to_string()))?;
        self.listed(NULL, self.vfs);
        Ok(process)
    }

    /// Waits for a list with that many healthy devices, and gives when it came.
    pub(crate) fn listed(&self, resource: &str, healthy: usize) -> Instant {
        wait_for(&format!("{healthy} healthy devices of {resource}"), || {
            let lists = [self.kubelet.first_list(resource)?, self.kubelet.list(resource)?];
            lists.into_iter().find(|list| list.healthy().len() == healthy).map(|list| list.at)
        })
    }

    pub(crate) fn agentctl(&self, args: &[&str]) -> Command {
        let mut agentctl = self.sandbox.program("agentctl");
        agentctl.args(args).arg("--config").arg(self.config());
        agentctl
    }

    /// What a run of agentctl prints.
    pub(crate) fn ask(&self, args: &[&str]) -> Result<String> {
        let output = self.agentctl(args).stderr(Stdio::inherit()).output()?;
        ensure!(output.status.success(), "agentctl {args:?} failed");
        Ok(String::from_utf8(output.stdout)?)
    }

    /// Admits and starts one pod on each unit.
    pub(crate) fn lease(&self, ids: &[String]) -> Result<Vec<Pod>> {
        let start = |(index, id)| {
            let pod = self.kubelet.admit(&format!("pod-{index}"), POOL, &[id])?;
            self.kubelet.prestart(&pod)?;
            Ok(pod)
        };
        ids.iter().enumerate().map(start).collect()
    }

    /// Deletes the pods, and waits until every unit is released and reset.
    pub(crate) fn release(&self, pods: &[Pod]) {
        pods.iter().for_each(|pod| self.kubelet.delete(pod));
        self.kubelet.write_checkpoint();
        wait_for("every unit to be free", || {
            let status: serde_json::Value =
                serde_json::from_str(&self.ask(&["status", "-o", "json"]).ok()?).ok()?;
            (status["pools"][0]["free"] == self.vfs && status["pending"].as_array()?.is_empty()).then_some(())
        });
    }
}
