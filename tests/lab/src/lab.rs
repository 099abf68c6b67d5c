//! The lab as a whole: starting it, joining it, and tidying it between scenarios.

use std::env;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use nix::sched::{CloneFlags, setns, unshare};

use crate::cluster::{self, NODE};
use crate::machine::Machine;
use crate::{accelerator, daemon, wait};

pub(crate) struct Lab {
    pub(crate) directory: PathBuf,
    /// This command started the lab, and so ends it.
    owned: bool,
}

/// `target/lab/run`, which each new lab empties.
pub(crate) fn directory() -> Result<PathBuf> {
    Ok(env::current_exe()?.ancestors().nth(2).context("no target directory")?.join("lab/run"))
}

/// The build that the lab runs.
pub(crate) fn programs() -> Result<PathBuf> {
    Ok(env::var_os("PCIE_LAB_PROGRAMS").map_or(env::current_exe()?.with_file_name(""), Into::into))
}

pub(crate) fn stop(directory: &Path) -> Result<()> {
    ["qemu"].iter().chain(&cluster::DAEMONS).try_for_each(|name| daemon::stop(directory, name))
}

impl Lab {
    pub(crate) fn join() -> Result<Self> {
        let directory = directory()?;
        let etcd = daemon::find(&directory, "etcd").context("no lab is up; `make lab-up` starts one")?;
        setns(File::open(format!("/proc/{etcd}/ns/net"))?, CloneFlags::CLONE_NEWNET)?;
        Ok(Self { directory, owned: false })
    }

    pub(crate) fn join_or_start() -> Result<Self> {
        ensure!(
            nix::unistd::geteuid().is_root(),
            "the lab needs root, for its network namespace and its disk"
        );
        let directory = directory()?;
        let lab = match daemon::find(&directory, "etcd") {
            Some(_) => Self::join()?,
            None => Self::start(directory)?,
        };
        lab.share_packages()?;
        Ok(lab)
    }

    fn start(directory: PathBuf) -> Result<Self> {
        let image = build_image()?;
        stop(&directory)?;
        if directory.exists() {
            fs::remove_dir_all(&directory)?;
        }
        fs::create_dir_all(directory.join("share"))?;
        let lab = Self { directory, owned: true };
        symlink(&image, lab.path("image"))?;
        unshare(CloneFlags::CLONE_NEWNET).context("cannot make a network namespace")?;
        daemon::output(Command::new("ip").args(["link", "set", "lo", "up"]), "")?;
        let accelerator = accelerator::choose(&image.join("vmlinuz"))?;
        fs::write(lab.path("accelerator"), accelerator)?;
        println!("lab: starting the control plane; the guest will run with {accelerator}");
        lab.start_cluster()?;
        lab.spoil()?;
        Ok(lab)
    }

    pub(crate) fn leave_running(mut self) -> Self {
        self.owned = false;
        self
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.directory.join(name)
    }

    /// Has the next scenario start on a new guest.
    pub(crate) fn spoil(&self) -> Result<()> {
        Ok(fs::write(self.path("spoilt"), "")?)
    }

    /// For work that leaves the guest as it found it only if it runs to its end.
    pub(crate) fn spoiling_if_it_fails(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        work().or_else(|error| self.spoil().and(Err(error)))
    }

    /// Has a shell command run in the guest before the next scenario, however this one ends. The last
    /// runs first, and one that fails is passed over, since the scenario may have undone it already.
    pub(crate) fn defer(&self, script: &str) -> Result<()> {
        Ok(writeln!(File::options().create(true).append(true).open(self.path("deferred"))?, "{script}")?)
    }

    /// Leaves a node with the product running, no rule and no pod.
    pub(crate) fn tidy(&self) -> Result<()> {
        if !self.path("spoilt").exists() {
            match self.tidy_in_place() {
                Ok(()) => return Ok(()),
                Err(error) => println!("lab: cannot tidy the guest: {error:#}"),
            }
        }
        self.spoil()?;
        self.new_guest()?;
        self.install()?;
        self.start_kubelet()?;
        Ok(fs::remove_file(self.path("spoilt"))?)
    }

    fn tidy_in_place(&self) -> Result<()> {
        let deferred = fs::read_to_string(self.path("deferred")).unwrap_or_default();
        for script in deferred.lines().rev() {
            self.try_sh(script)?;
        }
        fs::write(self.path("deferred"), "")?;
        self.install()?;
        self.sh("systemctl start pcie-agent pcie-shim kubelet")?;
        self.kubectl(&["delete", "pods,resourceclaims,pciepolicies", "--all", "--timeout=150s"])?;
        self.sh("rm -f /etc/pcie-agent/conf.d/*")?;
        self.configure("")?;
        // Or the next scenario could take an old count for its own.
        wait::until(|| {
            let node = self.get(&format!("/api/v1/nodes/{NODE}"))?;
            let mut counts = node["status"]["allocatable"].as_object().into_iter().flatten();
            ensure!(
                counts.all(|(name, count)| !name.contains('/') || count == "0"),
                "a pool is left: {node}"
            );
            Ok(())
        })
    }

    /// Boots a guest that has never seen the product.
    pub(crate) fn new_guest(&self) -> Result<()> {
        println!("lab: booting a new guest");
        self.new_disks()?;
        fs::write(self.path("deferred"), "")?;
        fs::write(self.path("installed"), "")?;
        self.power_on(&Machine::default())?;
        self.kubectl(&["delete", "pods,resourceclaims,nodes,pcienodes,pciepolicies", "--all", "--force"])?;
        self.await_guest()?;
        self.give_the_kubelet_credentials()?;
        self.sh("systemctl start containerd; ctr -n k8s.io images import /var/lib/lab-image.tar").map(drop)
    }

    pub(crate) fn start_kubelet(&self) -> Result<()> {
        println!("lab: starting the kubelet");
        self.sh("systemctl enable --no-reload kubelet; systemctl start kubelet; sync")?;
        let node = format!("node/{NODE}");
        wait::until(|| self.kubectl(&["wait", "--for=condition=Ready", &node]).map(drop))?;
        let about = &self.get(&format!("/api/v1/nodes/{NODE}"))?["status"]["nodeInfo"];
        println!("lab: the kubelet is {}, on Linux {}", about["kubeletVersion"], about["kernelVersion"]);
        Ok(())
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        if self.owned
            && let Err(error) = stop(&self.directory)
        {
            eprintln!("lab: cannot end the lab: {error:#}");
        }
    }
}

fn build_image() -> Result<PathBuf> {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/image/build.sh");
    let output = Command::new(script).stderr(Stdio::inherit()).output()?;
    ensure!(output.status.success(), "cannot build the guest; `make deps` installs what that needs");
    Ok(String::from_utf8(output.stdout)?.trim_end().into())
}
