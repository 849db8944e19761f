//! Session affinity on the nftables path: packets fill a map from frontend and client to backend.

use portway_nft::{Chain, Record, Rules, rule::*};

use super::{
    chains::Fixed,
    matches::*,
    sets::{Part, SetId},
};
use crate::{desired::datapath::FrontendSet, model::Family};

fn forget(family: Family) -> &'static str {
    match family {
        Family::V4 => "forget4",
        Family::V6 => "forget6",
    }
}

/// Remembers the client's backend for so many seconds. With 0, forgets it.
pub(super) fn record(family: Family, seconds: u32) -> Rules {
    Rules::Record(Record {
        map: SetId::Affinity.name(family).into(),
        ipv6: family == Family::V6,
        seconds,
    })
}

impl Fixed<'_> {
    pub(super) fn recall_backend(&self) -> Vec<Rule> {
        self.each(Part::Affinity, |ip| {
            let client = concat([ip.frontend(), vec![ip.source()]].concat());
            let recall = ip.dnat(look_up(client, ip.set(SetId::Affinity)));
            vec![vec![
                has_ports(),
                ip.frontend_in(FrontendSet::Sticky),
                recall,
            ]]
        })
    }

    /// No rule can look up what a map gave before translating to it, so a remembered backend is
    /// checked afterwards. A first packet that is dropped leaves no conntrack entry, and the client
    /// gets a new backend when it sends that again.
    pub(super) fn remember_backend(&self) -> Vec<Rule> {
        self.each(Part::Affinity, |ip| {
            let is_gone = is_not_in(ip.frontend_and_backend(), ip.set(SetId::Members));
            let remember = dispatch(concat(ip.original_frontend()), ip.set(SetId::Remember));
            vec![
                then(
                    ip.original_frontend_in(FrontendSet::Sticky),
                    [is_gone, jump("unbind")],
                ),
                vec![has_ports(), remember],
            ]
        })
    }

    pub(super) fn affinity_chains(&self) -> Vec<Chain> {
        if !self.parts.contains(&Part::Affinity) {
            return Vec::new();
        }
        let forgets = Family::ALL.map(|family| Chain {
            name: forget(family).into(),
            hook: None,
            rules: record(family, 0),
        });
        let unbind = Family::ALL.map(|family| vec![jump(forget(family))]);
        let unbind = Chain::new("unbind", [&unbind[..], &[vec![DROP]]].concat());
        forgets.into_iter().chain([unbind]).collect()
    }
}
