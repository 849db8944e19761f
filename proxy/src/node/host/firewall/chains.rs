//! Reads other programs' input and forward chains.
//!
//! Listing them takes one netlink dump of each family's chains, which holds no rule and no set, and
//! so stays cheap beside a large kube-proxy ruleset. Their rules are read only for `portway doctor`.

use std::{collections::HashMap, io};

use nix::libc;
use portway_nft::wire::{Request, find, text};

use crate::node::{host::program::output_of, kernel::TABLE};

// From linux/netfilter/nf_tables.h.
pub(super) const TABLE_NAME: u16 = 1;
const TABLE_HANDLE: u16 = 4;
pub(super) const CHAIN_NAME: u16 = 3;
const CHAIN_HOOK: u16 = 4;
const CHAIN_POLICY: u16 = 5;
const HOOK_NUMBER: u16 = 1;

/// The nftables families that see IP traffic: the kernel's number, and nft's name.
pub(super) const FAMILIES: [(i32, &str); 3] = [
    (libc::NFPROTO_INET, "inet"),
    (libc::NFPROTO_IPV4, "ip"),
    (libc::NFPROTO_IPV6, "ip6"),
];

/// A chain at the input or the forward hook.
#[derive(Debug)]
pub(crate) struct FirewallChain {
    pub family: &'static str,
    pub table: String,
    pub name: String,
    pub is_input: bool,
    pub drops_by_default: bool,
    /// The iptables program that must be used to change it.
    pub program: Option<&'static str>,
    /// As the firewall's own program prints them.
    pub rules: Vec<String>,
}

/// One family's chains, without their rules. Blocks while the kernel lists them.
pub(super) fn list((number, family): (i32, &'static str)) -> io::Result<Vec<FirewallChain>> {
    Request::nftables(libc::NFT_MSG_GETCHAIN, number).dump(|chain| decode(family, chain))
}

pub(super) fn decode(family: &'static str, chain: &[u8]) -> Option<FirewallChain> {
    let number = |bytes, kind| Some(i32::from_be_bytes(*find(bytes, kind)?.first_chunk()?));
    let is_input = match number(find(chain, CHAIN_HOOK)?, HOOK_NUMBER)? {
        libc::NF_INET_LOCAL_IN => true,
        libc::NF_INET_FORWARD => false,
        _ => return None,
    };
    let (table, name) = (
        text(find(chain, TABLE_NAME)?),
        text(find(chain, CHAIN_NAME)?),
    );
    (table != TABLE).then(|| FirewallChain {
        family,
        table: table.into(),
        name: name.into(),
        is_input,
        drops_by_default: number(chain, CHAIN_POLICY) == Some(libc::NF_DROP),
        // iptables refuses to work on a table that holds a rule written by nft.
        program: match (family, table, name) {
            ("ip", "filter", "INPUT" | "FORWARD") => Some("iptables"),
            ("ip6", "filter", "INPUT" | "FORWARD") => Some("ip6tables"),
            _ => None,
        },
        rules: Vec::new(),
    })
}

/// Every family's chains, with their rules.
pub(crate) async fn read_nftables() -> io::Result<Vec<FirewallChain>> {
    let mut chains = tokio::task::spawn_blocking(list_oldest_first).await??;
    // nft and the shell would read any other name as more than a name.
    chains.retain(|chain| is_word(&chain.table) && is_word(&chain.name));
    for chain in &mut chains {
        let arguments = [
            "-s",
            "-t",
            "list",
            "chain",
            chain.family,
            &chain.table,
            &chain.name,
        ];
        let listing = output_of("nft", &arguments).await?;
        let lines = listing.lines().filter_map(|line| line.strip_prefix("\t\t"));
        let rules = lines.filter(|line| !line.starts_with("type "));
        chain.rules = rules.map(Into::into).collect();
    }
    Ok(chains)
}

/// In the order of `nft list chains`, which is that of the tables' handles.
fn list_oldest_first() -> io::Result<Vec<FirewallChain>> {
    let (mut chains, mut handles) = (Vec::new(), HashMap::new());
    for (number, family) in FAMILIES {
        chains.extend(list((number, family))?);
        handles.extend(
            Request::nftables(libc::NFT_MSG_GETTABLE, number).dump(|table| {
                let handle = u64::from_be_bytes(*find(table, TABLE_HANDLE)?.first_chunk()?);
                Some(((family, text(find(table, TABLE_NAME)?).to_owned()), handle))
            })?,
        );
    }
    chains.sort_by_cached_key(|chain| handles.get(&(chain.family, chain.table.clone())).copied());
    Ok(chains)
}

fn is_word(name: &str) -> bool {
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "_-.".contains(letter);
    !name.is_empty() && name.chars().all(is_plain)
}

/// Listing a table that is not loaded would load it.
pub(super) fn has_legacy_filter(family: &str) -> bool {
    let tables = std::fs::read_to_string(format!("/proc/net/{family}_tables_names"));
    tables.is_ok_and(|tables| tables.lines().any(|table| table == "filter"))
}

/// The filter table of legacy iptables, which netlink does not show, as `-S` prints it.
pub(crate) async fn list_legacy(family: &str, program: &str) -> io::Result<String> {
    match has_legacy_filter(family) {
        true => output_of(program, &["-w", "-S"]).await,
        false => Ok(String::new()),
    }
}

/// Its chains, with their rules.
pub(crate) async fn read_legacy(
    family: &'static str,
    program: &'static str,
) -> io::Result<Vec<FirewallChain>> {
    Ok(match &*list_legacy(family, program).await? {
        "" => Vec::new(),
        listing => parse_legacy(family, program, listing),
    })
}

pub(crate) fn parse_legacy(
    family: &'static str,
    program: &'static str,
    listing: &str,
) -> Vec<FirewallChain> {
    let chain = |name: &str| {
        let after = |verb| {
            let prefix = format!("{verb} {name} ");
            (listing.lines()).filter_map(move |line| line.strip_prefix(&prefix))
        };
        FirewallChain {
            family,
            table: "filter".into(),
            name: name.into(),
            is_input: name == "INPUT",
            drops_by_default: after("-P").next() == Some("DROP"),
            program: Some(program),
            rules: after("-A").map(Into::into).collect(),
        }
    };
    ["INPUT", "FORWARD"].map(chain).into()
}
