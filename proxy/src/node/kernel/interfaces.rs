//! The node's own addresses.

use std::{collections::HashSet, net::IpAddr};

use anyhow::Context;
use futures::TryStreamExt;
use ipnet::IpNet;
use rtnetlink::packet_route::address::AddressAttribute;

use super::{Routing, rules::RoutingRule};
use crate::model::{Family, special_purpose};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Interfaces {
    /// Sorted; without loopback and link-local ones, or those on kube-proxy's link.
    pub addresses: Vec<IpAddr>,
    /// The Service addresses that kube-proxy's IPVS mode has put on its link.
    pub bound_by_kube_proxy: HashSet<IpAddr>,
    pub disabled_families: Vec<Family>,
}

/// How the node is routed, as far as that decides what IPVS may serve.
#[derive(Clone, Debug, Default)]
pub(crate) struct Topology {
    /// The networks that the node is attached to. Sorted.
    pub subnets: Vec<IpNet>,
    /// Other programs' routing rules.
    pub rules: Vec<RoutingRule>,
}

impl Routing {
    pub async fn interfaces(&self) -> anyhow::Result<Interfaces> {
        Ok(self.addresses().await?.0)
    }

    pub(super) async fn interfaces_and_topology(&self) -> anyhow::Result<(Interfaces, Topology)> {
        let ((interfaces, subnets), (_, rules)) = (self.addresses().await?, self.rules().await?);
        Ok((interfaces, Topology { subnets, rules }))
    }

    async fn addresses(&self) -> anyhow::Result<(Interfaces, Vec<IpNet>)> {
        let kube_proxy_link = self.link().await?.map(|link| link.header.index);
        let (mut interfaces, mut subnets) = (Interfaces::default(), Vec::new());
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
                Some(address) => {
                    interfaces.addresses.push(address);
                    subnets.extend(IpNet::new(address, message.header.prefix_len));
                }
                None => {}
            }
        }
        interfaces.addresses.sort();
        interfaces.addresses.dedup();
        interfaces
            .disabled_families
            .extend((!has_ipv6()).then_some(Family::V6));
        Ok((interfaces, IpNet::aggregate(&subnets)))
    }
}

/// The kernel delivers what our IPv6 routes match through the loopback device.
pub(super) fn has_ipv6() -> bool {
    let disabled = std::fs::read_to_string("/proc/sys/net/ipv6/conf/lo/disable_ipv6");
    disabled.is_ok_and(|disabled| disabled.trim() == "0")
}
