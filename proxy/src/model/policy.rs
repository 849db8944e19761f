//! The administrator's settings that shape a plan.

use std::net::IpAddr;

use ipnet::IpNet;

use super::{Name, Scheduler};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Policy {
    pub role: Role,
    pub node_name: Name,
    /// This cluster's name in its cluster set.
    pub cluster_name: Option<Name>,
    /// Addresses that stand in for the Node's own as its primary ones.
    pub node_ips: Vec<IpAddr>,
    /// The pod ranges, without host bits.
    pub cluster_cidrs: Vec<IpNet>,
    pub detect_local: DetectLocal,
    pub masquerade_all: bool,
    /// Masquerade pods' connections to other clusters' backends too.
    pub masquerade_imports: bool,
    pub node_port_addresses: NodePortAddresses,
    pub vip_ranges: Vec<VipRange>,
    pub backend_cidrs: Vec<IpNet>,
    /// For Services that name none.
    pub scheduler: Scheduler,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    /// In kube-proxy's place.
    #[default]
    Replace,
    /// Beside kube-proxy.
    Companion,
}

/// How a pod's traffic is told from an outsider's.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum DetectLocal {
    #[default]
    ClusterCidr,
    NodeCidr,
    BridgeInterface(String),
    InterfaceNamePrefix(String),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum NodePortAddresses {
    #[default]
    All,
    Primary,
    /// A family with no range here is open on all its addresses.
    Cidrs(Vec<IpNet>),
}

/// An entry of `--vip-cidrs`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VipRange {
    pub cidr: IpNet,
    /// The only namespace that may use it.
    pub namespace: Option<Name>,
}
