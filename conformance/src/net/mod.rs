//! Hosts and the links between them, all made of network namespaces.

mod address;
mod host;
mod kernel;
mod links;
mod member;
mod topology;
mod writes;

pub use address::{Pair, Range};
pub use host::{Host, Output};
pub use kernel::{RealServer, VirtualServer};
pub use member::Member;
pub use topology::*;
pub use writes::Writes;
