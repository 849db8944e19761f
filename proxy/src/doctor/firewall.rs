//! Host firewalls that drop by default. An accept in our table cannot overrule a drop in another.

use super::{Check, Finding};
use crate::{
    model::DataPath,
    node::host::firewall::{FirewallChain, Needs, Opening, read_legacy, read_nftables},
};

const CHECK: Check = Check("firewall");

pub(super) async fn check(needs: &Needs, can_look: bool) -> Vec<Finding> {
    if !can_look {
        return vec![CHECK.skip("reading the rules takes nft and NET_ADMIN")];
    }
    let mut findings = Vec::new();
    let listings = [
        ("nftables", read_nftables().await),
        (
            "iptables-legacy",
            read_legacy("ip", "iptables-legacy").await,
        ),
        (
            "ip6tables-legacy",
            read_legacy("ip6", "ip6tables-legacy").await,
        ),
    ];
    for (name, chains) in listings {
        match chains {
            Ok(chains) => findings.extend(chains.iter().filter_map(|chain| judge(chain, needs))),
            Err(error) => findings.push(CHECK.skip(format!("cannot read {name} rules: {error}"))),
        }
    }
    CHECK.or_ok(findings, "no input or forward chain shuts Services out")
}

/// What a chain that turns traffic away lacks, if anything.
fn judge(chain: &FirewallChain, needs: &Needs) -> Option<Finding> {
    let rules: Vec<_> = chain.rules.iter().map(|rule| spell_alike(rule)).collect();
    let closing = rules.iter().position(|rule| {
        let mut words = rule.iter().map(String::as_str);
        let verdict = words.find(|word| !["counter", "-j", "xt", "target"].contains(word));
        matches!(verdict, Some("drop" | "reject"))
    });
    let how = match closing {
        Some(_) => "ends by turning everything away",
        None if chain.drops_by_default => "drops by default",
        None => return None,
    };
    let is_input = chain.is_input;
    let mut missing = needs.openings(chain.family, is_input);
    for rule in &rules[..closing.unwrap_or(rules.len())] {
        if rule.iter().any(|word| word == "accept") {
            missing.retain(|opening| !opening.words.iter().all(|word| rule.contains(word)));
        }
    }
    if missing.is_empty() {
        return None;
    }

    let harmed = match (needs.path, is_input) {
        (DataPath::Ipvs, true) => "connections to Services",
        (DataPath::Ipvs, false) => "backends' replies",
        (DataPath::Nftables, true) => "connections to backends on the host's network",
        (DataPath::Nftables, false) => "forwarded connections to Services",
    };
    let remedy = match (needs.path, is_input) {
        (DataPath::Ipvs, true) => {
            "IPVS takes packets at input, so accept the NodePorts and every Service, externalIP and load balancer range"
        }
        _ => "accept them, in the firewall's saved configuration too",
    };
    let FirewallChain {
        family,
        table,
        name,
        ..
    } = chain;
    let command = |Opening { nft, iptables, .. }| match chain.program {
        Some(program) => format!("{program} -I {name} {iptables} -j ACCEPT"),
        None => format!("nft insert rule {family} {table} {name} {nft} accept"),
    };
    let chain = match chain.program {
        Some(program) => format!("{program} chain {name}"),
        None => format!("chain {name} of table {family} {table}"),
    };
    let message = format!("{chain} {how}, which may stop {harmed}");
    Some(
        CHECK
            .warn(message, remedy)
            .with(missing.into_iter().map(command)),
    )
}

/// A rule's words, so that nft's and iptables' spellings of the ones that matter here are the same.
fn spell_alike(rule: &str) -> Vec<String> {
    let words = rule.split([' ', ',', '"']).filter(|word| !word.is_empty());
    let respell = |word: &str| match word.contains('/') {
        true => word.to_owned(),
        false => word.replace(':', "-").to_lowercase(),
    };
    words.map(respell).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::host::firewall::parse_legacy;

    #[test]
    fn only_the_rules_that_a_closed_chain_lacks_are_asked_for() {
        let needs = Needs {
            path: DataPath::Ipvs,
            node_ports: 30000..=32767,
            ranges: ["10.96.0.0/16", "fd00::/112"]
                .map(|range| range.parse().unwrap())
                .into(),
        };
        let replies = "-A FORWARD -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT\n";
        let node_ports = "-A INPUT -p tcp -m tcp --dport 30000:32767 -j ACCEPT\n";
        for (listing, commands) in [
            ("-P INPUT ACCEPT\n-A INPUT -p tcp -j DROP\n".to_owned(), 0),
            ("-P FORWARD DROP\n".into(), 1),
            (
                "-A INPUT -j REJECT --reject-with icmp-host-prohibited\n".into(),
                4,
            ),
            (format!("-P INPUT DROP\n{node_ports}"), 3),
            (format!("{replies}-A FORWARD -j DROP\n"), 0),
            (format!("-A FORWARD -j DROP\n{replies}"), 1),
        ] {
            let chains = parse_legacy("ip", "iptables-legacy", &listing);
            let findings = chains.iter().filter_map(|chain| judge(chain, &needs));
            assert_eq!(
                findings.flat_map(|finding| finding.commands).count(),
                commands,
                "{listing}"
            );
        }
    }
}
