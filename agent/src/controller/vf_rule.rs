//! What the config asks of one VF.

use pcie_vfio::{Address, Function, Guid, LinkSettings, LinkType, Mac, Vf, VfSettings, VlanProtocol};
use sha2::{Digest, Sha256};

use super::Context;
use crate::config::{Addresses, SriovRule};
use crate::model::Issue;

#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct Wanted {
    pub(super) settings: VfSettings,
    pub(super) link: LinkSettings,
}

/// A locally administered address that stays the same from boot to boot and from release to release.
fn stable<const N: usize>(kind: &str, machine: &str, vf: Vf) -> [u8; N] {
    let digest = Sha256::digest(format!("pcie-agent {kind} {machine} {} {}", vf.parent, vf.index));
    std::array::from_fn(|at| if at == 0 { digest[0] & 0xfc | 0x02 } else { digest[at] })
}

fn pick<T: Copy>(addresses: &Option<Addresses<T>>, vf: Vf, stable: impl FnOnce() -> Option<T>) -> Option<T> {
    match addresses.as_ref()? {
        Addresses::Stable => stable(),
        Addresses::Listed(all) => all.get(usize::from(vf.index)).copied(),
    }
}

/// Without an address of the wrong kind for its PF.
pub(super) fn wanted(cx: &Context<'_>, rule: &SriovRule, pf: &Function, vf: Vf) -> Wanted {
    let (machine, link_type) = (cx.inventory.machine.as_deref(), cx.host().link_type(pf));
    let mac = pick(&rule.vf.macs, vf, || Some(Mac(stable("mac", machine?, vf))));
    let guid = pick(&rule.vf.guids, vf, || Some(Guid(u64::from_be_bytes(stable("guid", machine?, vf)))));
    let (mac, guid) = if link_type == Some(LinkType::Infiniband) { (None, guid) } else { (mac, None) };
    let mut settings = VfSettings { mac, guid, ..rule.vf.settings.clone() };
    match rule.vf.vlans.get(usize::from(vf.index)) {
        // Drivers refuse a priority or a protocol for a VF that has no VLAN.
        Some(0) => {
            settings = VfSettings {
                vlan: Some(0),
                qos: settings.qos.and(Some(0)),
                vlan_protocol: settings.vlan_protocol.and(Some(VlanProtocol::Customer)),
                ..settings
            }
        }
        listed => settings.vlan = listed.copied().or(settings.vlan),
    }
    Wanted { settings, link: LinkSettings { mtu: rule.vf.mtu, ..LinkSettings::default() } }
}

/// Reports what the rule asks for and this PF's VFs cannot have.
pub(super) fn check(cx: &mut Context<'_>, rule: &SriovRule, pf: Address) {
    let (macs, guids) = (&rule.vf.macs, &rule.vf.guids);
    let stable = *macs == Some(Addresses::Stable) || *guids == Some(Addresses::Stable);
    // A rule with both keys serves PFs of both kinds.
    let issue = match (cx.host().link_type(&cx.inventory.functions[&pf]), macs, guids) {
        _ if stable && cx.inventory.machine.is_none() => Issue::NoMachineId,
        (Some(own @ LinkType::Infiniband), Some(_), None) => Issue::WrongLinkType("mac", own),
        (Some(own @ LinkType::Ether), None, Some(_)) => Issue::WrongLinkType("guid", own),
        _ => return,
    };
    cx.problem(issue.at(pf).of(Some(&rule.origin)));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stable_address_is_local_unicast_and_never_changes() {
        let vf = |index| Vf { parent: "0000:3b:00.0".parse().unwrap(), index };
        let mac = |machine, index| Mac(stable("mac", machine, vf(index)));
        assert_eq!(mac("0123456789abcdef", 3).to_string(), "3e:ec:1d:b4:19:bc");
        assert_ne!(mac("0123456789abcdef", 3), mac("0123456789abcdee", 3));
        assert!((0..256).all(|index| mac("m", index).0[0] & 3 == 2));
        let guid = Guid(u64::from_be_bytes(stable("guid", "0123456789abcdef", vf(3))));
        assert_eq!(guid.to_string(), "02:1c:c8:7f:36:d9:91:7b");
    }
}
