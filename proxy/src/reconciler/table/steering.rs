//! The fixed chains that bring packets to IPVS, and stop those that it did not take.

use portway_nft::{Chain, rule::*};

use super::{
    chains::Fixed,
    oversize,
    sets::{Part, SetId},
    words::*,
};
use crate::{model::Family, reconciler::desired::Marker};

/// After every translation, so that it sees where a packet is really going.
const BEFORE_ROUTING: i32 = 200;
/// The nat hook, at -100, may route the host's packets again; IPVS takes them at -98.
const BEFORE_NAT_HOOK: i32 = -101;

/// The packets that a routing rule must deliver to IPVS.
const STEERED: [fn(Ip) -> Rule; 3] = [steered, lingering, lingering_one_way];

fn steered(ip: Ip) -> Rule {
    vec![ip.is_marked(Marker::Steered), is_not_local()]
}

fn lingering(ip: Ip) -> Rule {
    let is_open = has(ct("state"), "established");
    vec![ip.goes_to(SetId::Lingering), is_open, is_not_local()]
}

/// A UDP flow that gets no replies is never established.
fn lingering_one_way(ip: Ip) -> Rule {
    vec![
        is(meta(MetaKey::L4proto), number(17)),
        ip.goes_to(SetId::Lingering),
        has(ct("status"), "confirmed"),
        is_not_local(),
    ]
}

fn pass_replies() -> Rule {
    vec![is(ct("direction"), word("reply")), ACCEPT]
}

impl Fixed<'_> {
    /// Every packet passes the two base chains, so each sends on only what may concern it.
    pub(super) fn steering(&self) -> Vec<Chain> {
        let incoming = [
            vec![
                pass_replies(),
                vec![is_new(), jump("readmit")],
                vec![
                    is_not(meta(MetaKey::L4proto), number(6)),
                    jump("steer_datagrams"),
                ],
            ],
            self.steer(steered),
            self.steer(lingering),
        ];
        // The host's own packets need it too: IPVS leaves a packet for a backend on this node's
        // network on the route that it had.
        let outgoing = [
            vec![pass_replies()],
            self.each(Part::Ipvs, |ip| {
                vec![vec![ip.is_marked(Marker::Front), jump("steer_own")]]
            }),
            self.each(Part::Steering, |ip| {
                vec![vec![ip.goes_to(SetId::Lingering), jump("steer_own")]]
            }),
        ];
        let chain = |name, rules| Chain::new(name, self.only(Part::Ipvs, rules));
        vec![
            chain("steer", incoming.concat()).filter(Hook::Prerouting, BEFORE_ROUTING),
            chain("steer_output", outgoing.concat()).route(BEFORE_NAT_HOOK),
            chain("readmit", self.readmit()),
            chain("steer_datagrams", self.steer_datagrams()),
            chain("steer_own", self.steer_own()),
        ]
    }

    /// A SYN from before the front existed has been through the nat hook; sent again, it would go
    /// straight to IPVS.
    fn readmit(&self) -> Vec<Rule> {
        self.each(Part::Ipvs, |ip| vec![ip.drop_unlisted_sources()])
    }

    fn steer_datagrams(&self) -> Vec<Rule> {
        // As for the host, below: a pod gets the error while it is still sending.
        let narrow = vec![
            is(meta(MetaKey::L4proto), word("sctp")),
            Ip(Family::V4).is_marked(Marker::Front),
            allow_fragments(),
        ];
        let large = oversize::follow_flow(Some(oversize::from_bridge()));
        [large, vec![narrow], self.steer(lingering_one_way)].concat()
    }

    fn steer_own(&self) -> Vec<Rule> {
        // Once steered, a refusal would have to come from an address that is not local.
        let refused = self.each(Part::Ipvs, |ip| {
            vec![vec![is_new(), ip.is_marked(Marker::Refused), ACCEPT]]
        });
        // A local route is as wide as the loopback device, and SCTP does not always recover from a
        // "too big" error that arrives while it is sending.
        let narrow = vec![Ip(Family::V4).is_marked(Marker::Front), allow_fragments()];
        let steering = STEERED.map(|which| self.steer(which)).concat();
        [refused, vec![narrow], oversize::follow_flow(None), steering].concat()
    }

    fn steer(&self, which: fn(Ip) -> Rule) -> Vec<Rule> {
        let mark = meta(MetaKey::Mark);
        let set_mark = assign(mark.clone(), or(mark, number(self.settings.steering_mark)));
        self.each(Part::Steering, |ip| {
            let mut rule = then(which(ip), [set_mark.clone()]);
            // The kernel cannot send an IPv4 "too big" error from an address that is not local.
            rule.extend((ip.0 == Family::V4).then(allow_fragments));
            vec![rule]
        })
    }

    pub(super) fn unmark(&self) -> Vec<Rule> {
        let (mark, bit) = (meta(MetaKey::Mark), self.settings.steering_mark);
        let unmarked = vec![is(and(mark.clone(), number(bit)), number(0)), ACCEPT];
        let clear = assign(mark.clone(), and(mark, number(!bit)));
        let ours = self.each(Part::Steering, |ip| {
            // A packet that was steered may since have been translated.
            (STEERED
                .map(|which| which(ip))
                .into_iter()
                .chain([ip.was_marked(Marker::Steered)]))
            .map(|rule| then(rule, [clear.clone()]))
            .collect()
        });
        [self.only(Part::Steering, vec![unmarked]), ours].concat()
    }

    /// What IPVS did not take must not reach a server on the host. A first packet is dropped, not
    /// refused, so that the client tries again after a repair.
    pub(super) fn guard_input(&self) -> Vec<Rule> {
        let owned = self.each(Part::Ipvs, |ip| {
            vec![vec![
                is_in(ip.destination(), ip.set(SetId::Owned)),
                jump("stray"),
            ]]
        });
        let steered = self.each(Part::Steering, |ip| {
            STEERED.map(|which| then(which(ip), [jump("stray")])).into()
        });
        let replies = self.only(Part::Ipvs, vec![pass_replies()]);
        // A connection to a backend on the host's network never reaches postrouting.
        [replies, owned, steered, self.run_chosen(vec![is_new()])].concat()
    }
}
