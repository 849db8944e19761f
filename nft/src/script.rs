//! Renders the part of a layout that is out of date as input for `nft`.

use std::fmt::Write;

use nftables::{
    schema::{self, FlushObject, NfCmd, NfListObject, NfObject, Nftables, SetType, SetTypeValue},
    types::{NfChainPolicy, NfFamily},
};

use crate::{Chain, Field, Rules, Set, SetKind};

/// Whether nft 1.0.6 can be told of a set in JSON.
fn is_typed(set: &Set) -> bool {
    !set.key.contains(&Field::Number)
        && !set.value.contains(&Field::Jump)
        // It would silently make a set of such a map.
        && set.value.len() <= 1
        && set.kind == SetKind::Exact
}

/// The script in nft's own syntax, if JSON will not do: all the sets, and the source chains.
pub(crate) fn source(table: &str, sets: &[&Set], chains: &[&Chain]) -> Option<String> {
    let chains: Vec<_> = (chains.iter())
        .filter_map(|chain| match &chain.rules {
            Rules::Source(rules) => Some((chain, rules)),
            Rules::Typed(_) | Rules::Record(_) => None,
        })
        .collect();
    if chains.is_empty() && sets.iter().all(|set| is_typed(set)) {
        return None;
    }
    let mut script = format!("add table inet {table}\n");
    for set in sets {
        let kind = if set.value.is_empty() { "set" } else { "map" };
        let _ = writeln!(
            script,
            "add {kind} inet {table} {} {{ {} }}",
            set.name,
            definition(set)
        );
    }
    for (Chain { name, .. }, _) in &chains {
        let _ = writeln!(
            script,
            "add chain inet {table} {name}\nflush chain inet {table} {name}"
        );
    }
    for (chain, rules) in chains {
        for (rule, comment) in rules.iter().zip(chain.fingerprints()) {
            let _ = writeln!(
                script,
                "add rule inet {table} {} {rule} comment \"{comment}\"",
                chain.name
            );
        }
    }
    Some(script)
}

fn definition(set: &Set) -> String {
    // A number has no type name. `typeof` is kept to those sets, because it stores data that an
    // older nft on the host may fail to read.
    let by_example = set.key.contains(&Field::Number);
    let join = |fields: &[Field]| {
        let words = fields.iter().map(|field| {
            String::from(match (field, by_example) {
                (Field::Ipv4, false) => "ipv4_addr",
                (Field::Ipv4, true) => "ip daddr",
                (Field::Ipv6, false) => "ipv6_addr",
                (Field::Ipv6, true) => "ip6 daddr",
                (Field::Protocol, false) => "inet_proto",
                (Field::Protocol, true) => "meta l4proto",
                (Field::Port | Field::PortOf(_), false) => "inet_service",
                (Field::PortOf(protocol), true) => return format!("{protocol} dport"),
                (Field::Port, true) => "th dport",
                (Field::Number, _) => "numgen random mod 1",
                (Field::Jump, _) => "verdict",
            })
        });
        words.collect::<Vec<_>>().join(" . ")
    };
    let mut text = format!(
        "{} {}",
        if by_example { "typeof" } else { "type" },
        join(&set.key)
    );
    if !set.value.is_empty() {
        let _ = write!(text, " : {}", join(&set.value));
    }
    match set.kind {
        SetKind::Exact => text + ";",
        SetKind::Ranges => text + "; flags interval;",
        SetKind::Learned {
            size,
            timeout: None,
        } => format!("{text}; size {size}; flags dynamic;"),
        SetKind::Learned {
            size,
            timeout: Some(timeout),
        } => {
            format!("{text}; size {size}; flags dynamic, timeout; timeout {timeout}s;")
        }
    }
}

/// The commands, followed by one that lists the table.
pub(crate) fn json_with_listing(table: &str, commands: &Nftables<'_>) -> Vec<u8> {
    let listing = serde_json::json!({ "list": { "table": { "family": "inet", "name": table } } });
    let mut document = serde_json::json!(commands);
    if let Some(commands) = document["nftables"].as_array_mut() {
        commands.push(listing);
    }
    document.to_string().into_bytes()
}

/// The one transaction that replaces the typed chains. Sets keep their elements.
pub(crate) fn json(table: &str, sets: &[&Set], chains: &[&Chain]) -> Nftables<'static> {
    let family = NfFamily::INet;
    let table = std::borrow::Cow::<str>::Owned(table.into());
    let mut commands = vec![NfCmd::Add(NfListObject::Table(schema::Table {
        family,
        name: table.clone(),
        handle: None,
    }))];
    commands.extend(sets.iter().map(|set| {
        let (table, name) = (table.clone(), set.name.clone());
        NfCmd::Add(if set.value.is_empty() {
            NfListObject::Set(Box::new(schema::Set {
                family,
                table,
                name,
                set_type: set_type(&set.key),
                ..schema::Set::default()
            }))
        } else {
            NfListObject::Map(Box::new(schema::Map {
                family,
                table,
                name,
                set_type: set_type(&set.key),
                map: set_type(&set.value),
                ..schema::Map::default()
            }))
        })
    }));
    let mut rules = Vec::new();
    for chain in chains {
        let named = schema::Chain {
            family,
            table: table.clone(),
            name: chain.name.clone().into(),
            ..schema::Chain::default()
        };
        let Rules::Typed(typed) = &chain.rules else {
            // A typed rule may jump to it, and its own rule is written later.
            if matches!(chain.rules, Rules::Record(_)) {
                commands.push(NfCmd::Add(NfListObject::Chain(named)));
            }
            continue;
        };
        commands.push(NfCmd::Add(NfListObject::Chain(schema::Chain {
            _type: chain.hook.map(|(kind, _, _)| kind),
            hook: chain.hook.map(|(_, hook, _)| hook),
            prio: chain.hook.map(|(_, _, priority)| priority),
            policy: chain.hook.map(|_| NfChainPolicy::Accept),
            ..named.clone()
        })));
        commands.push(NfCmd::Flush(FlushObject::Chain(named)));
        rules.extend(
            typed
                .iter()
                .zip(chain.fingerprints())
                .map(|(rule, comment)| {
                    NfCmd::Add(NfListObject::Rule(schema::Rule {
                        family,
                        table: table.clone(),
                        chain: chain.name.clone().into(),
                        expr: rule.clone().into(),
                        comment: Some(comment.into()),
                        ..schema::Rule::default()
                    }))
                }),
        );
    }
    let objects = commands.into_iter().chain(rules).map(NfObject::CmdObject);
    Nftables {
        objects: objects.collect(),
    }
}

fn set_type(key: &[Field]) -> SetTypeValue<'static> {
    let types: Vec<_> = (key.iter())
        .filter_map(|field| match field {
            Field::Ipv4 => Some(SetType::Ipv4Addr),
            Field::Ipv6 => Some(SetType::Ipv6Addr),
            Field::Protocol => Some(SetType::InetProto),
            Field::Port | Field::PortOf(_) => Some(SetType::InetService),
            Field::Number | Field::Jump => None,
        })
        .collect();
    match types[..] {
        [single] => SetTypeValue::Single(single),
        _ => SetTypeValue::Concatenated(types.into()),
    }
}
