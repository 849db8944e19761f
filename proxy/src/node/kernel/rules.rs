//! Our routing rule, and those of other programs that would get in its way.

use anyhow::Context;
use futures::TryStreamExt;
use rtnetlink::packet_route::{
    route::RouteProtocol,
    rule::{RuleAction, RuleAttribute, RuleFlags, RuleMessage},
};

use super::{
    Routing,
    routing::{LOCAL_TABLE, OURS, families},
};

/// After the local table and before the rules of network plugins.
const PRIORITY: u32 = 90;
/// systemd-networkd deletes every rule of another protocol that it did not make.
const PROTOCOL: RuleAttribute = RuleAttribute::Protocol(RouteProtocol::Kernel);

/// What matters to us of a routing rule.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct RoutingRule {
    pub priority: u32,
    /// The mark bits that it selects by, and that are set.
    mark: u32,
    inverted: bool,
    table: u8,
}

impl RoutingRule {
    fn decode(message: &RuleMessage) -> Self {
        let (mut priority, mut mark, mut mask) = (0, 0, u32::MAX);
        for attribute in &message.attributes {
            match attribute {
                RuleAttribute::Priority(value) => priority = *value,
                RuleAttribute::FwMark(value) => mark = *value,
                RuleAttribute::FwMask(value) => mask = *value,
                _ => {}
            }
        }
        Self {
            priority,
            mark: mark & mask,
            inverted: message.header.flags.contains(RuleFlags::Invert),
            table: message.header.table,
        }
    }

    /// Whether it may take packets from the local table, which some plugins move further back.
    pub fn precedes_local(self, rules: &[Self]) -> bool {
        let mut local = rules.iter().filter(|rule| rule.table == LOCAL_TABLE);
        self.contests(0) && local.any(|rule| self.priority < rule.priority)
    }

    /// Whether it may take packets from our rule, or shows that another program uses our mark.
    pub fn contests(self, mark: u32) -> bool {
        let takes_unmarked = self.mark == 0 || self.inverted;
        let comes_first = self.priority <= PRIORITY && self.table != LOCAL_TABLE;
        comes_first && takes_unmarked || self.mark & mark != 0
    }
}

/// Release 0.1.0 gave the rule our routes' protocol.
fn is_ours(message: &RuleMessage) -> bool {
    let rule = RoutingRule::decode(message);
    let has = |attribute| message.attributes.contains(&attribute);
    let is_current = has(PROTOCOL) && rule.priority == PRIORITY && rule.mark.is_power_of_two();
    rule.table == OURS && (is_current || has(RuleAttribute::Protocol(OURS.into())))
}

impl Routing {
    /// Our routing rules, and everyone else's.
    pub(super) async fn rules(&self) -> anyhow::Result<(Vec<RuleMessage>, Vec<RoutingRule>)> {
        let mut rules: Vec<RuleMessage> = Vec::new();
        for (_, version) in families() {
            let mut request = self.handle.rule().get(version);
            // A strict dump takes nothing but the family.
            let header = &mut request.message_mut().header;
            (header.table, header.action) = (0, RuleAction::Unspec);
            let found = request.execute().try_collect::<Vec<_>>().await;
            rules.extend(found.context("cannot list routing rules")?);
        }
        let (ours, others): (_, Vec<_>) = rules.into_iter().partition(is_ours);
        Ok((ours, others.iter().map(RoutingRule::decode).collect()))
    }

    /// Adds the rule for a mark before it removes any other of ours. Returns whether it wrote.
    pub(super) async fn write_rule(&self, mark: Option<u32>) -> anyhow::Result<bool> {
        let (wanted, unwanted): (Vec<_>, Vec<_>) =
            self.rules().await?.0.into_iter().partition(|rule| {
                rule.attributes.contains(&PROTOCOL) && Some(RoutingRule::decode(rule).mark) == mark
            });
        let mut wrote = !unwanted.is_empty();
        for (family, _) in families() {
            if let Some(mark) = mark
                && wanted.iter().all(|rule| rule.header.family != family)
            {
                let request = self.handle.rule().add().action(RuleAction::ToTable);
                let mut request = (request.table_id(OURS.into()).priority(PRIORITY)).fw_mark(mark);
                let message = request.message_mut();
                message.header.family = family;
                (message.attributes).extend([RuleAttribute::FwMask(mark), PROTOCOL]);
                (request.execute().await).context("cannot add the routing rule")?;
                wrote = true;
            }
        }
        for rule in unwanted {
            let deleted = self.handle.rule().del(rule).execute().await;
            deleted.context("cannot delete the routing rule")?;
        }
        Ok(wrote)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_rule_that_can_take_our_packets_or_shares_our_bit_contests() {
        for (priority, mark, inverted, table, expected) in [
            (0, 0, false, LOCAL_TABLE, false),
            (32766, 0, false, 254, false),
            // wg-quick's, when it starts before us and after.
            (32765, 0xca6c, true, 252, true),
            (88, 0, false, 254, true),
            (89, 0x1, true, 252, true),
            // Cilium's for its proxies, and Tailscale's.
            (9, 0x200, false, 252, false),
            (5210, 0x80000, false, 254, false),
        ] {
            let rule = RoutingRule {
                priority,
                mark,
                inverted,
                table,
            };
            assert_eq!(rule.contests(1 << 15), expected, "{rule:?}");
        }
    }
}
