//! What a question is about, as people type it.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    str::FromStr,
};

use serde::{Deserialize, Serialize};

use super::explain::ClientKind;
use crate::model::{Kind, Origin, Protocol, ServiceKey};

/// `namespace` or `namespace/name`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Selector {
    pub namespace: String,
    pub name: Option<String>,
}

impl Selector {
    /// Every key that the name can stand for; none for a whole namespace.
    pub fn keys(&self) -> Vec<ServiceKey> {
        let Some(name) = &self.name else {
            return Vec::new();
        };
        [Kind::Service, Kind::ServiceImport]
            .into_iter()
            .flat_map(|kind| [Origin::Api, Origin::Manifest].map(|origin| (kind, origin)))
            .map(|(kind, origin)| ServiceKey::new(origin, kind, &self.namespace, name))
            .collect()
    }
}

impl FromStr for Selector {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let (namespace, name) = text.split_once('/').unwrap_or((text, ""));
        let is_name = |word: &str| word.len() <= 253 && !word.contains(['/', ':', ' ']);
        if namespace.is_empty() || !is_name(namespace) || !is_name(name) {
            return Err("expected NAMESPACE or NAMESPACE/NAME");
        }
        Ok(Self {
            namespace: namespace.into(),
            name: (!name.is_empty()).then(|| name.into()),
        })
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.namespace)?;
        self.name.iter().try_for_each(|name| write!(f, "/{name}"))
    }
}

/// Where a client connects.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Target {
    /// With no protocol, in each of them.
    Address(SocketAddr, Option<Protocol>),
    Service(Selector),
}

impl FromStr for Target {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (first, second) = text.trim().split_once('/').unwrap_or((text.trim(), ""));
        if let Ok(mut address) = first.parse::<SocketAddr>() {
            address.set_ip(address.ip().to_canonical());
            let mut protocols = Protocol::ALL.into_iter();
            let protocol = protocols.find(|known| known.to_string().eq_ignore_ascii_case(second));
            if protocol.is_none() && !second.is_empty() {
                return Err("expected the protocol TCP, UDP or SCTP");
            }
            return Ok(Self::Address(address, protocol));
        }
        (text.parse().ok())
            .filter(|selector: &Selector| selector.name.is_some() && first.parse::<IpAddr>().is_err())
            .map(Self::Service)
            .ok_or("expected an address with its port, such as 10.96.0.10:53/UDP or [fd00::a]:53, or NAMESPACE/NAME")
    }
}

/// Who connects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Source {
    Address(IpAddr),
    Any(ClientKind),
}

impl FromStr for Source {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Ok(match text.trim().to_ascii_lowercase().as_str() {
            "pod" => Self::Any(ClientKind::Pod),
            "node" => Self::Any(ClientKind::Node),
            "outside" => Self::Any(ClientKind::Outside),
            text => {
                let address = text.trim_matches(['[', ']']).parse::<IpAddr>();
                let address = address.or(Err("expected an IP address, pod, node or outside"))?;
                Self::Address(address.to_canonical())
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn targets_are_read_as_the_other_commands_print_them() {
        let address = |text: &str, protocol| Ok(Target::Address(text.parse().unwrap(), protocol));
        assert_eq!(" 10.0.0.1:53 ".parse(), address("10.0.0.1:53", None));
        assert_eq!(
            "[fd00::a]:53/udp".parse(),
            address("[fd00::a]:53", Some(Protocol::Udp))
        );
        assert_eq!("[::ffff:10.0.0.1]:53".parse(), address("10.0.0.1:53", None));
        assert!(matches!("shop/web".parse(), Ok(Target::Service(_))));
        for bad in "|web|/web|a/b/c|10.0.0.1|10.0.0.0/8|10.0.0.1:99999|10.0.0.1:1/icmp".split('|') {
            assert!(bad.parse::<Target>().is_err(), "{bad:?}");
        }
    }
}
