//! Host firewalls that drop by default. An accept in our table cannot overrule a drop in another.

use std::io;

use serde::Deserialize;

use super::{Check, Finding};
use crate::{
    model::DataPath,
    node::host::program::output_of,
    node::{
        host::firewall::{Needs, Opening},
        kernel::TABLE,
    },
};

const CHECK: Check = Check("firewall");

#[derive(Debug, Default, Deserialize)]
struct Chain {
    family: String,
    table: String,
    name: String,
    hook: Option<String>,
    policy: Option<String>,
    /// The iptables program that must be used to change it.
    #[serde(skip)]
    program: Option<&'static str>,
    /// As the firewall's own program prints them.
    #[serde(skip)]
    rules: Vec<String>,
}

pub(super) async fn check(needs: &Needs, can_look: bool) -> Vec<Finding> {
    if !can_look {
        return vec![CHECK.skip("reading the rules takes nft and NET_ADMIN")];
    }
    let mut findings = Vec::new();
    let listings = [
        ("nftables", nftables().await),
        ("iptables-legacy", legacy("ip", "iptables-legacy").await),
        ("ip6tables-legacy", legacy("ip6", "ip6tables-legacy").await),
    ];
    for (name, chains) in listings {
        match chains {
            Ok(chains) => findings.extend(chains.iter().filter_map(|it| it.judge(needs))),
            Err(error) => findings.push(CHECK.skip(format!("cannot read {name} rules: {error}"))),
        }
    }
    CHECK.or_ok(findings, "no input or forward chain shuts Services out")
}

async fn nftables() -> io::Result<Vec<Chain>> {
    #[derive(Deserialize)]
    struct Listing {
        nftables: Vec<Item>,
    }
    #[derive(Deserialize)]
    struct Item {
        chain: Option<Chain>,
    }
    let listing: Listing =
        serde_json::from_str(&output_of("nft", &["-j", "list", "chains"]).await?)?;
    let mut chains: Vec<_> = (listing.nftables.into_iter().filter_map(|it| it.chain))
        .filter(|it| matches!(it.hook.as_deref(), Some("input" | "forward")))
        .filter(|it| ["ip", "ip6", "inet"].contains(&&*it.family) && it.table != TABLE)
        // nft and the shell would read any other name as more than a name.
        .filter(|it| is_word(&it.table) && is_word(&it.name))
        .collect();
    for chain in &mut chains {
        let Chain {
            family,
            table,
            name,
            ..
        } = &*chain;
        let text = output_of("nft", &["-s", "-t", "list", "chain", family, table, name]).await?;
        let lines = text.lines().filter_map(|line| line.strip_prefix("\t\t"));
        chain.rules = (lines.filter(|it| !it.starts_with("type ")).map(Into::into)).collect();
        // iptables refuses to work on a table that holds a rule written by nft.
        chain.program = match (&*chain.family, &*chain.table, &*chain.name) {
            ("ip", "filter", "INPUT" | "FORWARD") => Some("iptables"),
            ("ip6", "filter", "INPUT" | "FORWARD") => Some("ip6tables"),
            _ => None,
        };
    }
    Ok(chains)
}

fn is_word(name: &str) -> bool {
    name.chars()
        .all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c))
}

async fn legacy(family: &str, program: &'static str) -> io::Result<Vec<Chain>> {
    // Listing a table that is not loaded would load it.
    let tables = std::fs::read_to_string(format!("/proc/net/{family}_tables_names"));
    if !tables.is_ok_and(|it| it.lines().any(|table| table == "filter")) {
        return Ok(Vec::new());
    }
    Ok(parse_legacy(
        family,
        program,
        &output_of(program, &["-w", "-S"]).await?,
    ))
}

fn parse_legacy(family: &str, program: &'static str, listing: &str) -> Vec<Chain> {
    let chain = |name: &str| {
        let after = |verb| {
            let prefix = format!("{verb} {name} ");
            (listing.lines()).filter_map(move |line| line.strip_prefix(&prefix))
        };
        Chain {
            family: family.into(),
            name: name.into(),
            hook: Some(name.to_lowercase()),
            policy: after("-P").next().map(str::to_lowercase),
            program: Some(program),
            rules: after("-A").map(Into::into).collect(),
            ..Chain::default()
        }
    };
    ["INPUT", "FORWARD"].map(chain).into()
}

impl Chain {
    fn judge(&self, needs: &Needs) -> Option<Finding> {
        let rules: Vec<_> = self.rules.iter().map(|it| spell_alike(it)).collect();
        let closing = rules.iter().position(|rule| {
            let mut words = rule.iter().map(String::as_str);
            let verdict = words.find(|it| !["counter", "-j", "xt", "target"].contains(it));
            matches!(verdict, Some("drop" | "reject"))
        });
        let how = match closing {
            Some(_) => "ends by turning everything away",
            None if self.policy.as_deref() == Some("drop") => "drops by default",
            None => return None,
        };
        let is_input = self.hook.as_deref() == Some("input");
        let mut missing = needs.openings(&self.family, is_input);
        for rule in &rules[..closing.unwrap_or(rules.len())] {
            if rule.iter().any(|word| word == "accept") {
                missing.retain(|it| !it.words.iter().all(|word| rule.contains(word)));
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
        let Self {
            family,
            table,
            name,
            ..
        } = self;
        let command = |Opening { nft, iptables, .. }| match self.program {
            Some(program) => format!("{program} -I {name} {iptables} -j ACCEPT"),
            None => format!("nft insert rule {family} {table} {name} {nft} accept"),
        };
        let chain = match self.program {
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
}

/// A rule's words, so that nft's and iptables' spellings of the ones that matter here are the same.
fn spell_alike(rule: &str) -> Vec<String> {
    let words = rule.split([' ', ',', '"']).filter(|it| !it.is_empty());
    let respell = |word: &str| match word.contains('/') {
        true => word.to_owned(),
        false => word.replace(':', "-").to_lowercase(),
    };
    words.map(respell).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_rules_that_a_closed_chain_lacks_are_asked_for() {
        let needs = Needs {
            path: DataPath::Ipvs,
            node_ports: 30000..=32767,
            ranges: ["10.96.0.0/16", "fd00::/112"]
                .map(|it| it.parse().unwrap())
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
            let findings = chains.iter().filter_map(|it| it.judge(&needs));
            assert_eq!(
                findings.flat_map(|it| it.commands).count(),
                commands,
                "{listing}"
            );
        }
    }
}
