//! Which VFIO driver the kernel names for a device.

use std::io::{BufRead, BufReader};

use glob::Pattern;

use crate::files::text;
use crate::{Driver, Function, Root};

/// The `vfio_pci:` aliases of the running kernel's variant drivers.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Aliases(Vec<(Pattern, Driver)>);

pub fn vfio_aliases(root: &Root) -> Aliases {
    let release = text(&root.join("proc/sys/kernel/osrelease")).ok().flatten().unwrap_or_default();
    let files = ["modules.alias", "modules.builtin.alias"]
        .map(|name| std::fs::File::open(root.join("lib/modules").join(&release).join(name)));
    let lines =
        files.into_iter().flatten().flat_map(|file| BufReader::new(file).lines().map_while(Result::ok));
    Aliases::parse(lines)
}

/// A driver's name has dashes where its module's has underscores, or not, as its author chose.
pub fn loaded_as(root: &Root, module: &Driver) -> Option<Driver> {
    let dashed = module.as_str().replace('_', "-").parse().ok();
    [Some(module.clone()), dashed].into_iter().flatten().find(|driver| root.has_driver(driver))
}

impl Aliases {
    fn parse(lines: impl Iterator<Item = String>) -> Self {
        let alias = |line: String| {
            let (pattern, module) = line.strip_prefix("alias vfio_pci:")?.trim_end().split_once(' ')?;
            Some((
                Pattern::new(pattern).ok()?,
                module.parse::<Driver>().ok().filter(|_| module != "vfio_pci")?,
            ))
        };
        let mut aliases = Vec::from_iter(lines.filter_map(alias));
        aliases.sort_by_key(|(pattern, _)| pattern.as_str().matches('*').count());
        Self(aliases)
    }

    pub fn modules(&self) -> impl Iterator<Item = &Driver> {
        self.0.iter().map(|(_, module)| module)
    }

    /// The module of the variant driver that fits best; none where plain vfio-pci is meant.
    pub fn variant(&self, function: &Function) -> Option<&Driver> {
        if self.0.is_empty() {
            return None;
        }
        let (id, subsystem, [_, base, sub, interface]) =
            (function.id, function.subsystem, function.class.0.to_be_bytes());
        let alias = format!(
            "v{:08X}d{:08X}sv{:08X}sd{:08X}bc{base:02X}sc{sub:02X}i{interface:02X}",
            id.vendor, id.device, subsystem.vendor, subsystem.device
        );
        self.0.iter().find(|(pattern, _)| pattern.matches(&alias)).map(|(_, module)| module)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_alias_with_the_fewest_wildcards_wins() {
        let file = "alias vfio_pci:v*d*sv*sd*bc*sc*i* vfio_pci\n\
                    alias vfio_pci:v000010DEd*sv*sd*bc*sc*i* broad_vfio_pci\n\
                    alias vfio_pci:v000010DEd00002941sv*sd*bc*sc*i* nvgrace_gpu_vfio_pci\n\
                    alias pci:v00008086d*sv*sd*bc*sc*i* igb";
        let aliases = Aliases::parse(file.lines().map(String::from));
        let variant = |id: &str| {
            let function =
                Function { id: id.parse().unwrap(), ..Function::unreadable("0:1:0.0".parse().unwrap()) };
            aliases.variant(&function).map(ToString::to_string)
        };
        assert_eq!(variant("10de:2941").as_deref(), Some("nvgrace_gpu_vfio_pci"));
        assert_eq!(variant("10de:2330").as_deref(), Some("broad_vfio_pci"));
        assert_eq!(variant("8086:10c9"), None);
    }
}
