//! What is known of a host name.

use std::{fmt, net::IpAddr};

use super::Family;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Resolution {
    /// Sorted. A family whose look-up fails keeps those that it had.
    pub addresses: Vec<IpAddr>,
    /// The families whose addresses are known, even if there are none.
    pub known: Vec<Family>,
    /// The families whose last look-up failed.
    pub failures: Vec<(Family, LookUpFailure)>,
}

impl Resolution {
    pub fn complete(addresses: Vec<IpAddr>) -> Self {
        Self {
            addresses,
            known: Family::ALL.into(),
            failures: Vec::new(),
        }
    }

    /// `None` while the family has had no answer.
    pub fn of(&self, family: Family) -> Option<Vec<IpAddr>> {
        let addresses = self.addresses.iter().map(IpAddr::to_canonical);
        let addresses = addresses.filter(|address| Family::of(*address) == family);
        self.known.contains(&family).then(|| addresses.collect())
    }

    pub fn failure(&self, family: Family) -> Option<LookUpFailure> {
        let found = self.failures.iter().find(|(failed, _)| *failed == family);
        found.map(|(_, failure)| *failure)
    }
}

/// Coarse, so that every node words its Event alike. The log has the details.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LookUpFailure {
    NoAddress,
    Server,
    Configuration,
}

impl fmt::Display for LookUpFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NoAddress => "DNS has no address for it; correct the name or add a record",
            Self::Server => {
                "the DNS server fails or does not answer; check the servers in the node's /etc/resolv.conf"
            }
            Self::Configuration => "the node's /etc/resolv.conf cannot be used; correct that file",
        })
    }
}
