//! A Kubernetes service proxy on IPVS and nftables.

pub mod events;
pub mod model;
pub mod probe;
pub mod resolver;
pub mod source;
