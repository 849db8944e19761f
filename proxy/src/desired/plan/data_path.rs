//! Chooses each Service's data path.

use std::{fmt, net::IpAddr};

use super::{ServicePlan, settings::EffectiveAnnotations};
use crate::{
    desired::catalog::Catalog,
    model::{ClaimKind, DataPath, Kind, Protocol, Service, ServiceKey},
};

/// IPVS does not translate the second flow that conntrack's helpers expect for the first two, and
/// cannot serve the node's own path MTU discovery, on which the third depends.
const MISHANDLED: [(Protocol, u16, &str); 3] = [
    (Protocol::Tcp, 21, "FTP"),
    (Protocol::Udp, 69, "TFTP"),
    (Protocol::Udp, 443, "QUIC"),
];

/// Why a Service is on its data path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PathReason {
    AllOnIpvs,
    Annotated,
    AllOnNftables,
    Ordinary,
    Neighbour(&'static str),
    AddressHeld(IpAddr),
    RoutingRule(u32),
    EphemeralPorts,
    Mishandled(&'static str),
    KubeProxy,
}

impl PathReason {
    /// For a finished plan.
    pub fn of(catalog: &Catalog, key: &ServiceKey, plan: &ServicePlan) -> Option<Self> {
        let service = catalog.service(key).filter(|_| !plan.ports.is_empty())?;
        Some(match Self::choose(catalog, service, plan) {
            reason if reason.path() == DataPath::Ipvs && plan.contested => Self::KubeProxy,
            reason => reason,
        })
    }

    /// All but a kube-proxy in IPVS mode, which has the last word.
    pub(super) fn choose(catalog: &Catalog, service: &Service, plan: &ServicePlan) -> Self {
        let node = catalog.surroundings();
        let is_annotated = service.key.kind == Kind::ServiceImport
            || EffectiveAnnotations::of(catalog, service).is_annotated();
        let or_else = |reason| Self::obstacle(catalog, plan).unwrap_or(reason);
        match (catalog.parity().ordinary_on_nftables, node.hostile_to_ipvs) {
            _ if node.lacks_ipvs => Self::AllOnNftables,
            (false, _) => or_else(Self::AllOnIpvs),
            (true, _) if !is_annotated => Self::Ordinary,
            (true, Some(name)) => Self::Neighbour(name),
            (true, None) => or_else(Self::Annotated),
        }
    }

    /// What IPVS would get wrong for this Service in any mode.
    fn obstacle(catalog: &Catalog, plan: &ServicePlan) -> Option<Self> {
        let node = catalog.surroundings();
        let mut frontends = plan.ports.iter().flat_map(|port| &port.fronts);
        frontends.find_map(|frontend| {
            let (address, socket) = (frontend.socket.address, frontend.socket);
            if frontend.kind == ClaimKind::NodePort {
                // IPVS would take a reply to that port for a new client.
                return node.ephemeral_node_ports.then_some(Self::EphemeralPorts);
            }
            if catalog.this_node().addresses.contains(&address) {
                return Some(Self::AddressHeld(address));
            }
            let mishandled = (MISHANDLED.iter())
                .find(|(protocol, port, _)| (*protocol, *port) == (socket.protocol, socket.port));
            let rule = node
                .rival_rule
                .filter(|_| !frontend.owned || node.rival_precedes_local);
            (mishandled.map(|(.., name)| Self::Mishandled(name))).or(rule.map(Self::RoutingRule))
        })
    }

    pub fn path(self) -> DataPath {
        match self {
            Self::AllOnIpvs | Self::Annotated => DataPath::Ipvs,
            _ => DataPath::Nftables,
        }
    }
}

impl fmt::Display for PathReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AllOnIpvs => write!(f, "the node is configured to use IPVS for every Service"),
            Self::Annotated => write!(f, "it is annotated or imported"),
            Self::AllOnNftables => write!(f, "the mode is nftables, or the node cannot use IPVS"),
            Self::Ordinary => write!(
                f,
                "it has no portway.dev/ annotation, and the mode is not ipvs"
            ),
            Self::Neighbour(name) => {
                write!(f, "the node has {name}, which does not work with IPVS")
            }
            Self::AddressHeld(address) => write!(f, "an interface of this node holds {address}"),
            Self::RoutingRule(priority) => write!(
                f,
                "the routing rule at priority {priority} comes before portway's or uses its mark bit"
            ),
            Self::EphemeralPorts => {
                write!(f, "the node's ephemeral ports overlap the NodePort range")
            }
            Self::Mishandled(name) => write!(f, "it has {name}'s port, and IPVS mishandles {name}"),
            Self::KubeProxy => write!(f, "kube-proxy's IPVS mode would delete its virtual servers"),
        }
    }
}
