//! The API server's side of a scenario.

mod api;
mod service;

pub use api::{Api, parse_yaml};
pub use service::{Service, ServiceSpec};
