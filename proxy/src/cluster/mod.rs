//! The client of the API server, and the two things that are written with it: Events and the Lease.

mod client;
mod connection;
mod contact;
mod credentials;
mod events;
mod lease;
#[cfg(test)]
pub(crate) mod mock;
mod pace;
mod rejection;
mod retry;
#[cfg(test)]
mod tests;
mod transport;

pub use self::{client::Api, events::Events};
pub(crate) use self::{
    client::Timeouts,
    contact::{Contact, Contacts},
    lease::Election,
    pace::{Holds, SHORTEST_WATCH},
    rejection::Rejection,
    retry::Retry,
    transport::LastRead,
};
