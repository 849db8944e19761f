//! What the proxy reports about itself: logs, metrics and health.

mod health;
pub mod logging;
mod metrics;
mod process;
mod requests;
mod scrape;

pub use health::{Health, HealthReport};
pub use metrics::{HealthEndpoint, Metrics, SyncKind, TrafficOrigin};
