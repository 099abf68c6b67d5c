//! The tables under `match` and `exclude`.

use std::fmt;
use std::ops::RangeInclusive;

use derive_more::Display;
use itertools::Itertools;
use pcie_vfio::{Address, DeviceId, Driver, LinkType, Parent, PciAddress};

use super::Error;
use super::value::{Table, Value};
use crate::model::{list, printable};

#[rustfmt::skip]
const KEYS: &[&str] = &[
    "id", "address", "class", "interface", "serial", "slot", "parent", "vf", "numa", "bound_to", "link_type", "rdma",
    "pkey", "acpi_index", "mediated_parent",
];
const LINK_TYPES: &[(&str, LinkType)] = &[
    ("ether", LinkType::Ether),
    ("eth", LinkType::Ether),
    ("ethernet", LinkType::Ether),
    ("infiniband", LinkType::Infiniband),
    ("ib", LinkType::Infiniband),
];
const CLASSES: &[(&str, &str)] =
    &[("network", "02"), ("display", "03"), ("nvme", "0108"), ("accelerator", "12")];

/// Which functions a rule names.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Scope {
    pub(crate) include: Vec<Selector>,
    pub(crate) exclude: Vec<Selector>,
}

/// All of its criteria must hold.
#[derive(Debug, Clone, PartialEq, Display)]
#[display("{}", _0.iter().map(|criterion| criterion.0.iter().format(" or ")).format(", and "))]
pub(crate) struct Selector(pub(crate) Vec<Criterion>);

/// One key: any of its tests must hold.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Criterion(pub(crate) Vec<Test>);

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Test {
    Address(AddressPattern),
    /// The vendor and the device.
    Id(Option<u16>, Option<u16>),
    /// The leading hex digits, and how many they are.
    Class(u32, usize),
    Interface(NamePattern),
    Serial(String),
    Slot(String),
    Parent(Selector),
    Vf(Vec<RangeInclusive<u16>>),
    Numa(u32),
    BoundTo(Driver),
    LinkType(LinkType),
    Rdma(bool),
    Pkey(u16),
    AcpiIndex(u32),
    MediatedParent(Parent),
}

/// An address, perhaps without its domain.
#[derive(Debug, Clone, Copy, PartialEq, Display)]
#[display("{}", &address.to_string()[if *short { "0000:".len() } else { 0 }..])]
pub(crate) struct AddressPattern {
    address: PciAddress,
    pub(crate) short: bool,
}

impl AddressPattern {
    pub(crate) fn parse(text: &str) -> Result<Self, pcie_vfio::ParseError> {
        text.parse().map(|address| Self { address, short: false }).or_else(|error| {
            format!("0:{text}").parse().map(|address| Self { address, short: true }).map_err(|_| error)
        })
    }

    pub(crate) fn matches(self, address: Address) -> bool {
        address
            .pci()
            .is_some_and(|it| self.address == if self.short { PciAddress { domain: 0, ..it } } else { it })
    }

    pub(super) fn covers(self, other: Self) -> bool {
        self.matches(other.address.into())
    }

    pub(super) fn read(value: Value<'_>) -> Result<Self, Error> {
        let text = value.text()?;
        let help = if text.contains('#') { RANGE_HELP } else { "copy it from `agentctl list` or `lspci -D`" };
        Self::parse(text).map_err(|error| value.bad(error, help))
    }
}

/// An interface's name, or a shell pattern for several.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct NamePattern {
    pub(crate) text: String,
    /// None for a plain name.
    glob: Option<glob::Pattern>,
}

impl NamePattern {
    /// Whether it is sure to match all that the other does.
    pub(super) fn covers(&self, other: &Self) -> bool {
        self == other || (other.glob.is_none() && self.matches(&other.text))
    }

    pub(crate) fn matches(&self, name: &str) -> bool {
        self.text == name || self.glob.as_ref().is_some_and(|glob| glob.matches(name))
    }
}

const RANGE_HELP: &str =
    "name the PF under `parent` and the indexes under `vf`, as in { parent = \"ens1f0\", vf = \"0-3\" }";

pub(super) fn scope(table: &Table<'_>) -> Result<Scope, Error> {
    let value = table.require("match", "{ id = \"10de:2330\" }")?;
    let include = parse_all(value)?;
    if include.is_empty() {
        return Err(value.bad("the list is empty", "add a selector, such as { id = \"10de:2330\" }"));
    }
    Ok(Scope { include, exclude: table.read("exclude", parse_all)?.unwrap_or_default() })
}

fn parse_all(value: Value<'_>) -> Result<Vec<Selector>, Error> {
    value.items()?.into_iter().map(|table| parse(table, true)).collect()
}

fn parse(value: Value<'_>, may_have_parent: bool) -> Result<Selector, Error> {
    let table = value.table(KEYS)?;
    let mut criteria = Vec::new();
    for key in KEYS {
        let Some(value) = table.get(key) else { continue };
        let items = value.items()?;
        let tests = match *key {
            _ if items.is_empty() => {
                return Err(value.bad("the list is empty", "add a value, or remove the key"));
            }
            "parent" | "vf" if !may_have_parent => {
                return Err(value.bad("a PF is no VF itself", "move the key out of the `parent` table"));
            }
            "vf" => vec![Test::Vf(ranges(&items)?)],
            _ => items.into_iter().map(|item| test(key, item)).collect::<Result<_, _>>()?,
        };
        criteria.push(Criterion(tests));
    }
    if criteria.is_empty() {
        return Err(value
            .bad("an empty table would match every device", "add a selector, such as id = \"10de:2330\""));
    }
    Ok(Selector(criteria))
}

fn test(key: &str, value: Value<'_>) -> Result<Test, Error> {
    let alone = |test| Selector(vec![Criterion(vec![test])]);
    Ok(match key {
        "address" => Test::Address(AddressPattern::read(value)?),
        "id" => id(value)?,
        "class" => class(value)?,
        "interface" => interface(value)?,
        "serial" => Test::Serial(value.text()?.into()),
        "slot" => Test::Slot(value.text()?.into()),
        "numa" => Test::Numa(value.number(4095)?),
        "bound_to" => Test::BoundTo(value.parse("see `lspci -k`")?),
        "link_type" => Test::LinkType(value.choice(LINK_TYPES)?),
        "rdma" => Test::Rdma(value.flag()?),
        "pkey" => Test::Pkey(DeviceId::part(value.text()?).ok_or_else(|| {
            value.bad("it is not up to four hex digits", "write it as sysfs does, such as \"0x8001\"")
        })?),
        "acpi_index" => Test::AcpiIndex(value.number(u32::MAX.into())?),
        "mediated_parent" => Test::MediatedParent(value.parse("see `agentctl list`")?),
        _ if value.is_table() => Test::Parent(parse(value, false)?),
        // No interface has a colon in its name.
        _ if value.text()?.contains(':') => Test::Parent(alone(Test::Address(AddressPattern::read(value)?))),
        _ => Test::Parent(alone(interface(value)?)),
    })
}

fn interface(value: Value<'_>) -> Result<Test, Error> {
    match value.text()? {
        name if name.contains('#') => Err(value.bad(format!("{name:?} has a range in it"), RANGE_HELP)),
        name if name.contains(|c: char| c.is_whitespace() || matches!(c, '/' | ':' | ',')) => {
            let help = "write several as a list, or as a pattern such as \"ens1f*\"";
            Err(value.bad(format!("{name:?} is not an interface's name"), help))
        }
        name => match glob::Pattern::new(&name.replace("[^", "[!").replace("**", "*")) {
            // A name can have a bracket in it.
            Err(error) if name.contains('*') => {
                Err(value.bad(error, "write it like \"ens1f*\" or \"ens[12]f0\""))
            }
            glob => {
                let glob = glob.ok().filter(|_| name.contains(['*', '?', '[']));
                Ok(Test::Interface(NamePattern { text: name.into(), glob }))
            }
        },
    }
}

/// What stands in square brackets, as `lspci -nn` prints IDs and classes; else the whole text.
fn bracketed(text: &str, fits: impl Fn(&str) -> bool) -> &str {
    let parts = text.split('[').skip(1).filter_map(|part| Some(part.split_once(']')?.0));
    parts.filter(|part| fits(part)).exactly_one().unwrap_or(text)
}

fn id(value: Value<'_>) -> Result<Test, Error> {
    let text = value.text()?;
    let part = |part: &str| if part.trim() == "*" { Some(None) } else { DeviceId::part(part).map(Some) };
    let pair =
        |text: &str| text.split_once(':').and_then(|(vendor, device)| Some((part(vendor)?, part(device)?)));
    match (pair(bracketed(text, |part| pair(part).is_some())), DeviceId::part(text)) {
        (Some((None, None)), _) => {
            Err(value.bad("*:* would match every device", "name the vendor or the device"))
        }
        (Some((vendor, device)), _) => Ok(Test::Id(vendor, device)),
        (None, Some(one)) => {
            let help = format!("write \"{one:04x}:*\" for the vendor or \"*:{one:04x}\" for the device");
            Err(value.bad(format!("{text} could be a vendor or a device"), help))
        }
        (None, None) => {
            let help = "write it as `lspci -nn` does, such as \"10de:2330\"";
            Err(value.bad(format!("{text:?} is not vendor:device"), help))
        }
    }
}

fn class(value: Value<'_>) -> Result<Test, Error> {
    let text = value.text()?.to_ascii_lowercase();
    let hex =
        |text: &str| matches!(text.len(), 2 | 4 | 6) && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    let named = CLASSES.iter().find(|(name, _)| *name == text);
    let digits = named.map_or_else(|| bracketed(&text, hex), |(_, digits)| digits);
    let digits = digits.strip_prefix("0x").unwrap_or(digits);
    let prefix = u32::from_str_radix(digits, 16).ok().filter(|_| hex(digits)).ok_or_else(|| {
        let names = list(CLASSES.iter().map(|(name, _)| name));
        let help = format!("write the digits in quotes, as in \"0302\", or one of {names}");
        value.bad(format!("{text:?} is neither a class's name nor 2, 4 or 6 hex digits"), help)
    })?;
    Ok(Test::Class(prefix, digits.len()))
}

fn ranges(items: &[Value<'_>]) -> Result<Vec<RangeInclusive<u16>>, Error> {
    let mut found = std::collections::BTreeMap::<u16, u16>::new();
    for value in items {
        for part in value.text()?.trim_start_matches('#').trim_end_matches(',').split(',').map(str::trim) {
            let (first, last) = part.split_once(['-', '–']).unwrap_or((part, part));
            let (Ok(first), Ok(last)) = (first.trim().parse(), last.trim().parse()) else {
                let why = format!("{part:?} is not an index from 0 to 65535, or a range of them");
                return Err(value.bad(why, "write it like \"0-3,6\""));
            };
            if first > last {
                return Err(
                    value.bad(format!("the range {part} is reversed"), format!("write {last}-{first}"))
                );
            }
            if found.range(..=last).next_back().is_some_and(|(_, end)| *end >= first) {
                return Err(value.bad(format!("{part} overlaps an earlier entry"), "name each VF once"));
            }
            found.insert(first, last);
        }
    }
    Ok(found.into_iter().map(|(first, last)| first..=last).collect())
}

/// In one spelling, however it was written. The store knows an `exclude` by this text.
impl fmt::Display for Test {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let part = |part: &Option<u16>| part.map_or("*".into(), |part| format!("{part:04x}"));
        match self {
            Self::Address(address) => write!(f, "address {address}"),
            Self::Id(vendor, device) => write!(f, "id {}:{}", part(vendor), part(device)),
            Self::Class(prefix, digits) => write!(f, "class {prefix:0digits$x}"),
            Self::Interface(name) => write!(f, "interface {}", printable(&name.text)),
            Self::Serial(serial) => write!(f, "serial {}", printable(serial)),
            Self::Slot(slot) => write!(f, "slot {}", printable(slot)),
            Self::Parent(parent) => write!(f, "parent with {parent}"),
            Self::Vf(ranges) => {
                let range = |range: &RangeInclusive<u16>| match range.clone().into_inner() {
                    (first, last) if first == last => first.to_string(),
                    (first, last) => format!("{first}-{last}"),
                };
                write!(f, "vf {}", ranges.iter().map(range).format(","))
            }
            Self::Numa(node) => write!(f, "numa {node}"),
            Self::BoundTo(driver) => write!(f, "bound_to {driver}"),
            Self::LinkType(link_type) => write!(f, "link_type {link_type}"),
            Self::Rdma(rdma) => write!(f, "rdma {rdma}"),
            Self::Pkey(pkey) => write!(f, "pkey {pkey:#06x}"),
            Self::AcpiIndex(index) => write!(f, "acpi_index {index}"),
            Self::MediatedParent(parent) => write!(f, "mediated_parent {parent}"),
        }
    }
}

impl Selector {
    pub(crate) fn tests(&self) -> impl Iterator<Item = &Test> {
        self.0.iter().flat_map(|criterion| &criterion.0)
    }
}
