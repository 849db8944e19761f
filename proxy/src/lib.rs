//! A Kubernetes service proxy on IPVS and nftables.
//!
//! Objects flow from `inputs` through `desired` into `node`, and `daemon` is the loop that moves
//! them. The modules are listed from the bottom up: each imports only from the groups above it,
//! which `tests/architecture.rs` enforces.

pub mod model;
mod support;

pub mod config;
mod desired;

mod monitoring;

mod cluster;

mod inputs;
mod node;

mod admin;

pub mod controller;
pub mod daemon;
pub mod doctor;

pub mod cli;

mod compat;

pub use compat::*;
