//! A Kubernetes service proxy on IPVS and nftables.

pub mod catalog;
pub mod cli;
pub mod config;
pub mod controller;
pub mod events;
pub mod host;
pub mod http;
pub mod logging;
pub mod model;
pub mod plan;
pub mod probe;
pub mod resolver;
pub mod source;
pub mod telemetry;
