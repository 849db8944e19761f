//! What a host firewall must accept, since an accept in our table cannot overrule its drop.

pub(crate) mod accept;
mod chains;
mod lookup;

use std::ops::RangeInclusive;

use ipnet::IpNet;

#[cfg(test)]
pub(crate) use self::chains::parse_legacy;
pub(crate) use self::{
    chains::{FirewallChain, list_legacy, read_legacy, read_nftables},
    lookup::NameLookup,
};
use crate::model::DataPath;

/// What a firewall must let through on this node.
pub struct Needs {
    pub path: DataPath,
    pub node_ports: RangeInclusive<u16>,
    /// The ranges of ClusterIPs and VIPs, as far as they are known.
    pub ranges: Vec<IpNet>,
}

/// A match that a chain must accept.
pub struct Opening {
    pub nft: String,
    pub iptables: String,
    /// Words that a rule for it has, in either spelling.
    pub words: Vec<String>,
}

impl Opening {
    /// For a port that the proxy itself answers on.
    pub(crate) fn tcp_port(port: u16) -> Self {
        Self {
            nft: format!("tcp dport {port}"),
            iptables: format!("-p tcp --dport {port}"),
            words: vec!["tcp".into(), port.to_string()],
        }
    }
}

impl Needs {
    /// For an input or a forward chain of an nftables family.
    pub fn openings(&self, family: &str, is_input: bool) -> Vec<Opening> {
        let opening = |nft: &str, iptables: &str, words: &[&str]| Opening {
            nft: nft.into(),
            iptables: iptables.into(),
            words: words.iter().map(|word| (*word).into()).collect(),
        };
        if self.path == DataPath::Nftables {
            return vec![opening(
                "ct status dnat",
                "-m conntrack --ctstate DNAT",
                &["dnat"],
            )];
        }
        let mut openings = vec![opening(
            "ct state established,related",
            "-m conntrack --ctstate ESTABLISHED,RELATED",
            &["established"],
        )];
        if !is_input {
            return openings;
        }
        let ports = format!("{}-{}", self.node_ports.start(), self.node_ports.end());
        for protocol in ["tcp", "udp"] {
            let iptables = format!("-p {protocol} --dport {}", ports.replace('-', ":"));
            let nft = format!("{protocol} dport {ports}");
            openings.push(opening(&nft, &iptables, &[protocol, &ports]));
        }
        for range in &self.ranges {
            let header = if range.addr().is_ipv4() { "ip" } else { "ip6" };
            if [header, "inet"].contains(&family) {
                let (nft, iptables) = (format!("{header} daddr {range}"), format!("-d {range}"));
                openings.push(opening(&nft, &iptables, &[&range.to_string()]));
            }
        }
        openings
    }

    /// Names the chains whose policy is drop. `portway doctor` also reads their rules, which takes
    /// `nft`; this only blocks while the kernel lists every chain.
    ///
    /// `forwards` says that our own chain, or kube-proxy's, accepts what iptables' FORWARD must.
    pub fn warn_of_firewalls(&self, forwards: bool) {
        for family in chains::FAMILIES {
            let chains = chains::list(family).unwrap_or_default();
            let is_open = |chain: &FirewallChain| {
                !chain.drops_by_default || forwards && chain.program.is_some() && !chain.is_input
            };
            for chain in chains.iter().filter(|chain| !is_open(chain)) {
                let FirewallChain {
                    family,
                    table,
                    name,
                    is_input,
                    program,
                    ..
                } = chain;
                let openings = self.openings(family, *is_input).into_iter();
                let rules = Vec::from_iter(openings.map(|opening| match program {
                    Some(program) => {
                        format!("`{program} -A {name} {} -j ACCEPT`", opening.iptables)
                    }
                    None => format!("`{} accept`", opening.nft),
                }));
                let addresses = match *is_input && self.path == DataPath::Ipvs {
                    true => ", and one for the Service, external and load balancer addresses",
                    false => "",
                };
                tracing::warn!(
                    "the chain {family} {table} {name} drops by default; unless it already accepts Service traffic, it needs {}{addresses}. portway doctor says which it lacks",
                    rules.join(", ")
                );
            }
        }
    }
}
