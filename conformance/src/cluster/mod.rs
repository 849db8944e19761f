//! A real control plane, an administrator's client for it, and a proxy that injects faults before it.

mod api;
pub mod control_plane;
mod fault_proxy;

pub use api::{Api, parse_yaml};
pub use fault_proxy::{ApiFaults, FaultProxy};
