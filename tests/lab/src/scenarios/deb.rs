//! The packages for Debian and Ubuntu, through apt.

use anyhow::{Result, ensure};

use super::manual::first_commands;
use super::rules::bind;
use crate::expect::{equal, mentions};
use crate::lab::Lab;
use crate::machine::CARDS;
use crate::pod::TOOL;
use crate::product::CONFIG;

const APT: &str =
    "DEBIAN_FRONTEND=noninteractive apt-get -qq -o Dpkg::Use-Pty=0 -o Dpkg::Options::=--force-unsafe-io";

pub(super) fn p1_the_debs_install_upgrade_under_a_holder_and_go(lab: &Lab) -> Result<()> {
    lab.spoiling_if_it_fails(|| {
        lab.uninstall()?;
        lab.sh(&format!("rm -f {CONFIG}*; groupdel pcie-agent"))?;
        let installed = || lab.sh("dpkg-query --show --showformat='${db:Status-Abbrev}${Package} ${Version}\\n' '*pcie*' | sed -n 's/^ii //p'");
        let all = |revision: u8| {
            let line = |name| format!("{name} {}-{revision}", env!("CARGO_PKG_VERSION"));
            ["kubectl-pcie", "pcie-agent", "pcie-cluster", "pcie-dra"].map(line).join("\n")
        };
        // apt reads each package several times, and the shared folder is slow.
        lab.defer("rm -r /tmp/deb")?;
        lab.sh("cd /lab; cp --parents deb/1/Packages deb/[12]/*.deb /tmp")?;
        lab.write("/etc/apt/sources.list", "deb [trusted=yes] file:/tmp/deb/1 ./\n")?;
        lab.sh(&format!("{APT} update; {APT} install pcie-dra pcie-cluster kubectl-pcie; getent group pcie-agent"))?;
        equal(installed()?, all(1))?;
        mentions(&lab.sh("dpkg --list pcie-agent")?, &["PCIe passthrough for a Kubernetes node"])?;
        mentions(&lab.sh("dpkg --listfiles kubectl-pcie")?, &["/usr/share/doc/kubectl-pcie/copyright"])?;
        equal(lab.sh("systemctl is-active pcie-agent || true")?, "inactive")?;
        mentions(&lab.sh(&first_commands()?)?, &["pcie-gate.service is enabled", CARDS[0]])?;
        let (before, config) = (lab.hardware()?, bind(&CARDS[..1]));
        lab.configure(&config)?;
        let holder = lab.background("holder", &format!("{TOOL} hold {}", CARDS[0]))?;
        lab.await_state(CARDS[0], "open")?;

        let pids = || lab.sh("systemctl show --value --property=MainPID pcie-agent pcie-shim");
        let old = pids()?;
        lab.untouched(&CARDS[..1], || lab.sh(&format!("{APT} install /tmp/deb/2/*.deb")))?;
        equal(installed()?, all(2))?;
        let new = pids()?;
        ensure!(new.split_whitespace().all(|pid| pid != "0" && !old.contains(pid)), "no restart: {new}");
        equal(lab.sh(&format!("cat {CONFIG}"))?, config.trim_end())?;
        mentions(&lab.sh(&format!("ls -l /proc/{holder}/fd"))?, &["[vfio-device]"])?;

        lab.sh(&format!("systemctl stop holder; agentctl give-back; {APT} purge pcie-agent kubectl-pcie"))?;
        equal((installed()?, lab.hardware()?), (String::new(), before))?;
        let left = "pgrep -l 'pcie-(agent|shim)' || true; find /etc/systemd/system /usr/bin -name 'pcie-*'";
        equal(lab.sh(&format!("{left}; test ! -e {CONFIG}; test -e /var/lib/pcie-agent/state.json"))?, "")
    })
}
