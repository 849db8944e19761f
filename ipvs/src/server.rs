use std::net::SocketAddr;

use crate::Stats;

/// How packets reach a real server.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Forwarding {
    /// Rewrites the destination. The only method that can change the port.
    #[default]
    Nat,
    /// Encapsulates the packet (IP in IP).
    Tunnel,
    /// Sends the packet unchanged to a host on the same link.
    DirectRoute,
    /// Another of the kernel's method numbers, such as the obsolete "local node".
    Other(u32),
}

/// A backend of a virtual server, identified within it by its address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RealServer {
    /// Address and port. The family may differ from the service's only for a tunnel.
    pub address: SocketAddr,
    /// Share of new connections, at most `i32::MAX`. At 0 only existing ones continue.
    pub weight: u32,
    /// How packets get there.
    pub forwarding: Forwarding,
    /// At this many connections, active and inactive, it gets no more. 0 is unlimited.
    pub upper_threshold: u32,
    /// Below this many it gets them again. 0 means three quarters of the upper threshold.
    pub lower_threshold: u32,
}

impl RealServer {
    /// A server reached by NAT, with no connection limit.
    pub const fn nat(address: SocketAddr, weight: u32) -> Self {
        Self {
            address,
            weight,
            forwarding: Forwarding::Nat,
            upper_threshold: 0,
            lower_threshold: 0,
        }
    }
}

/// A real server as the kernel reports it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ServerEntry {
    /// Its settings.
    pub server: RealServer,
    /// Established TCP and SCTP connections.
    pub active: u32,
    /// Connections in any other state, and all UDP flows.
    pub inactive: u32,
    /// Persistence templates that point at it.
    pub persistent: u32,
    /// Its traffic.
    pub stats: Stats,
}
