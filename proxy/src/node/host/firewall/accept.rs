//! Keeps the iptables chain that accepts what kube-proxy's iptables and IPVS modes accept.
//!
//! An accept in our own table could not overrule the policy of iptables' chains. The jumps to this one
//! are appended, so every rule that is already there comes first.

use std::{collections::BTreeSet, fmt, time::Duration};

use anyhow::{Context, Result};
use tokio::{sync::watch, time::timeout};
use tracing::{info, warn};

use super::{NameLookup, chains::has_legacy_filter};
use crate::{
    node::host::program::{feed, output_of},
    support::supervisor::Essential,
};

pub(crate) const CHAIN: &str = "PORTWAY-ACCEPT";
const HOOKS: [&str; 2] = ["INPUT", "FORWARD"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Accepts {
    /// There is to be no chain.
    Nothing,
    Traffic {
        /// What our table marks a new connection with if it is going to masquerade it.
        mark: u32,
        health_check_ports: BTreeSet<u16>,
    },
}

impl Accepts {
    /// As `iptables -S` prints the chain.
    fn listing(&self) -> Vec<String> {
        let Self::Traffic {
            mark,
            health_check_ports,
        } = self
        else {
            return Vec::new();
        };
        let forwarded = [
            format!("-m mark --mark {mark:#x}/{mark:#x}"),
            "-m conntrack --ctstate RELATED,ESTABLISHED -m addrtype ! --dst-type LOCAL".into(),
        ];
        let local = (health_check_ports.iter())
            .map(|port| format!("-p tcp -m tcp --dport {port} -m addrtype --dst-type LOCAL"));
        let rules = forwarded.into_iter().chain(local);
        let rules = rules.map(|matches| format!("-A {CHAIN} {matches} -j ACCEPT"));
        [format!("-N {CHAIN}")].into_iter().chain(rules).collect()
    }
}

/// The engine's handle on the task that keeps the chain. Until it is set, the chain stays as it is.
pub(crate) struct AcceptChain {
    wanted: watch::Sender<Option<Accepts>>,
    tried: watch::Receiver<Option<Accepts>>,
}

impl AcceptChain {
    /// The chain is checked again in every `period`, since a firewall's reload removes it.
    pub fn start(period: Duration) -> Self {
        let (wanted, mut requests) = watch::channel(None::<Accepts>);
        let (report, tried) = watch::channel(None);
        let task = async move {
            let mut complaints = BTreeSet::new();
            while !matches!(timeout(period, requests.changed()).await, Ok(Err(_))) {
                let Some(accepts) = requests.borrow_and_update().clone() else {
                    continue;
                };
                if accepts == Accepts::Nothing && *report.borrow() == Some(Accepts::Nothing) {
                    continue;
                }
                for table in FilterTable::all() {
                    match table.write(&accepts).await {
                        Ok(true) => info!("updated {table}"),
                        Ok(false) => {}
                        Err(error) if complaints.insert(table.program) => warn!(
                            "cannot keep {table}, so a drop policy there stops NodePorts and health checks: {error:#}"
                        ),
                        Err(_) => {}
                    }
                }
                report.send_replace(Some(accepts));
            }
        };
        Essential::spawn("the keeper of the iptables chain", task).detach();
        Self { wanted, tried }
    }

    #[cfg(test)]
    pub fn absent() -> Self {
        let wanted = watch::Sender::default();
        Self {
            tried: wanted.subscribe(),
            wanted,
        }
    }

    pub fn set(&self, accepts: Accepts) {
        if self.wanted.borrow().as_ref() != Some(&accepts) {
            self.wanted.send_replace(Some(accepts));
        }
    }

    /// Whether what was last set has been written, as far as it can be.
    pub fn is_current(&self) -> bool {
        *self.wanted.borrow() == *self.tried.borrow()
    }
}

/// The filter table of one family on one of iptables' back ends.
pub(crate) struct FilterTable {
    program: &'static str,
    /// Those of [`HOOKS`] that it has. We create no table and no built-in chain.
    hooks: Vec<&'static str>,
    /// False if the chain is known to be absent.
    may_have_chain: bool,
}

impl fmt::Display for FilterTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} chain {CHAIN}", self.program)
    }
}

impl FilterTable {
    fn all() -> Vec<Self> {
        let (names, mut tables) = (NameLookup::open(), Vec::new());
        for (family, nft, legacy) in [
            ("ip", "iptables-nft", "iptables-legacy"),
            ("ip6", "ip6tables-nft", "ip6tables-legacy"),
        ] {
            let has = |chain: &&str| names.has_chain(family, "filter", chain);
            tables.push(Self {
                program: nft,
                hooks: HOOKS.into_iter().filter(has).collect(),
                may_have_chain: has(&CHAIN),
            });
            tables.extend(has_legacy_filter(family).then(|| Self {
                program: legacy,
                hooks: HOOKS.into(),
                may_have_chain: true,
            }));
        }
        tables.retain(|table| table.may_have_chain || !table.hooks.is_empty());
        tables
    }

    pub async fn with_chain() -> Vec<Self> {
        let mut found = Vec::new();
        for table in Self::all() {
            found.extend((!table.chain().await.is_empty()).then_some(table));
        }
        found
    }

    async fn list(&self, chain: &str) -> Result<Vec<String>> {
        let listing = output_of(self.program, &["--wait", "-S", chain]).await;
        let listing = listing.with_context(|| format!("{} -S {chain}", self.program))?;
        Ok(listing.lines().map(Into::into).collect())
    }

    /// Empty if there is none, which iptables reports as an error.
    async fn chain(&self) -> Vec<String> {
        match self.may_have_chain {
            true => self.list(CHAIN).await.unwrap_or_default(),
            false => Vec::new(),
        }
    }

    /// In one transaction. Returns whether anything had to be written.
    pub async fn write(&self, accepts: &Accepts) -> Result<bool> {
        let (current, wanted) = (self.chain().await, accepts.listing());
        if current.is_empty() && wanted.is_empty() {
            return Ok(false);
        }
        let mut lines = Vec::new();
        for hook in &self.hooks {
            let (rules, jump) = (self.list(hook).await?, format!("{hook} -j {CHAIN}"));
            let jumps = rules.iter().filter(|rule| **rule == format!("-A {jump}"));
            match (jumps.count(), wanted.is_empty()) {
                (count, true) => lines.extend(vec![format!("-D {jump}"); count]),
                (0, false) => lines.push(format!("-A {jump}")),
                _ => {}
            }
        }
        if lines.is_empty() && current == wanted {
            return Ok(false);
        }
        match wanted.split_first() {
            Some((_, rules)) => lines.extend_from_slice(rules),
            None => lines.push(format!("-X {CHAIN}")),
        }
        // Declaring a chain empties it.
        let script = format!("*filter\n:{CHAIN} - [0:0]\n{}\nCOMMIT\n", lines.join("\n"));
        let program = format!("{}-restore", self.program);
        let restored = feed(&program, &["--noflush", "--wait"], script.as_bytes()).await;
        restored.context(program).map(|_| true)
    }
}
