//! The NodePorts that answer on localhost.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use super::{PortPlan, ServicePlan};
use crate::{
    desired::catalog::Catalog,
    model::{ClaimKind, Family, Protocol, Role, ServiceKey, TrafficPolicy},
};

/// Where to listen, and the frontend to pass each connection on to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LocalhostPort {
    pub address: SocketAddr,
    pub frontend: SocketAddr,
}

/// A port without backends is left out, so that its connections are refused.
pub(crate) fn localhost_ports(
    catalog: &Catalog,
    key: &ServiceKey,
    plan: &ServicePlan,
) -> Vec<LocalhostPort> {
    let of = |port: &PortPlan| {
        let is_served = port.protocol == Protocol::Tcp
            && catalog.policy().role == Role::Replace
            && catalog.parity().localhost_node_ports.contains(&port.family)
            && port.has_backends(TrafficPolicy::Cluster);
        let mut declared = catalog.service(key).filter(|_| is_served)?.ports.iter();
        let declared =
            declared.find(|own| (own.port, own.protocol) == (port.port, port.protocol))?;
        let of_kind = |kind| port.fronts.iter().find(|frontend| frontend.kind == kind);
        let frontend = of_kind(ClaimKind::NodePort).or(of_kind(ClaimKind::ClusterIp))?;
        let loopback: IpAddr = match port.family {
            Family::V4 => Ipv4Addr::LOCALHOST.into(),
            Family::V6 => Ipv6Addr::LOCALHOST.into(),
        };
        Some(LocalhostPort {
            address: SocketAddr::new(loopback, declared.node_port?),
            frontend: frontend.socket.socket_addr(),
        })
    };
    plan.ports.iter().filter_map(of).collect()
}
