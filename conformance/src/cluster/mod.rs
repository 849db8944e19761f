//! The API server's side of a scenario.

mod api;
mod imports;
mod producers;
mod service;

pub use api::{Api, parse_yaml};
pub use imports::{Import, import_crd};
pub use producers::Producer;
pub use service::{Service, ServiceSpec};
