//! Which iptables chains are kube-proxy's, and which of them may go.

/// The tables that it writes to.
pub(super) const TABLES: [&str; 3] = ["filter", "nat", "mangle"];

const BUILT_IN: [&str; 5] = ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"];
/// By whole name: the kubelet, kube-router and k3s have `KUBE-` chains too.
const NAMES: [&str; 13] = [
    "KUBE-EXTERNAL-SERVICES",
    "KUBE-FORWARD",
    "KUBE-IPVS-FILTER",
    "KUBE-IPVS-OUT-FILTER",
    "KUBE-LOAD-BALANCER",
    "KUBE-NODE-PORT",
    "KUBE-NODEPORTS",
    "KUBE-PROXY-CANARY",
    "KUBE-PROXY-FIREWALL",
    "KUBE-SERVICES",
    "KUBE-SOURCE-RANGES-FIREWALL",
    MARK,
    MASQUERADE,
];
/// Followed by a hash of 16 characters.
const PREFIXES: [&str; 6] = [
    "KUBE-SVC-",
    "KUBE-SVL-",
    "KUBE-EXT-",
    "KUBE-FW-",
    "KUBE-SEP-",
    "KUBE-XLB-",
];
/// Network plugins can be told to use this chain, which needs the next to have any effect.
const MARK: &str = "KUBE-MARK-MASQ";
const MASQUERADE: &str = "KUBE-POSTROUTING";

pub(super) fn is_kube_proxys(chain: &str) -> bool {
    let hash = PREFIXES
        .iter()
        .find_map(|prefix| chain.strip_prefix(prefix));
    NAMES.contains(&chain) || hash.is_some_and(|hash| hash.len() == 16)
}

/// A rule that leads to a chain.
#[derive(Debug, PartialEq)]
pub(super) struct Jump {
    pub from: String,
    pub to: String,
    /// What names it for deletion: its handle, or its text.
    pub rule: Vec<u8>,
}

/// What to delete from one table, in this order.
#[derive(Debug, PartialEq)]
pub(super) struct Removal {
    pub jumps: Vec<Jump>,
    /// Emptied, but kept because another program's rule names them.
    pub named: Vec<String>,
    pub chains: Vec<String>,
}

impl Removal {
    /// `jumps` must hold at least those from the chains that are not kube-proxy's. `None` if there
    /// is nothing to delete.
    pub fn plan(mut chains: Vec<String>, mut jumps: Vec<Jump>) -> Option<Self> {
        jumps.retain(|jump| is_kube_proxys(&jump.to) && !is_kube_proxys(&jump.from));
        // kube-proxy itself jumps to it only from its own chains.
        let lent = jumps.iter().any(|jump| jump.to == MARK);
        let stays = |chain: &str| lent && [MARK, MASQUERADE].contains(&chain);
        jumps.retain(|jump| !stays(&jump.to));
        chains.retain(|chain| is_kube_proxys(chain) && !stays(chain));
        let (jumps, foreign): (Vec<_>, Vec<_>) =
            (jumps.into_iter()).partition(|jump| BUILT_IN.contains(&jump.from.as_str()));
        let (named, chains): (_, Vec<_>) =
            (chains.into_iter()).partition(|chain| foreign.iter().any(|jump| jump.to == *chain));
        (!chains.is_empty()).then_some(Self {
            jumps,
            named,
            chains,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SERVICE: &str = "KUBE-SVC-NPX46M4PTMTKRN6Y";

    /// The chains that go, those that are only emptied, and the targets of the jumps that go.
    fn plan(chains: &[&str], jumps: &[(&str, &str)]) -> Option<[String; 3]> {
        let jump = |(from, to): &(&str, &str)| Jump {
            from: from.to_string(),
            to: to.to_string(),
            rule: Vec::new(),
        };
        let chains = chains.iter().map(|chain| chain.to_string()).collect();
        let removal = Removal::plan(chains, jumps.iter().map(jump).collect())?;
        let targets = removal.jumps.into_iter().map(|jump| jump.to).collect();
        Some([removal.chains, removal.named, targets].map(|names: Vec<_>| names.join(" ")))
    }

    #[test]
    fn other_programs_kube_chains_are_no_leftovers() {
        let chains = [
            "KUBE-FIREWALL",
            "KUBE-KUBELET-CANARY",
            "KUBE-IPTABLES-HINT",
            "KUBE-ROUTER-SERVICES",
            "KUBE-SVC-MINE",
        ];
        assert_eq!(plan(&chains, &[("INPUT", "KUBE-FIREWALL")]), None);
    }

    #[test]
    fn the_masquerade_chains_stay_while_a_plugin_uses_them() {
        let chains = [SERVICE, MARK, MASQUERADE];
        let own = [("POSTROUTING", MASQUERADE), (SERVICE, MARK)];
        let all = [&chains.join(" "), "", MASQUERADE].map(String::from);
        assert_eq!(plan(&chains, &own), Some(all));
        let lent = [own[0], own[1], ("CNI-DN-1", MARK)];
        assert_eq!(
            plan(&chains, &lent),
            Some([SERVICE, "", ""].map(String::from))
        );
        assert_eq!(plan(&chains[1..], &lent), None);
    }

    #[test]
    fn a_chain_that_another_program_names_is_only_emptied() {
        let jumps = [("OUTPUT", "KUBE-SERVICES"), ("VPN", "KUBE-SERVICES")];
        assert_eq!(
            plan(&["KUBE-SERVICES", SERVICE], &jumps),
            Some([SERVICE, "KUBE-SERVICES", "KUBE-SERVICES"].map(String::from))
        );
    }
}
