//! kube-proxy's nftables tables, and its iptables chains where those live in nftables. Netlink needs
//! no `iptables` program, whose version would have to suit every other program's rules.

use std::{fmt, io};

use nix::libc;
use portway_nft::wire::{Request, attributes, find, text, transact};

use super::chains::{Jump, Removal, TABLES, is_kube_proxys};

// From linux/netfilter/nf_tables.h.
const TABLE: u16 = 1;
const CHAIN_NAME: u16 = 3;
const RULE_CHAIN: u16 = 2;
const RULE_HANDLE: u16 = 3;
const RULE_EXPRESSIONS: u16 = 4;
const EXPRESSION_NAME: u16 = 1;
/// The expression's data, the immediate's data, its verdict, and the verdict's chain.
const PATH_TO_TARGET: [u16; 4] = [2, 2, 2, 2];

const OWN_TABLE: &str = "kube-proxy";
/// Fits a socket's default buffer, and lets other writers in between.
const REQUESTS_PER_TRANSACTION: usize = 1000;

#[derive(Clone, Copy)]
pub(super) struct TableFamily(i32);

impl fmt::Display for TableFamily {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.0 {
            libc::NFPROTO_IPV4 => "ip",
            _ => "ip6",
        })
    }
}

impl TableFamily {
    fn request(self, command: i32, table: &str) -> Request {
        Request::nftables(command, self.0).string(TABLE, table)
    }
}

/// An iptables table that holds chains of kube-proxy's.
pub(super) struct Iptables {
    family: TableFamily,
    table: &'static str,
    pub removal: Removal,
}

impl fmt::Display for Iptables {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}tables table {}", self.family, self.table)
    }
}

/// The families that have a table of kube-proxy's own, and the iptables tables with its chains.
pub(super) fn survey() -> io::Result<(Vec<TableFamily>, Vec<Iptables>)> {
    let (mut own, mut shared) = (Vec::new(), Vec::new());
    for family in [libc::NFPROTO_IPV4, libc::NFPROTO_IPV6].map(TableFamily) {
        let tables = Request::nftables(libc::NFT_MSG_GETTABLE, family.0);
        let tables = tables.dump(|table| string(table, TABLE))?;
        own.extend(
            tables
                .iter()
                .any(|name| name == OWN_TABLE)
                .then_some(family),
        );
        if !tables.iter().any(|name| TABLES.contains(&name.as_str())) {
            continue;
        }
        let chains = Request::nftables(libc::NFT_MSG_GETCHAIN, family.0);
        let chains = chains.dump(|chain| string(chain, TABLE).zip(string(chain, CHAIN_NAME)))?;
        for table in TABLES {
            let chains = chains.iter().filter(|(owner, _)| owner == table);
            let (theirs, others): (Vec<_>, _) =
                (chains.map(|(_, name)| name.clone())).partition(|name| is_kube_proxys(name));
            if theirs.is_empty() {
                continue;
            }
            // Chain by chain, which spares reading kube-proxy's many rules.
            let mut jumps = Vec::new();
            for chain in others {
                let rules = family.request(libc::NFT_MSG_GETRULE, table);
                jumps.extend(rules.string(RULE_CHAIN, &chain).dump(jump)?);
            }
            shared.extend(Removal::plan(theirs, jumps).map(|removal| Iptables {
                family,
                table,
                removal,
            }));
        }
    }
    Ok((own, shared))
}

fn string(message: &[u8], kind: u16) -> Option<String> {
    find(message, kind).map(|value| text(value).into())
}

fn jump(rule: &[u8]) -> Option<Jump> {
    let target = attributes(find(rule, RULE_EXPRESSIONS)?)
        .filter(|(_, expression)| find(expression, EXPRESSION_NAME).map(text) == Some("immediate"))
        .find_map(|(_, expression)| PATH_TO_TARGET.into_iter().try_fold(expression, find))?;
    Some(Jump {
        from: string(rule, RULE_CHAIN)?,
        to: text(target).into(),
        rule: find(rule, RULE_HANDLE)?.into(),
    })
}

pub(super) fn remove_tables(families: &[TableFamily]) -> io::Result<()> {
    (families.iter())
        .try_for_each(|family| transact(&[family.request(libc::NFT_MSG_DELTABLE, OWN_TABLE)]))
}

impl Iptables {
    pub fn remove(&self) -> io::Result<()> {
        let Removal {
            jumps,
            named,
            chains,
        } = &self.removal;
        let request = |command| self.family.request(command, self.table);
        let rules_of = |chain: &String| request(libc::NFT_MSG_DELRULE).string(RULE_CHAIN, chain);
        let deletion = |chain: &String| request(libc::NFT_MSG_DELCHAIN).string(CHAIN_NAME, chain);
        let requests: Vec<_> = (jumps.iter())
            .map(|jump| rules_of(&jump.from).bytes(RULE_HANDLE, &jump.rule))
            .chain(named.iter().chain(chains).map(rules_of))
            .chain(chains.iter().map(deletion))
            .collect();
        (requests.chunks(REQUESTS_PER_TRANSACTION)).try_for_each(transact)
    }
}
