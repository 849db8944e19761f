//! Hosts and the links between them, all made of network namespaces.

mod address;
mod host;
mod links;
mod topology;
mod writes;

pub use address::{Pair, Range};
pub use host::{Host, Output};
pub use topology::*;
pub use writes::Writes;
