//! The installed package: who may use it, its sandbox, and what it leaves behind.

use anyhow::{Context, Result, ensure};

use super::rules::{GPU, VF, bind, pool, vf_pool};
use crate::expect::{equal, mentions};
use crate::lab::Lab;
use crate::machine::{CARDS, DRIVES};
use crate::product::CONFIG;

pub(super) fn the_group_may_only_read_and_others_cannot_connect(lab: &Lab) -> Result<()> {
    lab.configure(&pool(GPU, &CARDS[..1]))?;
    let run = |groups: &str, arguments: &str| {
        lab.try_sh(&format!("setpriv --reuid=1000 --regid=1000 {groups} agentctl {arguments}"))
    };
    let member = "--groups=$(getent group pcie-agent | cut -d: -f3)";
    mentions(&run(member, "status")?.stdout, &[GPU])?;
    for change in [
        "apply",
        "give-back",
        "capture /tmp/hollow.tar.gz",
        &format!("cordon {}", CARDS[0]),
        &format!("bind {}", DRIVES[0]),
    ] {
        equal((change, run(member, change)?.code), (change, Some(3)))?;
    }
    let outsider = run("--clear-groups", "status")?;
    equal((outsider.code, &*outsider.stdout), (Some(3), ""))?;
    lab.await_state(CARDS[0], "free")?;
    equal(lab.sh(&format!("stat -c '%a %U' /dev/vfio/{}", lab.group(CARDS[0])?))?, "600 root")?;

    lab.defer(&format!("chmod 644 {CONFIG}"))?;
    lab.sh(&format!("chmod 666 {CONFIG}"))?;
    mentions(&lab.ctl_exits(2, "apply")?, &[CONFIG, "chmod"])
}

pub(super) fn the_units_are_sandboxed(lab: &Lab) -> Result<()> {
    for (unit, limit) in [
        ("pcie-agent", 4.0),
        ("pcie-shim", 2.0),
        ("pcie-gate", 2.0),
        ("pcie-dra", 2.0),
        ("pcie-cluster", 2.0),
    ] {
        let report = lab.sh(&format!("systemd-analyze security {unit}.service"))?;
        let verdict =
            report.lines().last().and_then(|line| line.rsplit(": ").next()).context("no verdict")?;
        let exposure: f64 = verdict.split(' ').next().unwrap_or_default().parse()?;
        println!("systemd-analyze security gives {unit} {exposure}");
        ensure!(exposure <= limit, "{unit} is above {limit}:\n{report}");
    }
    Ok(())
}

pub(super) fn p9_give_back_and_removal_leave_the_host_as_it_was(lab: &Lab) -> Result<()> {
    let generated = "find /run/cdi /run/k8s.cni.cncf.io /etc/udev/rules.d /etc/systemd/system ! -type d
                     find /var/lib/kubelet/device-plugins -type s ! -name kubelet.sock";
    let leftovers = || lab.sh(&format!("{{ {generated}; }} | grep -e pcie -e example || true"));
    let before = lab.hardware()?;
    let config = vf_pool(2) + &pool(GPU, &CARDS[..1]) + "early = true\n" + &bind(&DRIVES[..1]);
    lab.offer(&config, &[(VF, 2), (GPU, 1)])?;
    mentions(&leftovers()?, &["/run/cdi/", "/devinfo/", "/etc/udev/rules.d/"])?;

    lab.sh("agentctl give-back --timeout 150s")?;
    lab.uninstall()?;
    equal(lab.hardware()?, before)?;
    equal(leftovers()?, "")?;
    equal(lab.sh("pgrep -l 'pcie-(agent|shim)' || true")?, "")
}

pub(super) fn p1_removing_the_package_touches_no_device(lab: &Lab) -> Result<()> {
    lab.configure(&(vf_pool(2) + &pool(GPU, &CARDS[..1])))?;
    let taken = lab.hardware()?;
    lab.uninstall()?;
    equal(lab.hardware()?, taken)
}
