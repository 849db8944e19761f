#![doc = include_str!("../README.md")]
#![warn(missing_docs)]

mod census;
mod client;
mod codec;
mod error;
mod request;
mod scheduler;
mod server;
mod service;
mod system;

#[expect(deprecated)]
pub use census::Census;
pub use client::Client;
pub use error::Error;
pub use request::Request;
pub use scheduler::{InvalidScheduler, Scheduler};
pub use server::{Forwarding, RealServer, ServerEntry};
pub use service::{Family, Flags, Persistence, Protocol, ServiceEntry, ServiceId, VirtualServer};
pub use system::{Info, Stats, Timeouts};
