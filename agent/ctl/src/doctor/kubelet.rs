//! The kubelet's version, our registration with it, and the admission gate.

use super::files::Version;
use super::{Check, Finding, Host};

pub(super) fn check(host: &Host) -> Vec<Finding> {
    let files = &host.files;
    let version = ["kubelet", "k3s"].into_iter().find_map(|program| files.version_of(program));
    if version.is_none() && !files.exists("/var/lib/kubelet") {
        return vec![Check("kubelet").info("none found", "pools need one; [[bind]] and [[sriov]] do not")];
    }
    let pools = &host.status.pools;
    let cdi = pools.is_empty() || pools.iter().any(|pool| pool.inject == "cdi");
    let mut findings = vec![judge(version, cdi, pools.iter().any(|pool| pool.serve == "dra"))];
    findings.extend((pools.is_empty() || pools.iter().any(|pool| pool.serve != "dra")).then(|| gate(host)));
    findings
}

fn judge(version: Option<Version>, cdi: bool, dra: bool) -> Finding {
    let check = Check("kubelet");
    let Some(version @ (major, minor)) = version else {
        return check.info("its version is unknown", "it must be 1.26 or later; 1.29 for CDI, 1.34 for DRA");
    };
    let name = format!("version {major}.{minor}");
    if version < (1, 26) {
        check.fail(format!("{name} is too old"), "upgrade to 1.26 or later")
    } else if dra && version < (1, 34) {
        check.fail(format!("{name} is too old for DRA"), "upgrade to 1.34, or remove `serve = \"dra\"`")
    } else if cdi && version < (1, 29) {
        check.fail(
            format!("{name} passes on no CDI names"),
            "upgrade to 1.29, or give pools `inject = \"paths\"`",
        )
    } else {
        check.ok(name)
    }
}

fn gate(host: &Host) -> Finding {
    let check = Check("gate");
    let units = "/etc/systemd/system";
    let links =
        host.files.names(units).into_iter().filter(|it| it.ends_with(".wants") || it.ends_with(".requires"));
    if links.into_iter().any(|dir| host.files.exists(&format!("{units}/{dir}/pcie-gate.service"))) {
        check.ok("pcie-gate.service is enabled")
    } else if host.files.exists("/var/lib/rancher/k3s") || host.files.exists("/var/lib/rancher/rke2") {
        check.info("it does not cover k3s and RKE2", "give pods with devices a controller that replaces them")
    } else {
        check.warn(
            "after a reboot the kubelet may fail pods for good before it hears of their devices",
            "run `systemctl enable pcie-gate`",
        )
    }
}

#[cfg(test)]
mod tests {
    use super::super::Level;
    use super::*;

    #[test]
    fn the_oldest_kubelet_depends_on_what_the_pools_use() {
        let fits = |minor, cdi, dra| judge(Some((1, minor)), cdi, dra).level == Level::Ok;
        assert!(!fits(25, false, false) && fits(26, false, false));
        assert!(!fits(28, true, false) && fits(29, true, false));
        assert!(!fits(33, true, true) && fits(34, true, true));
    }
}
