//! What the proxy reports about itself ([`telemetry`]), and the ports that serve it ([`http`]).

pub mod http;
pub mod telemetry;
