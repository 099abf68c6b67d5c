//! Which functions a selector matches.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use pcie_vfio::{Address, Driver, Function, PciAddress};

use crate::config::{AddressPattern, Criterion, Selector, Test};
use crate::device::Host;
use crate::model::{FunctionRecord, Records, RequestError};

pub(super) struct Matcher<'a> {
    pub(super) host: Host<'a>,
    /// The kernel gives a name out again once its NIC is on VFIO. It goes on meaning that NIC.
    taken_names: BTreeMap<&'a str, Address>,
    /// Addresses, with the domain zeroed, that more than one domain has.
    shared: BTreeSet<Address>,
    /// By their PF.
    vfs: BTreeMap<Address, Vec<&'a Function>>,
}

/// What a selector is for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    /// An ambiguous address matches nothing.
    Take,
    /// An ambiguous address matches all that it could mean.
    Spare,
    /// A PF keeps its interface, so a live name is never shadowed.
    Parent,
}

impl<'a> Matcher<'a> {
    pub(super) fn new(host: Host<'a>) -> Self {
        let Host { inventory, records } = host;
        let taken = records.functions.iter().filter(|(address, record)| {
            !record.interfaces.is_empty()
                && record.original.is_some()
                && inventory.functions.get(address).is_some_and(|f| f.on_vfio())
        });
        let taken_names = taken
            .flat_map(|(address, record)| record.interfaces.iter().map(|name| (name.as_str(), *address)));
        let elsewhere =
            inventory.functions.keys().filter_map(|address| address.pci()).filter(|it| it.domain != 0);
        let mut seen = BTreeSet::new();
        let shared = elsewhere.map(|address| Address::from(PciAddress { domain: 0, ..address }));
        let shared =
            shared.filter(|short| inventory.functions.contains_key(short) | !seen.insert(*short)).collect();
        let mut vfs = BTreeMap::<_, Vec<_>>::new();
        for function in inventory.functions.values() {
            function.vf.inspect(|vf| vfs.entry(vf.parent).or_default().push(&**function));
        }
        Self { host, taken_names: taken_names.collect(), shared, vfs }
    }

    /// Everything that a short address could mean, if that is more than one function.
    pub(super) fn ambiguous(&self, pattern: AddressPattern) -> Option<Vec<Address>> {
        let meant = self.host.inventory.functions.keys().copied().filter(|address| pattern.matches(*address));
        (pattern.short && self.shared.iter().any(|short| pattern.matches(*short))).then(|| meant.collect())
    }

    pub(super) fn find(&self, selectors: &[Selector], role: Role) -> impl Iterator<Item = &'a Function> {
        let candidates = selectors.iter().flat_map(|selector| self.candidates(selector, role));
        let once =
            candidates.sorted_by_key(|it| it.address).dedup_by(|one, other| one.address == other.address);
        once.filter(move |it| self.any(selectors, it, role))
    }

    /// Those that it could match. A host with many VFs has many rules, and each is for the VFs of a few PFs.
    pub(super) fn candidates(&self, selector: &Selector, role: Role) -> Vec<&'a Function> {
        match selector.0.iter().find(|criterion| matches!(criterion.0[0], Test::Parent(_))) {
            Some(parent) => {
                self.vfs.values().filter(|vfs| self.all([parent], vfs[0], role)).flatten().copied().collect()
            }
            None => self.host.inventory.functions.values().map(|it| &**it).collect(),
        }
    }

    pub(super) fn any(&self, selectors: &[Selector], function: &Function, role: Role) -> bool {
        function.readable
            && !function.address.is_mdev()
            && selectors.iter().any(|selector| self.all(&selector.0, function, role))
    }

    pub(super) fn all<'c>(
        &self,
        criteria: impl IntoIterator<Item = &'c Criterion>,
        function: &Function,
        role: Role,
    ) -> bool {
        criteria.into_iter().all(|criterion| criterion.0.iter().any(|test| self.test(test, function, role)))
    }

    pub(super) fn test(&self, test: &Test, function: &Function, role: Role) -> bool {
        let record = || self.host.records.functions.get(&function.address);
        match test {
            Test::Address(pattern) => {
                pattern.matches(function.address)
                    && (role == Role::Spare || self.ambiguous(*pattern).is_none())
            }
            Test::Id(vendor, device) => {
                vendor.is_none_or(|vendor| vendor == function.id.vendor)
                    && device.is_none_or(|device| device == function.id.device)
            }
            Test::Class(prefix, digits) => function.class.0 >> (24 - 4 * digits) == *prefix,
            Test::Interface(pattern) => {
                let mut named =
                    record().into_iter().flat_map(|it| &it.interfaces).filter(|name| pattern.matches(name));
                let own = |taken: &Address| *taken == function.address || function.on_vfio();
                named.any(|name| role != Role::Take || self.taken_names.get(name.as_str()).is_none_or(own))
            }
            Test::Serial(wanted) => record().is_some_and(|record| record.fingerprint.has_serial(wanted)),
            Test::Slot(slot) => {
                self.host.inventory.slot_of(function).is_some_and(|own| own.eq_ignore_ascii_case(slot))
            }
            Test::Parent(selector) => {
                let parent = function.vf.and_then(|vf| self.host.inventory.functions.get(&vf.parent));
                parent.is_some_and(|parent| {
                    self.all(&selector.0, parent, if role == Role::Spare { role } else { Role::Parent })
                })
            }
            Test::Vf(ranges) => {
                function.vf.is_some_and(|vf| ranges.iter().any(|range| range.contains(&vf.index)))
            }
            Test::Numa(node) => function.numa == Some(*node),
            Test::LinkType(link_type) => self.host.link_type(function) == Some(*link_type),
            Test::Rdma(rdma) => record().is_some_and(|record| record.rdma == *rdma),
            Test::Pkey(pkey) => record().is_some_and(|record| record.pkey == Some(*pkey)),
            Test::AcpiIndex(index) => function.acpi_index == Some(*index),
            Test::MediatedParent(parent) => parent.address() == Some(function.address),
            Test::BoundTo(driver) => {
                // `vfio_pci` is the module's name, and what people remember.
                let first = record().and_then(|record| record.bound_to.as_ref()).or(function.driver.as_ref());
                let dashed = |driver: &Driver| driver.as_str().replace('_', "-");
                first.map(dashed) == Some(dashed(driver))
            }
        }
    }
}

/// The known interface whose name is most like this one.
pub(crate) fn similar_interface(records: &Records, name: &str) -> Option<String> {
    let names = records.functions.values().flat_map(|record| &record.interfaces);
    let scored =
        names.map(|known| (strsim::damerau_levenshtein(&name.to_lowercase(), &known.to_lowercase()), known));
    scored.min().filter(|(distance, known)| *distance <= 2 && *known != name).map(|(_, known)| known.clone())
}

/// The function that an operator's address, UUID, interface name or serial stands for, present or remembered.
pub(crate) fn find_function(host: Host<'_>, text: &str) -> Result<Address, RequestError> {
    let (Host { inventory, records }, node, text) = (host, &host.records.node, text.trim());
    let is_known =
        |it: &Address| inventory.has(*it) || records.functions.contains_key(it) || node.cordons.contains(it);
    let found: BTreeSet<_> = match AddressPattern::parse(text) {
        Err(_) if text.parse::<Address>().is_ok() => text.parse().into_iter().filter(is_known).collect(),
        Ok(pattern) => {
            let displaced = node.displaced.iter().map(|(was, _)| &was.address);
            let noted = node.cordons.iter().chain(node.forced.keys()).chain(displaced);
            let known = inventory.functions.keys().chain(records.functions.keys()).chain(noted);
            known.copied().filter(|address| pattern.matches(*address)).collect()
        }
        Err(error) => {
            let with = |test: &dyn Fn(&FunctionRecord) -> bool| {
                let found = records.functions.iter().filter(|(_, record)| test(record));
                Some(BTreeSet::from_iter(found.map(|(address, _)| *address)))
                    .filter(|found| !found.is_empty())
            };
            let by_name = with(&|record| record.interfaces.iter().any(|it| it == text));
            match by_name.or_else(|| with(&|record| record.fingerprint.has_serial(text))) {
                None if text.contains(':') => return Err(RequestError::BadAddress(error.to_string())),
                found => found.unwrap_or_default(),
            }
        }
    };
    match Vec::from_iter(found)[..] {
        [address] => Ok(address),
        [] => Err(RequestError::NoSuchDevice(text.into(), similar_interface(records, text))),
        ref several => Err(RequestError::Ambiguous(text.into(), several.into())),
    }
}
