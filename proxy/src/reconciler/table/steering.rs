//! The fixed chains that bring packets to IPVS, and stop those that it did not take.

use portway_nft::rule::*;

use super::{
    chains::Fixed,
    oversize,
    sets::{Part, SetId},
    words::*,
};
use crate::{model::Family, reconciler::desired::Marker};

impl Fixed<'_> {
    /// A SYN from before the front existed has been through the nat hook; sent again, it would go
    /// straight to IPVS.
    fn readmit(&self) -> Vec<Rule> {
        self.each(Part::Ipvs, |ip| {
            vec![then(vec![is_new()], ip.drop_unlisted_sources())]
        })
    }

    /// The packets that a routing rule must deliver to IPVS.
    fn steered(&self, ip: Ip) -> [Rule; 3] {
        [
            vec![ip.is_marked(Marker::Steered), is_not_local()],
            vec![
                ip.goes_to(SetId::Lingering),
                has(ct("state"), "established"),
                is_not_local(),
            ],
            // A flow that gets no replies is never established.
            vec![
                is(meta(MetaKey::L4proto), number(17)),
                ip.goes_to(SetId::Lingering),
                has(ct("status"), "confirmed"),
                is_not_local(),
            ],
        ]
    }

    pub(super) fn steer_incoming(&self) -> Vec<Rule> {
        let large = oversize::follow_flow(Some(oversize::from_bridge()));
        // As for the host, below: a pod gets the error while it is still sending.
        let narrow = then(
            vec![is(meta(MetaKey::L4proto), word("sctp"))],
            [Ip(Family::V4).is_marked(Marker::Front), allow_fragments()],
        );
        let sizes = self.only(Part::Ipvs, [large, vec![narrow]].concat());
        [self.readmit(), sizes, self.steer()].concat()
    }

    /// The host's own packets need it too: IPVS leaves a packet for a backend on this node's network
    /// on the route that it had.
    pub(super) fn steer_output(&self) -> Vec<Rule> {
        // Once steered, a refusal would have to come from an address that is not local.
        let refused = self.each(Part::Ipvs, |ip| {
            vec![vec![ip.is_marked(Marker::Refused), is_new(), ACCEPT]]
        });
        // A local route is as wide as the loopback device, and SCTP does not always recover from a
        // "too big" error that arrives while it is sending.
        let narrow = self.only(
            Part::Ipvs,
            vec![vec![
                Ip(Family::V4).is_marked(Marker::Front),
                allow_fragments(),
            ]],
        );
        let large = self.only(Part::Ipvs, oversize::follow_flow(None));
        [refused, narrow, large, self.steer()].concat()
    }

    fn steer(&self) -> Vec<Rule> {
        let mark = meta(MetaKey::Mark);
        let set_mark = assign(mark.clone(), or(mark, number(self.settings.steering_mark)));
        self.each(Part::Ipvs, |ip| {
            // The kernel cannot send an IPv4 "too big" error from an address that is not local.
            let allow_fragments = (ip.0 == Family::V4).then(allow_fragments);
            self.steered(ip)
                .map(|rule| {
                    then(
                        rule,
                        [set_mark.clone()]
                            .into_iter()
                            .chain(allow_fragments.clone()),
                    )
                })
                .into()
        })
    }

    pub(super) fn unmark(&self) -> Vec<Rule> {
        let (mark, bit) = (meta(MetaKey::Mark), self.settings.steering_mark);
        let unmarked = vec![is(and(mark.clone(), number(bit)), number(0)), ACCEPT];
        let clear = assign(mark.clone(), and(mark, number(!bit)));
        let ours = self.each(Part::Ipvs, |ip| {
            // A packet that was steered may since have been translated.
            (self
                .steered(ip)
                .into_iter()
                .chain([ip.was_marked(Marker::Steered)]))
            .map(|rule| then(rule, [clear.clone()]))
            .collect()
        });
        [self.only(Part::Ipvs, vec![unmarked]), ours].concat()
    }

    /// What IPVS did not take must not reach a server on the host. A first packet is dropped, not
    /// refused, so that the client tries again after a repair.
    pub(super) fn guard_input(&self) -> Vec<Rule> {
        let stray = self.each(Part::Ipvs, |ip| {
            let owned = vec![is_in(ip.destination(), ip.set(SetId::Owned))];
            [owned]
                .into_iter()
                .chain(self.steered(ip))
                .map(|rule| then(rule, [jump("stray")]))
                .collect()
        });
        let replies = self.only(
            Part::Ipvs,
            vec![vec![is(ct("direction"), word("reply")), ACCEPT]],
        );
        // A connection to a backend on the host's network never reaches postrouting.
        [replies, stray, self.run_chosen(vec![is_new()])].concat()
    }
}
