//! Interfaces, with their addresses and routes in every table.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;

use netlink_packet_core::NLM_F_DUMP;
use netlink_packet_route::AddressFamily;
use netlink_packet_route::RouteNetlinkMessage::{
    GetAddress, GetLink, GetNsId, GetRoute, NewAddress, NewLink, NewNsId, NewRoute,
};
use netlink_packet_route::address::{AddressAttribute, AddressMessage};
use netlink_packet_route::link::{InfoKind, LinkAttribute, LinkExtentMask, LinkInfo, LinkMessage, Prop};
use netlink_packet_route::nsid::{NsidAttribute, NsidMessage};
use netlink_packet_route::route::{RouteAddress, RouteAttribute, RouteMessage, RouteType};

use super::netlink::request;
use crate::{Link, LinkUse, Mac, Network};

pub(super) fn read() -> io::Result<Network> {
    let mut links = BTreeMap::new();
    let mut all = LinkMessage::default();
    all.attributes.push(LinkAttribute::ExtMask(vec![LinkExtentMask::SkipStats]));
    request(GetLink(all), NLM_F_DUMP, |reply| {
        if let NewLink(message) = reply {
            links.insert(message.header.index, link(message));
        }
    })?;
    let mut note = |index, used| {
        if let Some((_, link)) = links.get_mut(&index) {
            link.used = link.used.max(Some(used));
        }
    };
    for family in [AddressFamily::Inet, AddressFamily::Inet6] {
        let mut addresses = AddressMessage::default();
        addresses.header.family = family;
        request(GetAddress(addresses), NLM_F_DUMP, |reply| {
            let NewAddress(message) = reply else { return };
            for attribute in message.attributes {
                if let AddressAttribute::Address(address) = attribute
                    && !link_local(address)
                {
                    note(message.header.index, LinkUse::Address(address));
                }
            }
        })?;
        let mut routes = RouteMessage::default();
        routes.header.address_family = family;
        request(GetRoute(routes), NLM_F_DUMP, |reply| {
            let NewRoute(route) = reply else { return };
            let Some(used) = route_use(&route) else { return };
            for attribute in route.attributes {
                match attribute {
                    RouteAttribute::Oif(index) => note(index, used),
                    RouteAttribute::MultiPath(hops) => {
                        hops.iter().for_each(|hop| note(hop.interface_index, used))
                    }
                    _ => {}
                }
            }
        })?;
    }
    Ok(links.into_values().collect())
}

/// A namespace that has no ID here, or that goes meanwhile, is passed over. A pod's has one through
/// its veth.
pub(super) fn foreign_uppers() -> BTreeMap<String, String> {
    let mut namespaces = Vec::new();
    let _ = request(GetNsId(NsidMessage::default()), NLM_F_DUMP, |reply| {
        if let NewNsId(message) = reply {
            namespaces.extend(message.attributes.iter().filter_map(|attribute| match attribute {
                NsidAttribute::Id(id) => Some(*id),
                _ => None,
            }));
        }
    });
    let mut uppers = BTreeMap::new();
    for namespace in namespaces {
        let mut all = LinkMessage::default();
        all.attributes.push(LinkAttribute::IfNetnsId(namespace));
        let _ = request(GetLink(all), NLM_F_DUMP, |reply| {
            let NewLink(message) = reply else { return };
            let lower = lower_elsewhere(&message).and_then(|index| nix::net::if_::if_indextoname(index).ok());
            uppers.extend(lower.map(|lower| (lower.to_string_lossy().into_owned(), link(message).0)));
        });
    }
    uppers
}

/// The index of the interface that this one is stacked on, if that is in another namespace.
fn lower_elsewhere(message: &LinkMessage) -> Option<u32> {
    use InfoKind::{IpVlan, IpVtap, MacVlan, MacVtap, Vlan};
    let (mut stacked, mut elsewhere, mut lower) = (false, false, None);
    for attribute in &message.attributes {
        match attribute {
            LinkAttribute::LinkInfo(infos) => {
                stacked = infos
                    .iter()
                    .any(|info| matches!(info, LinkInfo::Kind(IpVlan | IpVtap | MacVlan | MacVtap | Vlan)));
            }
            LinkAttribute::LinkNetNsId(_) => elsewhere = true,
            LinkAttribute::Link(index) => lower = Some(*index),
            _ => {}
        }
    }
    lower.filter(|_| stacked && elsewhere)
}

fn link(message: LinkMessage) -> (String, Link) {
    let (mut name, mut link) = (String::new(), Link::default());
    for attribute in message.attributes {
        match attribute {
            LinkAttribute::IfName(found) => name = found,
            LinkAttribute::PermAddress(bytes) => link.permanent_mac = bytes.try_into().ok().map(Mac),
            LinkAttribute::PropList(properties) => {
                link.altnames.extend(properties.into_iter().filter_map(|property| match property {
                    Prop::AltIfName(name) => Some(name),
                    _ => None,
                }));
            }
            _ => {}
        }
    }
    (name, link)
}

/// Every interface that is up has link-local and multicast routes, in use or not.
fn route_use(route: &RouteMessage) -> Option<LinkUse> {
    let to = route.attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Destination(RouteAddress::Inet(address)) => Some(IpAddr::V4(*address)),
        RouteAttribute::Destination(RouteAddress::Inet6(address)) => Some(IpAddr::V6(*address)),
        _ => None,
    });
    match to {
        _ if route.header.kind != RouteType::Unicast => None,
        None => Some(LinkUse::DefaultRoute),
        Some(to) => (!link_local(to) && !to.is_multicast()).then_some(LinkUse::Route),
    }
}

fn link_local(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    }
}
