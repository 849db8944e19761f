//! What tells the proxy about the world: objects from the API server and from files ([`source`]),
//! the health of backends ([`probe`]) and the addresses of their host names ([`resolver`]).

pub mod probe;
pub mod resolver;
pub mod source;
