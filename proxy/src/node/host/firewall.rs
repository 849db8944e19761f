//! What a host firewall must accept, since an accept in our table cannot overrule its drop.

use std::ops::RangeInclusive;

use ipnet::IpNet;
use nix::libc;
use portway_nft::wire::{find, text};

use crate::{
    model::DataPath,
    node::kernel::{TABLE, nfnetlink::Request},
};

// From linux/netfilter/nf_tables.h.
const CHAIN_TABLE: u16 = 1;
const CHAIN_NAME: u16 = 3;
const CHAIN_HOOK: u16 = 4;
const CHAIN_POLICY: u16 = 5;
const HOOK_NUMBER: u16 = 1;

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

impl Needs {
    /// For an input or a forward chain of an nftables family.
    pub fn openings(&self, family: &str, is_input: bool) -> Vec<Opening> {
        let opening = |nft: &str, iptables: &str, words: &[&str]| Opening {
            nft: nft.into(),
            iptables: iptables.into(),
            words: words.iter().map(|it| (*it).into()).collect(),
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
    pub fn warn_of_firewalls(&self) {
        let families = [
            (libc::NFPROTO_INET, "inet"),
            (libc::NFPROTO_IPV4, "ip"),
            (libc::NFPROTO_IPV6, "ip6"),
        ];
        for (number, family) in families {
            let chains = Request::nftables(libc::NFT_MSG_GETCHAIN, number).dump(dropping);
            for (is_input, chain) in chains.unwrap_or_default() {
                let openings = self.openings(family, is_input).into_iter();
                let rules = Vec::from_iter(openings.map(|it| format!("`{} accept`", it.nft)));
                let addresses = match is_input && self.path == DataPath::Ipvs {
                    true => ", and one for the Service, external and load balancer addresses",
                    false => "",
                };
                tracing::warn!(
                    "the chain {family} {chain} drops by default; unless it already accepts Service traffic, it needs {}{addresses}. portway doctor says which it lacks",
                    rules.join(", ")
                );
            }
        }
    }
}

/// For another program's input or forward chain whose policy is drop: whether it is the first, and
/// its table's and its own name.
fn dropping(chain: &[u8]) -> Option<(bool, String)> {
    let number = |bytes, kind| Some(i32::from_be_bytes(*find(bytes, kind)?.first_chunk()?));
    let table = text(find(chain, CHAIN_TABLE)?);
    (number(chain, CHAIN_POLICY)? == libc::NF_DROP && table != TABLE).then_some(())?;
    let is_input = match number(find(chain, CHAIN_HOOK)?, HOOK_NUMBER)? {
        libc::NF_INET_LOCAL_IN => true,
        libc::NF_INET_FORWARD => false,
        _ => return None,
    };
    let name = text(find(chain, CHAIN_NAME)?);
    Some((is_input, format!("{table} {name}")))
}
