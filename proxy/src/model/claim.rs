//! The ways in which a Service can ask for an address.

use std::net::IpAddr;

use super::{Kind, Service};

/// What kind of address a frontend has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum ClaimKind {
    #[serde(rename = "ClusterIP")]
    ClusterIp,
    #[serde(rename = "ClusterSetIP")]
    ClustersetIp,
    #[serde(rename = "VIP")]
    Vip,
    LoadBalancer,
    #[serde(rename = "ExternalIP")]
    ExternalIp,
    NodePort,
}

impl ClaimKind {
    /// Whether the address belongs to someone else, so that only declared ports may be taken.
    pub fn is_external(self) -> bool {
        matches!(self, Self::LoadBalancer | Self::ExternalIp | Self::NodePort)
    }

    /// The addresses that a Service asks for. Where one is asked for twice, the first kind counts.
    pub fn addresses_of(service: &Service) -> impl Iterator<Item = (IpAddr, Self)> {
        let own = match service.key.kind {
            Kind::ServiceImport => Self::ClustersetIp,
            _ => Self::ClusterIp,
        };
        let vips = (service.annotations.as_ref()).map_or(&[][..], |annotations| &annotations.vips);
        [
            (&*service.cluster_ips, own),
            (&*service.load_balancer_ips, Self::LoadBalancer),
            (&*service.external_ips, Self::ExternalIp),
            (vips, Self::Vip),
        ]
        .into_iter()
        .flat_map(|(addresses, kind)| addresses.iter().map(move |address| (*address, kind)))
    }
}

impl std::fmt::Display for ClaimKind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::ClusterIp => "ClusterIP",
            Self::ClustersetIp => "clusterset IP",
            Self::Vip => "portway.dev/vip",
            Self::LoadBalancer => "load balancer IP",
            Self::ExternalIp => "externalIP",
            Self::NodePort => "NodePort",
        })
    }
}
