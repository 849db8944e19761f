//! Where clients connect.

use std::fmt;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::LazyLock;

use socket2::{Domain, Socket, Type};

use crate::net::Pair;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Tcp,
    Udp,
    Sctp,
}

impl Protocol {
    /// All three, unless the kernel lacks SCTP.
    pub fn available() -> &'static [Self] {
        static SCTP: LazyLock<bool> =
            LazyLock::new(|| Protocol::Sctp.socket(Pair::LOOPBACK.v4).is_ok());
        if *SCTP {
            &[Self::Tcp, Self::Udp, Self::Sctp]
        } else {
            &[Self::Tcp, Self::Udp]
        }
    }

    pub fn name(self) -> &'static str {
        ["TCP", "UDP", "SCTP"][self as usize]
    }

    pub(super) fn socket(self, family_of: IpAddr) -> io::Result<Socket> {
        let domain = if family_of.is_ipv4() {
            Domain::IPV4
        } else {
            Domain::IPV6
        };
        let socket = match self {
            Self::Tcp => Socket::new(domain, Type::STREAM, None),
            Self::Udp => Socket::new(domain, Type::DGRAM, None),
            Self::Sctp => Socket::new(domain, Type::STREAM, Some(socket2::Protocol::SCTP)),
        }?;
        socket.set_reuse_address(true)?;
        Ok(socket)
    }
}

/// One protocol, address and port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    pub protocol: Protocol,
    pub address: SocketAddr,
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.address, self.protocol.name())
    }
}

/// The targets that a check covers, each of which must pass: as a rule one port in both families
/// and every protocol.
#[derive(Clone, Debug)]
pub struct Frontend(pub Vec<Target>);

impl Frontend {
    pub fn new(ips: impl IntoIterator<Item = IpAddr>, port: u16) -> Self {
        let targets = |ip| {
            Protocol::available().iter().map(move |&protocol| Target {
                protocol,
                address: SocketAddr::new(ip, port),
            })
        };
        Self(ips.into_iter().flat_map(targets).collect())
    }

    pub fn filter(&self, keep: impl Fn(&Target) -> bool) -> Self {
        Self(self.0.iter().copied().filter(keep).collect())
    }

    pub fn tcp(&self) -> Self {
        self.filter(|target| target.protocol == Protocol::Tcp)
    }

    pub fn udp(&self) -> Self {
        self.filter(|target| target.protocol == Protocol::Udp)
    }

    pub fn v4(&self) -> Self {
        self.filter(|target| target.address.is_ipv4())
    }

    pub fn v6(&self) -> Self {
        self.filter(|target| target.address.is_ipv6())
    }

    /// The targets of both frontends.
    pub fn and(&self, other: &Self) -> Self {
        Self([&self.0[..], &other.0].concat())
    }

    /// The targets. A check of none would prove nothing, so that is an error.
    pub fn targets(&self) -> anyhow::Result<Vec<Target>> {
        anyhow::ensure!(
            !self.0.is_empty(),
            "the frontend has no such port, family or protocol"
        );
        Ok(self.0.clone())
    }
}

impl From<Target> for Frontend {
    fn from(target: Target) -> Self {
        Self(vec![target])
    }
}

impl Pair {
    /// This port in both families and every protocol.
    pub fn port(self, port: u16) -> Frontend {
        Frontend::new(self.both(), port)
    }
}
