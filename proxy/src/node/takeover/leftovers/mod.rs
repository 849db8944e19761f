//! What kube-proxy, in any of its modes, has put in this node's kernel.

mod chains;
mod ipsets;
mod ipvs;
mod legacy;
mod nftables;

use std::{collections::HashSet, time::Duration};

use anyhow::Context;
use tokio::task::spawn_blocking;

use self::{chains::Removal, ipsets::Ipsets, ipvs::IpvsLeftovers};
use crate::model::Socket;

pub struct Leftovers {
    rules: Rules,
    legacy: Vec<legacy::LegacyTable>,
    ipvs: IpvsLeftovers,
}

/// What is read and removed with blocking calls.
struct Rules {
    tables: Vec<nftables::TableFamily>,
    iptables: Vec<nftables::Iptables>,
    ipsets: Ipsets,
}

impl Rules {
    fn survey() -> anyhow::Result<Self> {
        let (tables, iptables) = nftables::survey().context("cannot list nftables")?;
        let ipsets = Ipsets::survey().context("cannot list ipsets")?;
        Ok(Self {
            tables,
            iptables,
            ipsets,
        })
    }

    fn remove(self) -> anyhow::Result<()> {
        nftables::remove_tables(&self.tables).context("cannot delete its nftables tables")?;
        for table in &self.iptables {
            (table.remove()).with_context(|| format!("cannot delete its chains in {table}"))?;
        }
        // Last, since they are the proof of which virtual servers were kube-proxy's.
        self.ipsets.destroy().context("cannot destroy its ipsets")
    }
}

impl Leftovers {
    /// Changes nothing.
    pub async fn survey() -> anyhow::Result<Self> {
        let rules = spawn_blocking(Rules::survey).await??;
        Ok(Self {
            ipvs: IpvsLeftovers::survey(&rules.ipsets).await?,
            legacy: legacy::survey().await,
            rules,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.describe().is_empty()
    }

    /// A line for each kind of thing that a takeover would remove or adopt.
    pub fn describe(&self) -> Vec<String> {
        let Self {
            rules,
            legacy,
            ipvs,
        } = self;
        let chains = |removal: &Removal, table: &dyn std::fmt::Display| {
            format!("{} in {table}", count(removal.chains.len(), "chain"))
        };
        let tables = rules.tables.iter();
        (tables.map(|family| format!("nftables table {family} kube-proxy")))
            .chain(
                rules
                    .iptables
                    .iter()
                    .map(|table| chains(&table.removal, table)),
            )
            .chain(legacy.iter().map(|table| chains(&table.removal, table)))
            .chain(ipvs.describe())
            .chain(rules.ipsets.describe())
            .collect()
    }

    pub(super) fn frontends(&self) -> HashSet<Socket> {
        self.ipvs.frontends.iter().copied().collect()
    }

    /// Removes all but the virtual servers that are ours by now, and returns what there was.
    pub(super) async fn remove(drain: Duration) -> anyhow::Result<Vec<String>> {
        let mut found = Self::survey().await?;
        let description = found.describe();
        if !found.ipvs.describe().is_empty() {
            // Before the rules, which keep the host's servers off the bound addresses.
            found.ipvs.remove(drain).await?;
            found = Self::survey().await?;
        }
        for table in &found.legacy {
            (table.remove().await)
                .with_context(|| format!("cannot delete its chains in {table}"))?;
        }
        spawn_blocking(|| found.rules.remove()).await??;
        Ok(description)
    }
}

fn count(number: usize, noun: &str) -> String {
    let ending = match number {
        1 => "",
        _ if noun.ends_with('s') => "es",
        _ => "s",
    };
    format!("{number} {noun}{ending}")
}
