//! Servers that say who they are, and clients that check who answered.

mod checks;
mod client;
mod echo;
mod frontend;
mod health;
mod http;
mod load;
mod pace;
mod relay;
mod shares;

pub use checks::{Flows, Replies};
pub use client::{Connection, Dial, Outcome, Reply};
pub use echo::Backend;
pub use frontend::{Frontend, Protocol, Target};
pub use health::{Health, HealthServer, Speech};
pub use http::Response;
pub use load::Load;
pub use pace::suit_emulator;
pub use relay::Relay;
