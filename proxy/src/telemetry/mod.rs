//! What the proxy reports about itself: metrics and health. `http` serves both.

mod health;
mod metrics;
mod process;
mod requests;
mod scrape;
pub mod services;

pub use health::{Health, Report};
pub use metrics::{HealthEndpoint, Metrics, SyncKind, Traffic};
