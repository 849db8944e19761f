//! The client of the API server, and the two things that are written with it: Events and the Lease.

mod client;
mod contact;
mod events;
mod lease;
#[cfg(test)]
pub(crate) mod mock;
mod retry;

pub use self::{client::Api, events::Events};
pub(crate) use self::{client::Timeouts, contact::Contacts, lease::Election, retry::Retry};
