//! Hosts and the links between them, all made of network namespaces.

mod address;
mod host;
mod kernel;
mod links;
mod topology;

pub use address::{Pair, Range};
pub use host::{Host, Output};
pub use kernel::{RealServer, VirtualServer};
pub use topology::*;
