//! A Node, reduced to what forwarding and health need.

use std::net::IpAddr;

use ipnet::IpNet;

use super::{Name, ObjectKey};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    pub key: ObjectKey,
    /// InternalIPs first, then ExternalIPs, so the first of a family is the primary one.
    pub addresses: Box<[IpAddr]>,
    pub pod_cidrs: Box<[IpNet]>,
    pub zone: Option<Name>,
    /// False once it is being deleted or the cluster autoscaler has tainted it.
    pub eligible: bool,
}
