//! Host firewalls that drop by default, and filters that IPVS traffic would pass by.

use super::{Check, Finding};
use crate::{
    model::DataPath,
    node::host::firewall::{FirewallChain, Needs, Opening, accept, read_legacy, read_nftables},
};

const CHECK: Check = Check("firewall");
/// How the tables and chains begin whose rules at the forward hook are no policy that IPVS escapes.
const KNOWN: [&str; 10] = [
    "kube-proxy",
    "kube-forward",
    "kube-services",
    "kube-external-services",
    "cali",
    "flannel",
    "docker",
    "cni-",
    "ts-forward",
    "portway-",
];

/// What must get through this node's firewall.
pub(super) struct FirewallDemands {
    /// One for each data path in use.
    pub needs: Vec<Needs>,
    pub health_check_ports: Vec<u16>,
    /// The proxy is yet to start, and will then add its own iptables chain.
    pub will_accept: bool,
    /// Some Service is on IPVS now.
    pub uses_ipvs: bool,
}

pub(super) async fn check(demands: &FirewallDemands, can_look: bool) -> Vec<Finding> {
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
            Ok(chains) => findings.extend(chains.iter().flat_map(|chain| judge(chain, demands))),
            Err(error) => findings.push(CHECK.skip(format!("cannot read {name} rules: {error}"))),
        }
    }
    CHECK.or_ok(findings, "no input or forward chain shuts Services out")
}

fn judge(chain: &FirewallChain, demands: &FirewallDemands) -> Vec<Finding> {
    let rules: Vec<_> = chain.rules.iter().map(|rule| spell_alike(rule)).collect();
    let closing = rules.iter().position(|rule| {
        let mut words = rule.iter().map(String::as_str);
        let verdict = words.find(|word| !["counter", "-j", "xt", "target"].contains(word));
        matches!(verdict, Some("drop" | "reject"))
    });
    let rules = &rules[..closing.unwrap_or(rules.len())];
    let is_bypassed = demands.uses_ipvs && !chain.is_input && !is_known(&chain.table);
    let bypassed = (is_bypassed && rules.iter().any(|rule| is_unknown_filter(rule))).then(|| {
        CHECK.warn(
            format!("{} filters forwarded packets, and connections to Services on IPVS do not pass it", name(chain)),
            "if it holds network policy, set --proxy-mode=nftables; `portway status` shows which Services are on IPVS",
        )
    });
    let closed = (closing.is_some() || chain.drops_by_default)
        .then(|| lacks(chain, rules, closing, demands));
    closed.flatten().into_iter().chain(bypassed).collect()
}

fn is_known(name: &str) -> bool {
    KNOWN.iter().any(|start| name.starts_with(start))
}

fn is_unknown_filter(rule: &[String]) -> bool {
    rule.iter()
        .enumerate()
        .any(|(index, word)| match word.as_str() {
            "drop" | "reject" | "queue" | "nfqueue" | "vmap" => !rule.contains(&"invalid".into()),
            "jump" | "goto" | "-j" | "-g" => rule.get(index + 1).is_some_and(|target| {
                !is_known(target) && !["accept", "return", "log", "drop"].contains(&target.as_str())
            }),
            _ => false,
        })
}

/// What a chain that turns traffic away lacks, if anything. `rules` are those before `closing`.
fn lacks(
    chain: &FirewallChain,
    rules: &[Vec<String>],
    closing: Option<usize>,
    demands: &FirewallDemands,
) -> Option<Finding> {
    let jumps_to = |target: &str| {
        rules.iter().any(|rule| {
            rule.last()
                .is_some_and(|word| word.eq_ignore_ascii_case(target))
        })
    };
    let has_ours = jumps_to(accept::CHAIN)
        || demands.will_accept && chain.program.is_some() && closing.is_none();
    if !chain.is_input && (has_ours || jumps_to("KUBE-FORWARD")) {
        return None;
    }
    let is_missing = |opening: &Opening| {
        let has = |rule: &Vec<String>, word: &str| rule.iter().any(|own| own == word);
        !(rules.iter())
            .any(|rule| has(rule, "accept") && opening.words.iter().all(|word| has(rule, word)))
    };
    let (mut missing, mut harmed) = (Vec::new(), Vec::new());
    let mut demand = |openings: Vec<Opening>, traffic| {
        let before = missing.len();
        missing.extend(openings.into_iter().filter(is_missing));
        harmed.extend((missing.len() > before).then_some(traffic));
    };
    let mut remedy = "accept them, in the firewall's saved configuration too";
    for needs in &demands.needs {
        let traffic = match (needs.path, chain.is_input) {
            (DataPath::Ipvs, true) => {
                remedy = "IPVS takes packets at input, so accept the NodePorts and every Service, externalIP and load balancer range";
                "connections to Services"
            }
            (DataPath::Ipvs, false) => "backends' replies",
            (DataPath::Nftables, true) => "connections to backends on the host's network",
            (DataPath::Nftables, false) => "forwarded connections to Services",
        };
        demand(needs.openings(chain.family, chain.is_input), traffic);
    }
    // On IPVS, the whole NodePort range is asked for.
    if chain.is_input
        && !has_ours
        && demands
            .needs
            .iter()
            .all(|needs| needs.path != DataPath::Ipvs)
    {
        let ports = demands.health_check_ports.iter().copied();
        demand(
            ports.map(Opening::tcp_port).collect(),
            "load balancers' health checks",
        );
    }
    if missing.is_empty() {
        return None;
    }

    let how = match closing {
        Some(_) => "ends by turning everything away",
        None => "drops by default",
    };
    let message = format!(
        "{} {how}, which may stop {}",
        name(chain),
        harmed.join(" and ")
    );
    let commands = missing
        .iter()
        .map(|opening| command(chain, closing, opening));
    Some(CHECK.warn(message, remedy).with(commands))
}

fn name(
    FirewallChain {
        family,
        table,
        name,
        program,
        ..
    }: &FirewallChain,
) -> String {
    match program {
        Some(program) => format!("{program} chain {name}"),
        None => format!("chain {name} of table {family} {table}"),
    }
}

/// Puts an accept as late as it can go, so that network policies still come first.
fn command(chain: &FirewallChain, closing: Option<usize>, opening: &Opening) -> String {
    let (
        FirewallChain {
            family,
            table,
            name,
            ..
        },
        Opening { nft, iptables, .. },
    ) = (chain, opening);
    match (chain.program, closing) {
        (Some(program), None) => format!("{program} -A {name} {iptables} -j ACCEPT"),
        (Some(program), Some(index)) => {
            format!("{program} -I {name} {} {iptables} -j ACCEPT", index + 1)
        }
        (None, None) => format!("nft add rule {family} {table} {name} {nft} accept"),
        (None, Some(index)) => {
            format!("nft insert rule {family} {table} {name} index {index} {nft} accept")
        }
    }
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

    fn findings(path: DataPath, listing: &str) -> Vec<Finding> {
        let needs = Needs {
            path,
            node_ports: 30000..=32767,
            ranges: ["10.96.0.0/16", "fd00::/112"]
                .map(|range| range.parse().unwrap())
                .into(),
        };
        let demands = FirewallDemands {
            needs: vec![needs],
            health_check_ports: vec![31000],
            will_accept: false,
            uses_ipvs: path == DataPath::Ipvs,
        };
        let chains = parse_legacy("ip", "iptables-legacy", listing);
        chains
            .iter()
            .flat_map(|chain| judge(chain, &demands))
            .collect()
    }

    fn commands(path: DataPath, listing: &str) -> Vec<String> {
        let findings = findings(path, listing).into_iter();
        findings.flat_map(|finding| finding.commands).collect()
    }

    #[test]
    fn an_accept_comes_after_the_policies_and_covers_the_health_check_ports() {
        let (dnat, policy) = (
            "-m conntrack --ctstate DNAT -j ACCEPT",
            "-A FORWARD -j cali-FORWARD\n",
        );
        for (listing, expected) in [
            (
                format!("-P FORWARD DROP\n{policy}"),
                format!("-A FORWARD {dnat}"),
            ),
            (
                format!("{policy}-A FORWARD -j DROP\n"),
                format!("-I FORWARD 2 {dnat}"),
            ),
            (
                format!("-P INPUT DROP\n-A INPUT {dnat}\n"),
                "-A INPUT -p tcp --dport 31000 -j ACCEPT".into(),
            ),
        ] {
            assert_eq!(
                commands(DataPath::Nftables, &listing),
                [format!("iptables-legacy {expected}")]
            );
        }
        let ours = format!("-P FORWARD DROP\n-A FORWARD -j {}\n", accept::CHAIN);
        assert!(findings(DataPath::Nftables, &ours).is_empty());
    }

    #[test]
    fn an_unknown_forward_filter_matters_only_to_ipvs() {
        for (rule, is_unknown) in [
            ("-j WEAVE-NPC", true),
            ("-s 10.244.1.5/32 -j DROP", true),
            ("-j cali-FORWARD", false),
            ("-m conntrack --ctstate INVALID -j DROP", false),
            ("-s 10.244.0.0/16 -j ACCEPT", false),
        ] {
            let listing = format!("-A FORWARD {rule}\n");
            assert_eq!(
                findings(DataPath::Ipvs, &listing).len(),
                usize::from(is_unknown),
                "{rule}"
            );
            assert!(findings(DataPath::Nftables, &listing).is_empty(), "{rule}");
        }
    }

    #[test]
    fn only_the_rules_that_a_closed_chain_lacks_are_asked_for() {
        let replies = "-A FORWARD -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT\n";
        let node_ports = "-A INPUT -p tcp -m tcp --dport 30000:32767 -j ACCEPT\n";
        for (listing, count) in [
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
            assert_eq!(commands(DataPath::Ipvs, &listing).len(), count, "{listing}");
        }
    }
}
