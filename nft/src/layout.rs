//! The sets and chains of a table, without the sets' elements.

use std::borrow::Cow;

use nftables::{
    stmt::Statement,
    types::{NfChainType, NfHook},
};

use crate::Record;

/// What a table should consist of.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Layout {
    /// A set is known by its name: one whose definition changes needs a new name.
    pub sets: Vec<Set>,
    /// Likewise, a chain whose hook or priority changes needs a new name.
    pub chains: Vec<Chain>,
    /// Chains that are written only if the table lacks them.
    pub defaults: Vec<Chain>,
}

/// One part of a key or a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    /// An IPv4 address.
    Ipv4,
    /// An IPv6 address.
    Ipv6,
    /// A transport protocol.
    Protocol,
    /// A transport port.
    Port,
    /// A port of one protocol, such as `tcp`. A map with a [`Field::Number`] in its key needs this
    /// in its value: nft 1.0.6 cannot add a rule for one that it reads back with `th dport` there.
    PortOf(&'static str),
    /// A number as `numgen` and `jhash` give it; keys only.
    Number,
    /// A jump to a chain; values only.
    Jump,
}

/// A set or, if it has a value, a map.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Set {
    /// Its name in the table.
    pub name: Cow<'static, str>,
    /// The parts of its key.
    pub key: Vec<Field>,
    /// The parts of its value; none for a set.
    pub value: Vec<Field>,
    /// How it is matched and filled.
    pub kind: SetKind,
}

/// How a set is matched and filled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SetKind {
    /// Whole keys.
    Exact,
    /// Ranges of keys that have several parts. Elements must not overlap.
    Ranges,
    /// Filled by rules, up to a size.
    Learned {
        /// The most elements that it holds.
        size: u32,
        /// Seconds that an element lasts unless its rule says otherwise.
        timeout: Option<u32>,
    },
}

impl Set {
    /// A set of whole keys.
    pub fn new(name: impl Into<Cow<'static, str>>, key: impl Into<Vec<Field>>) -> Self {
        Self {
            name: name.into(),
            key: key.into(),
            value: Vec::new(),
            kind: SetKind::Exact,
        }
    }
}

/// A chain and its rules.
#[derive(Clone, Debug, PartialEq)]
pub struct Chain {
    /// Its name in the table.
    pub name: String,
    /// The type, hook and priority of a base chain. Its policy is always accept.
    pub hook: Option<(NfChainType, NfHook, i32)>,
    /// At least one, since a chain is found by its rules.
    pub rules: Rules,
}

/// A chain's rules.
#[derive(Clone, Debug, PartialEq)]
pub enum Rules {
    /// All chains of this kind change in one transaction.
    Typed(Vec<Vec<Statement<'static>>>),
    /// In nft's own syntax, for what its JSON cannot say. Never put a user's text here. These
    /// chains are written just before the typed ones, so they cannot jump to one or have a hook.
    Source(Vec<String>),
    /// Written last, so only a map's element can jump to it.
    Record(Record),
}

impl Chain {
    /// A chain that others jump to.
    pub fn new(name: &str, rules: impl IntoIterator<Item = Vec<Statement<'static>>>) -> Self {
        Self {
            name: name.into(),
            hook: None,
            rules: Rules::Typed(rules.into_iter().collect()),
        }
    }

    /// Makes it a base chain that sees every packet.
    pub fn filter(mut self, hook: NfHook, priority: i32) -> Self {
        self.hook = Some((NfChainType::Filter, hook, priority));
        self
    }

    /// Makes it a base chain that sees the host's own packets, and has those routed again whose
    /// mark it changes.
    pub fn route(mut self, priority: i32) -> Self {
        self.hook = Some((NfChainType::Route, NfHook::Output, priority));
        self
    }

    /// Makes it a base chain that sees the first packet of each connection.
    pub fn nat(mut self, hook: NfHook, priority: i32) -> Self {
        self.hook = Some((NfChainType::NAT, hook, priority));
        self
    }

    /// The comment of each rule. It is a digest of the rule, so that the kernel's rules can be
    /// compared with ours without decoding them.
    pub(crate) fn fingerprints(&self) -> Vec<String> {
        match &self.rules {
            Rules::Source(rules) => rules.iter().map(|rule| digest(rule.as_bytes())).collect(),
            Rules::Record(record) => vec![digest(format!("{record:?}").as_bytes())],
            Rules::Typed(rules) => (rules.iter())
                .map(|rule| digest(&serde_json::to_vec(rule).unwrap_or_default()))
                .collect(),
        }
    }
}

/// FNV-1a, which unlike the standard hasher is the same in every build.
fn digest(bytes: &[u8]) -> String {
    format!("{:08x}", const_fnv1a_hash::fnv1a_hash_32(bytes, None))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rule;

    /// Running nodes hold these as rule comments. Other values would have every chain rewritten.
    #[test]
    fn each_kind_of_rule_keeps_its_released_digest() {
        let blocked = rule::is_in(rule::header("ip", "saddr"), "blocked");
        let record = Record {
            map: "clients4".into(),
            ipv6: false,
            seconds: 10_800,
        };
        for (rules, digest) in [
            (Rules::Typed(vec![vec![blocked, rule::DROP]]), "37bcf3a9"),
            (
                Rules::Source(vec!["ct state new accept".into()]),
                "b06ddf0b",
            ),
            (Rules::Record(record), "9deab7cc"),
        ] {
            let chain = Chain {
                rules,
                ..Chain::new("chain", [])
            };
            assert_eq!(chain.fingerprints(), [digest]);
        }
    }
}
