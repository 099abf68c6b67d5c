//! Private mount, process and network namespaces, in which the machine's own devices do not exist.

use std::cell::Cell;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use pcie_fake::FakeKernel;
use pcie_vfio::{Kernel, Linux, sysfs};

const SCRATCH_VARIABLE: &str = "PCIE_BENCH_SCRATCH";
const UNITS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../systemd");

/// Proof that this process is in the namespaces.
pub(crate) struct Sandbox {
    programs: PathBuf,
    /// On the disk that holds the build.
    scratch: PathBuf,
    shown: Cell<bool>,
}

/// Runs this program again, as the first process of new namespaces.
pub(crate) fn enter(programs: &Path, args: &[String]) -> Result<()> {
    ensure!(nix::unistd::geteuid().is_root(), "only root can make a disk write hang: run `make bench`");
    let scratch = tempfile::tempdir_in(programs)?;
    let mut unshare = Command::new("unshare");
    unshare.args(["--mount", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]);
    unshare.arg(std::env::current_exe()?).args(args).env(SCRATCH_VARIABLE, scratch.path());
    ensure!(unshare.status().context("cannot run unshare")?.success(), "the benchmark failed");
    Ok(())
}

fn mount(options: &[&str], from: impl AsRef<Path>, on: impl AsRef<Path>) -> Result<()> {
    let (from, on) = (from.as_ref(), on.as_ref());
    let status = Command::new("mount").arg("--no-mtab").args(options).args([from, on]).status()?;
    ensure!(status.success(), "cannot mount {} on {}", from.display(), on.display());
    Ok(())
}

fn cover(folder: impl AsRef<Path>) -> Result<()> {
    mount(&["-t", "tmpfs", "-o", "mode=755"], "none", folder)
}

impl Sandbox {
    /// None outside the namespaces. Inside, it hides all that the daemons read or write.
    pub(crate) fn inside(programs: &Path) -> Result<Option<Self>> {
        let Some(scratch) = std::env::var_os(SCRATCH_VARIABLE).map(PathBuf::from) else { return Ok(None) };
        ensure!(std::process::id() == 1, "{SCRATCH_VARIABLE} is set outside the benchmark's namespaces");
        let dev = scratch.join("dev");
        fs::create_dir(&dev)?;
        cover(&dev)?;
        for node in ["null", "urandom"] {
            fs::write(dev.join(node), "")?;
            mount(&["--bind"], Path::new("/dev").join(node), dev.join(node))?;
        }
        ["shm", "vfio"].iter().try_for_each(|folder| fs::create_dir(dev.join(folder)))?;
        mount(&["--rbind"], &dev, "/dev")?;
        // The package makes this group. A search for a missing one would load every NSS module.
        fs::write(scratch.join("group"), "pcie-agent:x:0:\n")?;
        mount(&["--bind"], scratch.join("group"), "/etc/group")?;
        let hidden = ["/sys", "/run", "/var/lib", "/var/log", "/etc/udev"];
        hidden.into_iter().filter(|folder| Path::new(folder).is_dir()).try_for_each(cover)?;
        Ok(Some(Self { programs: programs.to_owned(), scratch, shown: Cell::new(false) }))
    }

    /// With the variables that its unit gives it.
    pub(crate) fn program(&self, name: &str) -> Command {
        let mut command = Command::new(self.programs.join(name));
        let unit = fs::read_to_string(format!("{UNITS}/{name}.service")).unwrap_or_default();
        let variables = unit.lines().filter_map(|line| line.strip_prefix("Environment=")?.split_once('='));
        command.env_clear().envs(variables).env("PCIE_LOG", "error");
        command
    }

    pub(crate) fn disk_folder(&self) -> Result<tempfile::TempDir> {
        Ok(tempfile::tempdir_in(&self.scratch)?)
    }

    /// Makes this the host that the daemons see, in place of the one before.
    pub(crate) fn show(&self, kernel: &FakeKernel) -> Result<()> {
        let replacing = self.shown.replace(true);
        for folder in ["/sys", "/dev/vfio"] {
            // The last tree has been deleted, and nothing mounts on that. The cover under it stays.
            if replacing {
                let status = Command::new("umount").args(["--no-mtab", "--lazy", folder]).status()?;
                ensure!(status.success(), "cannot take the last tree off {folder}");
            }
            mount(&["--bind"], kernel.path(folder), folder)?;
        }
        ["/run", "/var/lib", "/var/log"].into_iter().try_for_each(cover)?;
        Self::check(kernel)
    }

    /// Nothing is started unless this holds.
    fn check(kernel: &FakeKernel) -> Result<()> {
        use nix::sys::statfs::{TMPFS_MAGIC, statfs};
        for folder in ["/sys", "/sys/bus/pci/devices", "/dev"] {
            ensure!(statfs(folder)?.filesystem_type() == TMPFS_MAGIC, "{folder} is the machine's own");
        }
        let host = Linux::host();
        let seen = sysfs::scan(host.root(), &Default::default(), |_| true, &[])?;
        ensure!(seen.keys().eq(kernel.setups().keys()), "/sys shows devices that are not made up");
        ensure!(
            host.network()?.values().all(|link| link.used.is_none()),
            "the machine's network is in sight"
        );
        Ok(())
    }
}
