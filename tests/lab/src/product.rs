//! The product in the guest, handled as an operator would: through its packages, its config file and agentctl.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::lab::{self, Lab};
use crate::{daemon, wait};

pub(crate) const CONFIG: &str = "/etc/pcie-agent/config.toml";

impl Lab {
    /// In `rpm` and in `deb`, two revisions of the same programs, in folders `1` and `2`. `make soak` adds the last
    /// real release, in `rpm/released`, and `make demo` has `deb/demo`.
    fn packages(&self, format: &str) -> PathBuf {
        self.directory.with_file_name(format)
    }

    /// Puts the packages and the guest's tool where the guest sees them, at `/lab`.
    pub(crate) fn share_packages(&self) -> Result<()> {
        let tool = lab::programs()?.join("pcie-lab-guest");
        fs::copy(tool, self.path("share/pcie-lab-guest"))
            .context("no guest tool; run `make lab-packages`")?;
        for format in ["rpm", "deb"].into_iter().filter(|format| self.packages(format).exists()) {
            let _none_yet = fs::remove_dir_all(self.path("share").join(format));
            daemon::output(
                Command::new("cp").arg("-r").arg(self.packages(format)).arg(self.path("share")),
                "",
            )?;
        }
        Ok(())
    }

    /// Installs and starts the product, unless the guest has this build already.
    pub(crate) fn install(&self) -> Result<()> {
        let built = fs::metadata(self.packages("rpm/1")).context("run `make lab-packages` first")?;
        let build = format!("{:?}", built.modified()?);
        if fs::read_to_string(self.path("installed"))? != build {
            println!("lab: installing the packages");
            // Debian's RPM database is empty, so it can meet no dependency. Only the full guest has rpm.
            self.sh("install /lab/pcie-lab-guest /usr/local/bin/
                if command -v rpm; then
                    rpm --query systemd || rpm --install --nodeps /var/lib/systemd-triggers.rpm
                    rpm --upgrade --force --nodeps /lab/rpm/1/*.rpm
                else
                    dpkg --install /lab/deb/1/pcie-agent_*.deb
                fi")?;
            self.sh("systemctl enable --now pcie-agent pcie-shim; sync")?;
            fs::write(self.path("installed"), build)?;
        }
        Ok(())
    }

    pub(crate) fn uninstall(&self) -> Result<()> {
        fs::write(self.path("installed"), "")?;
        self.sh("rpm --erase pcie-agent pcie-dra pcie-cluster kubectl-pcie").map(drop)
    }

    pub(crate) fn await_agent(&self) -> Result<()> {
        wait::until(|| self.sh("systemctl is-active pcie-agent; agentctl status").map(drop))
    }

    /// Replaces the config, and waits until all of it is applied.
    pub(crate) fn configure(&self, config: &str) -> Result<()> {
        self.write(CONFIG, config)?;
        self.sh("agentctl apply --timeout 150s").map(drop)
    }

    /// Runs agentctl, which must succeed, and returns its JSON.
    pub(crate) fn ctl(&self, arguments: &str) -> Result<Value> {
        let text = self.sh(&format!("agentctl -o json {arguments}"))?;
        serde_json::from_str(&text).with_context(|| format!("agentctl {arguments} printed {text}"))
    }

    /// Runs agentctl, which must exit with `code`, and returns all that it printed.
    pub(crate) fn ctl_exits(&self, code: i32, arguments: &str) -> Result<String> {
        let reply = self.try_sh(&format!("agentctl {arguments}"))?;
        let text = reply.stdout + &reply.stderr;
        ensure!(reply.code == Some(code), "agentctl {arguments} gave {:?}, not {code}: {text}", reply.code);
        Ok(text)
    }

    /// Waits until `agentctl show` gives a device this state, and returns the device.
    pub(crate) fn await_state(&self, address: &str, state: &str) -> Result<Value> {
        wait::until(|| {
            let device = self.ctl(&format!("show {address}"))?;
            ensure!(device["state"] == state, "{address} is not {state}: {device}");
            Ok(device)
        })
    }
}
