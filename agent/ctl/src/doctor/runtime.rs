//! The container runtime: CDI and locked memory.

use glob::Pattern;
use toml_edit::{DocumentMut, Item};

use super::files::{Files, Version};
use super::{Check, Finding, Host, Level};

const CONTAINERD_CONFIGS: [&str; 3] = [
    "/var/lib/rancher/k3s/agent/etc/containerd/config.toml",
    "/var/lib/rancher/rke2/agent/etc/containerd/config.toml",
    "/etc/containerd/config.toml",
];

pub(super) fn check(host: &Host) -> Vec<Finding> {
    let files = &host.files;
    let config = CONTAINERD_CONFIGS.into_iter().find(|path| files.exists(path));
    let containerd = files.pid_of("containerd");
    let crio = files.pid_of("crio");
    let (name, pid, cdi) = if crio.is_some() || (containerd.is_none() && files.exists("/etc/crio")) {
        ("crio", crio, Check("cdi").ok("CRI-O has it on"))
    } else if containerd.is_some() || config.is_some() {
        ("containerd", containerd, containerd_cdi(host, config.unwrap_or(CONTAINERD_CONFIGS[2])))
    } else {
        return vec![
            Check("cdi").info("found neither containerd nor CRI-O", "pools need one; [[bind]] does not"),
        ];
    };
    [cdi].into_iter().chain(pid.and_then(|pid| memlock(files, name, pid))).collect()
}

fn containerd_cdi(host: &Host, path: &str) -> Finding {
    let check = Check("cdi");
    let configs = match configs(&host.files, path) {
        Ok(configs) => configs,
        Err(broken) => {
            return check.warn(format!("{broken} is not valid TOML"), "`containerd config dump` says why");
        }
    };
    let setting = configs.iter().rev().find_map(|config| find(config.as_item(), "enable_cdi")?.as_bool());
    // Only containerd 2 reads format 3.
    let format_3 = configs.iter().any(|config| config.get("version").and_then(Item::as_integer) >= Some(3));
    let version = if format_3 { Some((2, 0)) } else { host.files.version_of("containerd") };
    let needed = host.status.pools.iter().any(|pool| pool.inject == "cdi");
    cdi(setting, version, if needed { Level::Fail } else { Level::Warn }, path)
}

fn cdi(setting: Option<bool>, version: Option<Version>, level: Level, path: &str) -> Finding {
    let check = Check("cdi");
    let otherwise = "or give the pools `inject = \"paths\"`";
    let help =
        format!("set `enable_cdi = true` for the CRI plugin in {path} and restart containerd, {otherwise}");
    match (setting, version) {
        (_, Some(version)) if version < (1, 7) => {
            check.found(level, "containerd before 1.7 has no CDI", format!("upgrade it, {otherwise}"))
        }
        (Some(true), _) | (None, Some((2.., _))) => check.ok("containerd has it on"),
        (None, None) => {
            check.warn("containerd's config does not switch it on, and before 2.0 it is off", help)
        }
        _ => {
            check.found(level, "containerd has it off, so containers would start without their devices", help)
        }
    }
}

/// The main file, then those that it imports; or the path of one that is broken.
fn configs(files: &Files, path: &str) -> Result<Vec<DocumentMut>, String> {
    let parse =
        |path: &str| files.read(path).unwrap_or_default().parse::<DocumentMut>().or(Err(path.to_owned()));
    let mut configs = vec![parse(path)?];
    let imports = configs[0].get("imports").and_then(Item::as_array).cloned().unwrap_or_default();
    for import in imports.iter().filter_map(|import| import.as_str()) {
        let import = std::path::Path::new(path).with_file_name(import).display().to_string();
        let (dir, pattern) = import.rsplit_once('/').unwrap_or_default();
        let Ok(pattern) = Pattern::new(pattern) else { continue };
        for name in files.names(dir).iter().filter(|name| pattern.matches(name)) {
            configs.push(parse(&format!("{dir}/{name}"))?);
        }
    }
    Ok(configs)
}

/// At any depth: the CRI plugin's name differs between versions.
fn find<'a>(item: &'a Item, key: &str) -> Option<&'a Item> {
    let table = item.as_table_like()?;
    table.get(key).or_else(|| table.iter().find_map(|(_, item)| find(item, key)))
}

/// Containers inherit the runtime's limit, and VFIO counts all memory that is mapped for DMA against it.
fn memlock(files: &Files, runtime: &str, pid: u32) -> Option<Finding> {
    let check = Check("memlock");
    let limits = files.read(&format!("/proc/{pid}/limits"))?;
    let limit =
        limits.lines().find_map(|line| line.strip_prefix("Max locked memory"))?.split_whitespace().next()?;
    Some(match limit.parse::<u64>() {
        Err(_) => check.ok(format!("{runtime} sets no limit")),
        Ok(bytes) => check.warn(
            format!("containers inherit {} KiB from {runtime}, and cannot map more for DMA", bytes >> 10),
            format!("give such pods the capability IPC_LOCK, or {runtime}'s unit `LimitMEMLOCK=infinity`"),
        ),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cdi_follows_containerds_version_unless_its_config_says() {
        let on =
            |setting, version| cdi(setting, Some(version), Level::Fail, "config.toml").level == Level::Ok;
        assert!(!on(Some(true), (1, 6)));
        assert!(!on(None, (1, 7)));
        assert!(on(Some(true), (1, 7)));
        assert!(on(None, (2, 1)));
        assert!(!on(Some(false), (2, 1)));
    }
}
