//! Takes large IPv6 packets round IPVS.
//!
//! IPVS lets a packet exceed the backend's MTU only if it knows that the sender had fragmented it.
//! It cannot know that of the host's own, which are yet to be fragmented, nor of those that a bridge
//! has put together again.

use portway_nft::rule::*;

use super::{matches::*, sets::SetId};
use crate::{
    desired::datapath::{Clients, FrontendSet},
    model::Family,
};

const IP: Ip = Ip(Family::V6);
/// Every IPv6 link carries this much.
const ALWAYS_FITS: u32 = 1280;

pub(super) fn from_bridge() -> Statement {
    is(meta(MetaKey::Iifkind), word("bridge"))
}

fn is_large() -> Statement {
    is_not(meta(MetaKey::Length), range(0, ALWAYS_FITS))
}

/// Sends a packet of a known flow to the backend that IPVS chose, which conntrack remembers.
/// Replies come back through IPVS as usual.
pub(super) fn follow_flow(origin: Option<Statement>) -> Vec<Rule> {
    let rule = |protocol| {
        let mut rule = vec![
            is_large(),
            is(meta(MetaKey::L4proto), word(protocol)),
            has(ct("status"), "confirmed"),
            IP.frontend_in(FrontendSet::All),
        ];
        rule.extend(origin.clone());
        rule.extend([
            assign(IP.destination(), ct_reply("ip6 saddr")),
            assign(header(protocol, "dport"), ct_reply("proto-src")),
        ]);
        rule
    };
    ["udp", "sctp"].map(rule).into()
}

/// Picks a backend for a flow that begins with a large packet, and leaves the others to IPVS.
pub(super) fn pick(clients: Clients) -> Vec<Rule> {
    let pick = || dispatch(concat(IP.frontend()), IP.set(SetId::Pick(clients)));
    let large_only = IP.set(SetId::Frontends(FrontendSet::LargeOnly));
    vec![
        vec![is_not_in(concat(IP.frontend()), large_only), pick()],
        vec![is_large(), from_bridge(), pick()],
        vec![is_large(), is(source_type(), word("local")), pick()],
    ]
}
