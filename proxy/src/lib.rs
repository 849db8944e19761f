//! A Kubernetes service proxy on IPVS and nftables.

pub mod model;
pub mod probe;
pub mod resolver;
