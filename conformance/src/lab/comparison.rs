//! Keeps each proxy's results, and sets them side by side.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::scenarios::Scenario;
use crate::world::Kind;

const COLUMNS: [(Kind, &str); 4] = [
    (Kind::Portway, "portway IPVS"),
    (Kind::PortwayNftables, "portway nftables"),
    (Kind::KubeProxyNftables, "kube-proxy nftables"),
    (Kind::KubeProxyIpvs, "kube-proxy IPVS"),
];

/// Whether each scenario passed, by name.
pub type PassedByName = BTreeMap<String, bool>;

fn path(logs: &Path, proxy: Kind) -> PathBuf {
    logs.join(format!("{proxy:?}.json"))
}

/// So that a run that breaks off leaves no older results to be taken for its own.
pub fn forget(logs: &Path, proxy: Kind) {
    let _ = fs::remove_file(path(logs, proxy));
}

/// Empty for a proxy that has not been run.
pub fn load(logs: &Path, proxy: Kind) -> Result<PassedByName> {
    let text = fs::read_to_string(path(logs, proxy)).unwrap_or_else(|_| "{}".to_owned());
    Ok(serde_json::from_str(&text)?)
}

/// Adds to what is saved, so that single scenarios can be run again.
pub fn save(logs: &Path, proxy: Kind, results: &PassedByName) -> Result<()> {
    let mut all = load(logs, proxy)?;
    all.extend(results.clone());
    Ok(fs::write(
        path(logs, proxy),
        serde_json::to_string_pretty(&all)?,
    )?)
}

/// Passes per topic, then each scenario that some proxy failed.
pub fn table(logs: &Path, scenarios: &[Scenario]) -> Result<String> {
    let mut columns = Vec::new();
    for (proxy, _) in COLUMNS {
        columns.push(load(logs, proxy)?);
    }
    let header = |first| {
        format!(
            "| {first} | {} |\n|---|---|---|---|---|\n",
            COLUMNS.map(|(_, title)| title).join(" | ")
        )
    };
    let row = |label: &str, cell: &dyn Fn(&PassedByName) -> String| {
        format!(
            "| {label} | {} |\n",
            columns.iter().map(cell).collect::<Vec<_>>().join(" | ")
        )
    };

    let mut text = header("Topic");
    let mut topics: Vec<_> = scenarios
        .iter()
        .filter_map(|scenario| Some(scenario.name.split_once("::")?.0))
        .collect();
    topics.dedup();
    for topic in topics {
        text += &row(&format!("`{topic}`"), &|results| {
            score(results, &format!("{topic}::"))
        });
    }
    text += &row("**All**", &|results| format!("**{}**", score(results, "")));

    write!(text, "\n{}", header("Scenario that a proxy fails"))?;
    for Scenario {
        name, difference, ..
    } in scenarios
    {
        if columns
            .iter()
            .any(|results| results.get(name) == Some(&false))
        {
            let reason = difference
                .map(|reason| format!(": {reason}"))
                .unwrap_or_default();
            let verdict = |results: &PassedByName| {
                results
                    .get(name)
                    .map_or("-", |&passed| if passed { "pass" } else { "**fail**" })
                    .to_owned()
            };
            text += &row(&format!("`{name}`{reason}"), &verdict);
        }
    }
    Ok(text)
}

fn score(results: &PassedByName, prefix: &str) -> String {
    let run = || results.iter().filter(|(name, _)| name.starts_with(prefix));
    match run().count() {
        0 => "-".to_owned(),
        total => format!("{}/{total}", run().filter(|(_, passed)| **passed).count()),
    }
}
