//! The guest: its power switch and its shell.

use std::fs::{self, File};
use std::io::{BufReader, Write};
use std::net::TcpStream;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use pcie_lab::{COMMAND_PORT, Reply, Request};

use crate::lab::Lab;
use crate::machine::Machine;
use crate::{daemon, wait};

const PATIENCE: Duration = Duration::from_secs(400);
/// An idle CPU that stops getting its timer, and a race between two CPUs that aborts QEMU.
const EMULATOR_FAULTS: [(&str, &str); 2] =
    [("console.log", "Possible timer handling issue"), ("qemu.log", "iotlb_to_section")];

impl Lab {
    /// Cuts the power and throws the disks away.
    pub(crate) fn new_disks(&self) -> Result<()> {
        self.cut_power()?;
        let overlay = "create -q -f qcow2 -F raw -b image/base.raw root.qcow2";
        daemon::output(Command::new("qemu-img").current_dir(&self.directory).args(overlay.split(' ')), "")?;
        for drive in ["drive-a.raw", "drive-b.raw", "drive-c.raw"] {
            File::create(self.path(drive))?.set_len(64 << 20)?;
        }
        Ok(())
    }

    /// Loses whatever the guest has not written to its disks.
    pub(crate) fn cut_power(&self) -> Result<()> {
        daemon::stop(&self.directory, "qemu")
    }

    pub(crate) fn power_on(&self, machine: &Machine) -> Result<()> {
        let accelerator = fs::read_to_string(self.path("accelerator"))?;
        // QEMU empties it too, but only a moment later.
        fs::write(self.path("console.log"), "")?;
        let mut qemu = Command::new("qemu-system-x86_64");
        daemon::start(&self.directory, "qemu", qemu.args(accelerator.split(' ')).args(machine.arguments()))
    }

    /// Since the last boot.
    pub(crate) fn emulator_fault(&self) -> Option<String> {
        let shows = |(log, sign): &(&str, &str)| {
            String::from_utf8_lossy(&fs::read(self.path(log)).unwrap_or_default()).contains(sign)
        };
        EMULATOR_FAULTS.into_iter().find(shows).map(|(log, sign)| format!("{log} has {sign:?}"))
    }

    /// Waits until the guest takes commands, which can be before the agent or the kubelet has started.
    pub(crate) fn await_guest(&self) -> Result<()> {
        let running = || daemon::find(&self.directory, "qemu").is_some();
        let may_boot = || running() && self.emulator_fault().is_none();
        // QEMU accepts a connection before the guest can, and then retries it ever more rarely.
        wait::patiently(PATIENCE, || {
            if may_boot() { exchange(&["true"], "", Duration::from_secs(2)).map(drop) } else { Ok(()) }
        })
        .with_context(|| format!("the guest did not boot; see {}", self.path("console.log").display()))?;
        ensure!(running(), "QEMU has ended: {}", fs::read_to_string(self.path("qemu.log"))?);
        self.emulator_fault().map_or(Ok(()), |fault| bail!("the guest hangs in its boot: {fault}"))
    }

    /// Cuts the power, boots, and waits until the agent has said that it is ready.
    pub(crate) fn power_cycle(&self, machine: &Machine) -> Result<()> {
        self.cut_power()?;
        self.power_on(machine)?;
        self.await_guest()?;
        self.await_agent()
    }

    /// Runs a shell command as root, and returns what it printed. It must succeed.
    pub(crate) fn sh(&self, script: &str) -> Result<String> {
        let Reply { code, stdout, stderr } = self.try_sh(script)?;
        ensure!(code == Some(0), "`{script}` ended with {code:?}: {stdout}{stderr}");
        Ok(stdout.trim_end().to_owned())
    }

    pub(crate) fn try_sh(&self, script: &str) -> Result<Reply> {
        exchange(&["sh", "-ec", script], "", PATIENCE).with_context(|| format!("no answer to `{script}`"))
    }

    /// Starts a command as the service `name`, which ends with the scenario, and returns its pid.
    pub(crate) fn background(&self, name: &str, command: &str) -> Result<u32> {
        self.defer(&format!("systemctl stop {name}"))?;
        self.sh(&format!("systemd-run --collect --service-type=exec --unit={name} {command}"))?;
        Ok(self.sh(&format!("systemctl show --value --property=MainPID {name}"))?.parse()?)
    }

    /// Writes a file so that it outlasts a power cut.
    pub(crate) fn write(&self, path: &str, text: &str) -> Result<()> {
        let script = r#"[ -d "${1%/*}" ] || mkdir -p "${1%/*}"; dd of="$1" conv=fsync status=none"#;
        let reply = exchange(&["sh", "-ec", script, "sh", path], text, PATIENCE)?;
        ensure!(reply.code == Some(0), "cannot write {path}: {}", reply.stderr);
        Ok(())
    }
}

fn exchange(argv: &[&str], stdin: &str, patience: Duration) -> Result<Reply> {
    let request = Request { argv: argv.iter().map(ToString::to_string).collect(), stdin: stdin.to_owned() };
    let mut stream = TcpStream::connect(("127.0.0.1", COMMAND_PORT))?;
    stream.set_read_timeout(Some(patience))?;
    stream.write_all(format!("{}\n", serde_json::to_string(&request)?).as_bytes())?;
    Ok(serde_json::from_reader(BufReader::new(stream))?)
}
