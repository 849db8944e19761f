use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    ops::{BitOr, BitOrAssign},
};

use crate::{Scheduler, Stats};

/// A transport protocol that IPVS can balance.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Protocol {
    /// TCP.
    Tcp,
    /// UDP.
    Udp,
    /// SCTP.
    Sctp,
}

impl Protocol {
    /// The IANA protocol number.
    pub const fn number(self) -> u8 {
        match self {
            Self::Tcp => 6,
            Self::Udp => 17,
            Self::Sctp => 132,
        }
    }

    /// The protocol with this IANA number.
    pub fn from_number(number: u8) -> Option<Self> {
        [Self::Tcp, Self::Udp, Self::Sctp]
            .into_iter()
            .find(|protocol| protocol.number() == number)
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Tcp => "TCP",
            Self::Udp => "UDP",
            Self::Sctp => "SCTP",
        })
    }
}

/// An IP version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Family {
    /// IPv4.
    V4,
    /// IPv6.
    V6,
}

impl Family {
    /// The family of an address.
    pub const fn of(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(_) => Self::V4,
            IpAddr::V6(_) => Self::V6,
        }
    }

    /// The length of an address in bits.
    pub const fn bits(self) -> u8 {
        match self {
            Self::V4 => 32,
            Self::V6 => 128,
        }
    }
}

/// What a virtual server matches, which is also its key in the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum ServiceId {
    /// Packets for one protocol, address and port.
    Address {
        /// The transport protocol.
        protocol: Protocol,
        /// The virtual address. An IPv6 scope or flow label is not stored.
        address: SocketAddr,
    },
    /// Packets with a firewall mark.
    Fwmark {
        /// The IP version to match.
        family: Family,
        /// The whole mark, not 0.
        mark: u32,
    },
}

impl ServiceId {
    /// The virtual server on an address.
    pub const fn new(protocol: Protocol, address: SocketAddr) -> Self {
        Self::Address { protocol, address }
    }

    /// Its IP version.
    pub const fn family(&self) -> Family {
        match *self {
            Self::Address { address, .. } => Family::of(address.ip()),
            Self::Fwmark { family, .. } => family,
        }
    }
}

impl fmt::Display for ServiceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address { protocol, address } => write!(f, "{protocol} {address}"),
            Self::Fwmark {
                family: Family::V4,
                mark,
            } => write!(f, "FWM {mark}"),
            Self::Fwmark {
                family: Family::V6,
                mark,
            } => write!(f, "FWM {mark} IPv6"),
        }
    }
}

/// A virtual server's flags.
///
/// The kernel stores bits it has no meaning for, and so does this type: a
/// program can tag its own virtual servers with a high bit. The two lowest
/// bits never appear. One is the kernel's bookkeeping and the other follows
/// [`VirtualServer::persistence`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Flags(u32);

impl Flags {
    /// No flag.
    pub const NONE: Self = Self(0);
    /// Schedules each UDP datagram afresh.
    pub const ONE_PACKET: Self = Self(0x04);
    /// With `sh` and `mh`: picks another server if the hashed one is unavailable.
    pub const HASH_FALLBACK: Self = Self(0x08);
    /// With `sh` and `mh`: hashes the source port as well as the address.
    pub const HASH_PORT: Self = Self(0x10);

    pub(crate) const PERSISTENT_BIT: u32 = 0x01;
    pub(crate) const HASHED_BIT: u32 = 0x02;

    /// Keeps every bit but the two lowest.
    pub const fn from_bits(bits: u32) -> Self {
        Self(bits & !(Self::PERSISTENT_BIT | Self::HASHED_BIT))
    }

    /// The flags as a number.
    pub const fn bits(self) -> u32 {
        self.0
    }

    /// Whether every flag of `other` is set.
    pub const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }
}

impl BitOr for Flags {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitOrAssign for Flags {
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}

/// Sends a client's connections to the same real server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Persistence {
    /// For how many seconds the choice is remembered.
    pub timeout: u32,
    /// Clients that share this many leading bits count as one.
    pub prefix_len: u8,
}

impl Persistence {
    /// Persistence for each client address by itself.
    pub const fn per_address(timeout: u32, family: Family) -> Self {
        Self {
            timeout,
            prefix_len: family.bits(),
        }
    }
}

/// A virtual server's settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct VirtualServer {
    /// What it matches.
    pub id: ServiceId,
    /// How it picks a real server.
    pub scheduler: Scheduler,
    /// Options, mostly of the scheduler.
    pub flags: Flags,
    /// Client affinity, if any.
    pub persistence: Option<Persistence>,
}

impl VirtualServer {
    /// A virtual server with no flags and no persistence.
    pub const fn new(id: ServiceId, scheduler: Scheduler) -> Self {
        Self {
            id,
            scheduler,
            flags: Flags::NONE,
            persistence: None,
        }
    }
}

/// A virtual server as the kernel reports it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ServiceEntry {
    /// Its settings.
    pub service: VirtualServer,
    /// Its traffic.
    pub stats: Stats,
}
