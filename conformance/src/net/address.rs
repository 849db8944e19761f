//! Dual-stack addresses and ranges.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

/// One address of each family. Displays as `v4,v6`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pair {
    pub v4: IpAddr,
    pub v6: IpAddr,
}

impl Pair {
    pub const LOOPBACK: Self = Self {
        v4: IpAddr::V4(Ipv4Addr::LOCALHOST),
        v6: IpAddr::V6(Ipv6Addr::LOCALHOST),
    };

    pub fn both(self) -> [IpAddr; 2] {
        [self.v4, self.v6]
    }

    /// The address in the family of `other`.
    pub fn like(self, other: IpAddr) -> IpAddr {
        if other.is_ipv4() { self.v4 } else { self.v6 }
    }

    pub fn contains(self, ip: IpAddr) -> bool {
        self.like(ip) == ip
    }

    /// The /32 and /128 of these addresses.
    pub fn range(self) -> Range {
        Range {
            v4: self.v4.into(),
            v6: self.v6.into(),
        }
    }
}

impl fmt::Display for Pair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{},{}", self.v4, self.v6)
    }
}

/// One CIDR of each family. Displays as `v4,v6`, the form that flags take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Range {
    pub v4: IpNet,
    pub v6: IpNet,
}

impl Range {
    /// `v6` is the first three groups of the IPv6 prefix.
    pub const fn new(v4: [u8; 4], v4_length: u8, v6: [u16; 3], v6_length: u8) -> Self {
        let v4 = Ipv4Addr::new(v4[0], v4[1], v4[2], v4[3]);
        let v6 = Ipv6Addr::new(v6[0], v6[1], v6[2], 0, 0, 0, 0, 0);
        Self {
            v4: IpNet::V4(Ipv4Net::new_assert(v4, v4_length)),
            v6: IpNet::V6(Ipv6Net::new_assert(v6, v6_length)),
        }
    }

    pub fn both(self) -> [IpNet; 2] {
        [self.v4, self.v6]
    }

    pub fn nth(self, n: u32) -> Pair {
        let [v4, v6] = self.both().map(|net| match net.network() {
            IpAddr::V4(ip) => Ipv4Addr::from_bits(ip.to_bits() + n).into(),
            IpAddr::V6(ip) => Ipv6Addr::from_bits(ip.to_bits() + u128::from(n)).into(),
        });
        Pair { v4, v6 }
    }
}

impl fmt::Display for Range {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{},{}", self.v4, self.v6)
    }
}
