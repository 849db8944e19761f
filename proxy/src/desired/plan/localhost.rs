//! The NodePorts that answer on localhost.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use super::{PortPlan, ServicePlan};
use crate::{
    desired::catalog::Catalog,
    model::{ClaimKind, Family, Protocol, Role, ServiceKey, TrafficPolicy},
    support::collections::HashMap,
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
    let declared = catalog
        .service(key)
        .into_iter()
        .flat_map(|service| &service.ports);
    let node_ports: HashMap<_, _> = declared
        .filter_map(|port| Some(((port.port, port.protocol), port.node_port?)))
        .collect();
    let of = |port: &PortPlan| {
        let is_served = port.protocol == Protocol::Tcp
            && catalog.policy().role == Role::Replace
            && catalog.parity().localhost_node_ports.contains(&port.family)
            && port.has_backends(TrafficPolicy::Cluster);
        let node_port = *node_ports
            .get(&(port.port, port.protocol))
            .filter(|_| is_served)?;
        let of_kind = |kind| port.fronts.iter().find(|frontend| frontend.kind == kind);
        let frontend = of_kind(ClaimKind::NodePort).or(of_kind(ClaimKind::ClusterIp))?;
        let loopback: IpAddr = match port.family {
            Family::V4 => Ipv4Addr::LOCALHOST.into(),
            Family::V6 => Ipv6Addr::LOCALHOST.into(),
        };
        Some(LocalhostPort {
            address: SocketAddr::new(loopback, node_port),
            frontend: frontend.socket.socket_addr(),
        })
    };
    plan.ports.iter().filter_map(of).collect()
}
