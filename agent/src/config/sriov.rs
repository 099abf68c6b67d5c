//! The table `[[sriov]]`.

use std::fmt::Display;
use std::str::FromStr;

use pcie_vfio::{Guid, LinkState, Mac, VfSettings, VlanProtocol};

use super::value::{Table, Value};
use super::{Addresses, Error, SriovRule, VfRule, selector};

pub(super) const KEYS: &[&str] = &["match", "exclude", "vfs", "pf", "vf", "resize"];
#[rustfmt::skip]
const VF_KEYS: &[&str] = &[
    "mac", "guid", "mtu", "vlan", "qos", "vlan_protocol", "spoof_check", "trust", "min_tx_rate", "max_tx_rate",
    "link_state",
];

pub(super) fn parse(table: &Table<'_>, id: String) -> Result<SriovRule, Error> {
    let count = table.require("vfs", "8")?;
    let vfs =
        if count.text()?.eq_ignore_ascii_case("max") { None } else { Some(count.number(u16::MAX.into())?) };
    let (up, mtu) = match table.read("pf", |value| value.table(&["up", "mtu"]))? {
        Some(pf) => (pf.read("up", Value::flag)?, pf.read("mtu", mtu)?),
        None => (None, None),
    };
    let vf = table.read("vf", |value| vf_rule(&value.table(VF_KEYS)?, vfs, mtu))?.unwrap_or_default();
    Ok(SriovRule {
        origin: table.origin(),
        id,
        scope: selector::scope(table)?,
        vfs,
        resize: table.read("resize", Value::word)?,
        up: up.unwrap_or(true),
        mtu,
        vf: VfRule { mtu: vf.mtu.or(mtu), ..vf },
    })
}

fn mtu(value: Value<'_>) -> Result<u32, Error> {
    let too_small = || value.bad("no interface can have less than 68", "write it in bytes, such as 9000");
    Some(value.number(u16::MAX.into())?).filter(|mtu| *mtu >= 68).ok_or_else(too_small)
}

fn vf_rule(table: &Table<'_>, vfs: Option<u16>, pf_mtu: Option<u32>) -> Result<VfRule, Error> {
    let states = [("auto", LinkState::Auto), ("enable", LinkState::Enable), ("disable", LinkState::Disable)];
    let protocols = [("802.1q", VlanProtocol::Customer), ("802.1ad", VlanProtocol::Service)];
    let rate = |value: Value<'_>| value.number::<u32>(u32::MAX.into());
    let max_tx_rate = table.read("max_tx_rate", rate)?;
    let settings = VfSettings {
        mac: None,
        guid: None,
        vlan: table.get("vlan").filter(|value| !value.is_list()).map(vlan).transpose()?,
        qos: table.read("qos", |value| value.number(7))?,
        vlan_protocol: table.read("vlan_protocol", |value| value.choice(&protocols))?,
        spoof_check: table.read("spoof_check", Value::flag)?,
        trust: table.read("trust", Value::flag)?,
        min_tx_rate: table.read("min_tx_rate", |value| {
            at_most(value, rate(value)?, max_tx_rate.filter(|max| *max > 0), "max_tx_rate")
        })?,
        max_tx_rate,
        link_state: table.read("link_state", |value| value.choice(&states))?,
    };
    let unicast = |mac: &Mac| mac.0[0] & 1 == 0 && mac.0 != [0; 6];
    Ok(VfRule {
        macs: table.read("mac", |value| addresses(value, vfs, unicast))?,
        guids: table
            .read("guid", |value| addresses(value, vfs, |guid: &Guid| !matches!(guid.0, 0 | u64::MAX)))?,
        vlans: table
            .get("vlan")
            .filter(|value| value.is_list())
            .map_or(Ok(Vec::new()), |list| vlans(list, vfs))?,
        mtu: table.read("mtu", |value| at_most(value, mtu(value)?, pf_mtu, "pf.mtu"))?,
        settings,
    })
}

fn vlan(value: Value<'_>) -> Result<u16, Error> {
    value.number(4094)
}

fn vlans(list: Value<'_>, vfs: Option<u16>) -> Result<Vec<u16>, Error> {
    let all = list.items()?.into_iter().map(vlan).collect::<Result<Vec<_>, _>>()?;
    let help = "write one ID for all, or one for each VF, with 0 for no VLAN";
    match vfs {
        None => {
            Err(list.bad("with vfs = \"max\", VFs past its end would get no VLAN", "give `vfs` a number"))
        }
        Some(vfs) if usize::from(vfs) > all.len() => {
            Err(list.bad(format!("it lists {} IDs for {vfs} VFs", all.len()), help))
        }
        Some(_) => Ok(all),
    }
}

fn at_most(value: Value<'_>, own: u32, limit: Option<u32>, key: &str) -> Result<u32, Error> {
    let over =
        |limit| value.bad(format!("{own} is more than `{key}`, which is {limit}"), "change one of them");
    limit.filter(|limit| own > *limit).map_or(Ok(own), |limit| Err(over(limit)))
}

fn addresses<T: FromStr<Err: Display> + Display + PartialEq>(
    value: Value<'_>,
    vfs: Option<u16>,
    is_unicast: impl Fn(&T) -> bool,
) -> Result<Addresses<T>, Error> {
    if !value.is_list() && value.text()?.eq_ignore_ascii_case("stable") {
        return Ok(Addresses::Stable);
    }
    let (help, mut all) = ("write \"stable\", or one unicast address for each VF", Vec::new());
    for item in value.items()? {
        let address: T = item.parse(help)?;
        if !is_unicast(&address) {
            return Err(item.bad(format!("{address} is not a unicast address"), help));
        } else if all.contains(&address) {
            return Err(item.bad(format!("{address} is listed twice"), help));
        }
        all.push(address);
    }
    match vfs.filter(|vfs| usize::from(*vfs) > all.len()) {
        Some(vfs) => Err(value.bad(format!("it lists {} addresses for {vfs} VFs", all.len()), help)),
        None => Ok(Addresses::Listed(all)),
    }
}
