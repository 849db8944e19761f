//! The chains at the forward hook, which translated connections pass as they did under kube-proxy.

use portway_nft::{Chain, rule::*};

use super::{
    chains::Fixed,
    matches::*,
    sets::{Part, SetId},
};
use crate::desired::datapath::FrontendSet;

/// Just either side of iptables' filter table, so that nothing else sees the mark.
const BEFORE_IPTABLES: i32 = -1;
const AFTER_IPTABLES: i32 = 1;

pub(super) fn is_invalid() -> Statement {
    has(ct("state"), "invalid")
}

/// Other protocols have no window, and IPVS can carry them without a conntrack entry.
pub(super) fn drop_segment_to_frontend(ip: Ip) -> Rule {
    vec![
        is(meta(MetaKey::L4proto), number(6)),
        ip.frontend_in(FrontendSet::All),
        DROP,
    ]
}

fn tcp_socket(address: Expression, port: &'static str) -> Expression {
    concat([address, header("tcp", port)])
}

impl Fixed<'_> {
    pub(super) fn forward_chains(&self) -> Vec<Chain> {
        let ours = |action: Statement| {
            self.each(Part::Dnat, |ip| {
                vec![then(
                    ip.original_frontend_in(FrontendSet::All),
                    [action.clone()],
                )]
            })
        };
        let mut forward = vec![vec![is_invalid(), jump("invalid")]];
        let mut chains = vec![Chain::new("invalid", self.invalid())];
        if let Some(bit) = self
            .accept_mark
            .filter(|_| self.parts.contains(&Part::Dnat))
        {
            let mark = || meta(MetaKey::Mark);
            let only_new = || vec![vec![is_not(ct("state"), word("new")), ACCEPT]];
            let set = assign(mark(), or(mark(), number(bit)));
            let clear = assign(mark(), and(mark(), number(!bit)));
            forward.extend([only_new(), ours(jump("forward_new"))].concat());
            chains.extend([
                Chain::new(
                    "forward_new",
                    self.if_masqueraded("mark_accepted", "pod_forwards"),
                ),
                Chain::new("pod_forwards", self.if_pod_masqueraded("mark_accepted")),
                Chain::new("mark_accepted", [vec![set, ACCEPT]]),
                Chain::new("unmark_forward", [only_new(), ours(clear)].concat())
                    .filter(Hook::Forward, AFTER_IPTABLES),
            ]);
        }
        let forward = Chain::new("forward", self.only(Part::Dnat, forward));
        chains.push(forward.filter(Hook::Forward, BEFORE_IPTABLES));
        chains
    }

    /// conntrack does not translate a segment that is outside its window. Whoever got it as it is
    /// would answer with a reset, and so end the connection.
    fn invalid(&self) -> Vec<Rule> {
        self.each(Part::Common, |ip| {
            let from_backend = is_in(tcp_socket(ip.source(), "sport"), ip.set(SetId::Backends));
            vec![vec![from_backend, DROP], drop_segment_to_frontend(ip)]
        })
    }

    /// An invalid packet has no conntrack entry to tell that it is ours, so its sender must.
    pub(super) fn learn_backend(&self) -> Vec<Rule> {
        self.each(Part::Common, |ip| {
            let backend = tcp_socket(ip.destination(), "dport");
            vec![vec![learn(backend, ip.set(SetId::Backends))]]
        })
    }
}
