//! Points out host firewalls that drop by default. An accept in our table cannot overrule them.

use std::ops::RangeInclusive;

use nix::libc;
use portway_nft::wire::{find, text};

use crate::{
    kernel::{TABLE, nfnetlink::Request},
    reconciler::DataPath,
};

// From linux/netfilter/nf_tables.h.
const CHAIN_TABLE: u16 = 1;
const CHAIN_NAME: u16 = 3;
const CHAIN_HOOK: u16 = 4;
const CHAIN_POLICY: u16 = 5;
const HOOK_NUMBER: u16 = 1;

/// Blocks while the kernel lists every chain.
pub fn warn_of_firewalls(path: DataPath, node_ports: &RangeInclusive<u16>) {
    let families = [
        (libc::NFPROTO_INET, "inet"),
        (libc::NFPROTO_IPV4, "ip"),
        (libc::NFPROTO_IPV6, "ip6"),
    ];
    for (family, family_name) in families {
        let chains = Request::nftables(libc::NFT_MSG_GETCHAIN, family).dump(dropping);
        for (hook, chain) in chains.unwrap_or_default() {
            let (first, last) = (node_ports.start(), node_ports.end());
            let rules = match (hook, path) {
                (libc::NF_INET_LOCAL_IN, DataPath::Ipvs) => format!(
                    "`meta l4proto {{ tcp, udp, sctp }} th dport {first}-{last} accept`, and one that accepts the Service, external and load balancer addresses"
                ),
                (libc::NF_INET_FORWARD, DataPath::Ipvs) => {
                    "`ct state established,related accept`".into()
                }
                (libc::NF_INET_FORWARD, DataPath::Nftables) => "`ct status dnat accept`".into(),
                _ => continue,
            };
            tracing::warn!(
                "the chain {family_name} {chain} drops by default; unless it already accepts Service traffic, it needs the rule {rules}"
            );
        }
    }
}

/// The hook, and the table's and chain's names, of another program's chain whose policy is drop.
fn dropping(chain: &[u8]) -> Option<(i32, String)> {
    let number = |bytes, kind| Some(i32::from_be_bytes(*find(bytes, kind)?.first_chunk()?));
    let table = text(find(chain, CHAIN_TABLE)?);
    (number(chain, CHAIN_POLICY)? == libc::NF_DROP && table != TABLE).then_some(())?;
    let hook = number(find(chain, CHAIN_HOOK)?, HOOK_NUMBER)?;
    Some((hook, format!("{table} {}", text(find(chain, CHAIN_NAME)?))))
}
