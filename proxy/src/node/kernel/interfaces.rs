//! The node's own addresses.

use std::{collections::HashSet, net::IpAddr};

use anyhow::Context;
use futures::TryStreamExt;
use nix::errno::Errno;
use rtnetlink::{
    LinkUnspec,
    packet_route::{
        AddressFamily,
        address::{AddressAttribute, AddressMessage},
        link::LinkAttribute,
    },
};

use super::{
    Routing,
    routing::{LINK, OURS, allow},
};
use crate::model::{Family, special_purpose};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Interfaces {
    /// Sorted; without loopback and link-local ones, or those on kube-proxy's link.
    pub addresses: Vec<IpAddr>,
    /// The Service addresses that kube-proxy's IPVS mode has put on its link.
    pub bound_by_kube_proxy: HashSet<IpAddr>,
    pub disabled_families: Vec<Family>,
}

impl Routing {
    pub async fn interfaces(&self) -> anyhow::Result<Interfaces> {
        let kube_proxy_link = self.link().await?.map(|link| link.header.index);
        let mut interfaces = Interfaces::default();
        let mut messages = self.handle.address().get().execute();
        while let Some(message) = messages.try_next().await.context("cannot list addresses")? {
            // On a point-to-point link, `Address` is the peer's.
            let address = (message.attributes.iter())
                .filter_map(|attribute| match attribute {
                    AddressAttribute::Local(address) => Some((0, *address)),
                    AddressAttribute::Address(address) => Some((1, *address)),
                    _ => None,
                })
                .min();
            match address
                .map(|(_, address)| address)
                .filter(|address| special_purpose(*address).is_none())
            {
                Some(address) if Some(message.header.index) == kube_proxy_link => {
                    interfaces.bound_by_kube_proxy.insert(address);
                }
                address => interfaces.addresses.extend(address),
            }
        }
        interfaces.addresses.sort();
        interfaces.addresses.dedup();
        interfaces
            .disabled_families
            .extend((!has_ipv6()).then_some(Family::V6));
        Ok(interfaces)
    }

    /// Takes Service addresses off kube-proxy's link.
    pub async fn unbind(&self, addresses: &[IpAddr]) -> anyhow::Result<()> {
        let Some(link) = self.link().await? else {
            return Ok(());
        };
        for &address in addresses {
            let mut message = AddressMessage::default();
            message.header.index = link.header.index;
            (message.header.family, message.header.prefix_len) = match address {
                IpAddr::V4(_) => (AddressFamily::Inet, 32),
                IpAddr::V6(_) => (AddressFamily::Inet6, 128),
            };
            message.attributes.push(AddressAttribute::Local(address));
            let deleted = self.handle.address().del(message).execute().await;
            allow(Errno::EADDRNOTAVAIL, deleted)
                .with_context(|| format!("cannot take {address} off {LINK}"))?;
        }
        Ok(())
    }

    /// Makes the link that kube-proxy left ours, or deletes it if we need none.
    pub async fn inherit_link(&self, needed: bool) -> anyhow::Result<()> {
        let Some(index) = self.link().await?.map(|link| link.header.index) else {
            return Ok(());
        };
        let result = if needed {
            let mut link = LinkUnspec::new_with_index(index).build();
            link.attributes.push(LinkAttribute::Group(OURS.into()));
            self.handle.link().set(link).execute().await
        } else {
            self.handle.link().del(index).execute().await
        };
        allow(Errno::ENODEV, result).with_context(|| format!("cannot change the link {LINK}"))
    }
}

/// Our IPv6 routes go through the loopback device.
pub(super) fn has_ipv6() -> bool {
    let disabled = std::fs::read_to_string("/proc/sys/net/ipv6/conf/lo/disable_ipv6");
    disabled.is_ok_and(|disabled| disabled.trim() == "0")
}
