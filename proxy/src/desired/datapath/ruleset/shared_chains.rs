//! The chains that exist only while a frontend runs them. None of them can be said in nft's JSON.

use portway_nft::{Chain, Rules};

use super::{affinity, sets::SetId};
use crate::{
    desired::datapath::{Clients, Selection, SharedChain},
    model::{Family, Protocol},
};

/// A selection misses less than half the time. After this many, the first half of the slots is used,
/// which skews shares by under 0.4%.
const ATTEMPTS: u32 = 8;

pub(super) fn header(family: Family) -> &'static str {
    match family {
        Family::V4 => "ip",
        Family::V6 => "ip6",
    }
}

pub(super) fn transport(protocol: Protocol) -> &'static str {
    match protocol {
        Protocol::Tcp => "tcp",
        Protocol::Udp => "udp",
        Protocol::Sctp => "sctp",
    }
}

impl Selection {
    const ALL: [Self; 3] = [Self::Random, Self::HashAddress, Self::HashAddressAndPort];

    fn name(self) -> &'static str {
        match self {
            Self::Random => "random",
            Self::HashAddress => "hash",
            Self::HashAddressAndPort => "hashport",
        }
    }

    fn expression(self, ip: &str, slots: u64, attempt: u32) -> String {
        // With no seed the kernel picks one, and nodes would disagree.
        let seed = attempt + 1;
        match self {
            Self::Random => format!("numgen random mod {slots}"),
            Self::HashAddress => format!("jhash {ip} saddr mod {slots} seed {seed}"),
            Self::HashAddressAndPort => {
                format!("jhash {ip} saddr . th sport mod {slots} seed {seed}")
            }
        }
    }
}

impl SharedChain {
    pub(super) fn name(self, family: Family, protocol: Protocol) -> String {
        let kind = format!("{}_{}", header(family), transport(protocol));
        match self {
            Self::Pick {
                clients: Clients::All,
                selection,
                bits,
            } => format!("{kind}_pick_{}_{}", selection.name(), 1_u64 << bits),
            Self::Pick {
                selection, bits, ..
            } => {
                format!("{kind}_inside_{}_{}", selection.name(), 1_u64 << bits)
            }
            Self::Remember(seconds) => format!("{kind}_remember_{seconds}"),
            Self::Limit(connections) => format!("{kind}_limit_{connections}"),
        }
    }

    pub(super) fn parse(name: &str) -> Option<Self> {
        let words: Vec<_> = name.split('_').collect();
        let number: u32 = words.last()?.parse().ok()?;
        Some(match words.get(1..)?[..] {
            [_, "remember", _] => Self::Remember(number),
            [_, "limit", _] => Self::Limit(number),
            [_, clients, selection, _] => Self::Pick {
                clients: if clients == "inside" {
                    Clients::InCluster
                } else {
                    Clients::All
                },
                selection: Selection::ALL
                    .into_iter()
                    .find(|known| known.name() == selection)?,
                bits: number.checked_ilog2()? as u8,
            },
            _ => return None,
        })
    }

    pub(super) fn chain(self, family: Family, protocol: Protocol) -> Chain {
        let ip = header(family);
        let is_protocol = format!("meta l4proto {}", protocol.number());
        let rules = match self {
            Self::Pick {
                clients,
                selection,
                bits,
            } => {
                let slots = SetId::Slots(clients, protocol).name(family);
                let rule = |size: u64, attempt| {
                    let slot = selection.expression(ip, size, attempt);
                    format!(
                        "{is_protocol} dnat {ip} to {ip} daddr . meta l4proto . th dport . {slot} map @{slots}"
                    )
                };
                Rules::Source(match 1 << bits {
                    size @ (1 | 2) => vec![rule(size, 0)],
                    size => (0..ATTEMPTS)
                        .map(|attempt| rule(size, attempt))
                        .chain([rule(size / 2, ATTEMPTS)])
                        .collect(),
                })
            }
            Self::Remember(seconds) => affinity::record(family, seconds),
            Self::Limit(limit) => {
                // An element keeps the limit that it was made with, so the limit is in its key.
                let key = format!(
                    "{ip} daddr . meta l4proto . th dport . numgen random mod 1 offset {limit}"
                );
                Rules::Source(vec![format!(
                    "add @{} {{ {key} ct count over {limit} }} drop",
                    SetId::Counts.name(family)
                )])
            }
        };
        Chain {
            name: self.name(family, protocol),
            hook: None,
            rules,
        }
    }
}
