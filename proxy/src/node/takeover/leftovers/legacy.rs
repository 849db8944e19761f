//! kube-proxy's chains in legacy iptables, which only its own programs can edit.

use std::{fmt, io, sync::Once, time::Duration};

use anyhow::{Context, bail, ensure};
use portway_nft::process;
use tracing::warn;

use super::chains::{Jump, Removal, TABLES};

const TIMEOUT: Duration = Duration::from_secs(120);

/// The survey is repeated for as long as the proxy runs.
static WARNED: Once = Once::new();

/// A table that holds chains of kube-proxy's.
pub(super) struct LegacyTable {
    /// `ip` or `ip6`.
    family: &'static str,
    name: &'static str,
    pub removal: Removal,
}

impl fmt::Display for LegacyTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "legacy {}tables table {}", self.family, self.name)
    }
}

/// Reads only the tables that exist, since reading one would create it.
pub(super) async fn survey() -> Vec<LegacyTable> {
    let mut found = Vec::new();
    for family in ["ip", "ip6"] {
        let names = std::fs::read_to_string(format!("/proc/net/{family}_tables_names"));
        let names = names.unwrap_or_default();
        for name in TABLES {
            if !names.lines().any(|line| line == name) {
                continue;
            }
            match run(format!("{family}tables-legacy-save"), &["-t", name], &[]).await {
                Ok(saved) => found.extend(parse(&saved).map(|removal| LegacyTable {
                    family,
                    name,
                    removal,
                })),
                Err(error) => WARNED.call_once(|| warn!(
                    "kube-proxy's chains in legacy {family}tables table {name}, if any, stay: {error:#}"
                )),
            }
        }
    }
    found
}

fn parse(saved: &str) -> Option<Removal> {
    let chains = (saved.lines()).filter_map(|line| line.strip_prefix(':')?.split(' ').next());
    let jumps = saved.lines().filter_map(|line| {
        let rule = line.strip_prefix("-A ")?;
        // A jump to a chain takes no options, so it ends the line.
        let (rest, to) = rule.rsplit_once(' ')?;
        (rest.ends_with(" -j") || rest.ends_with(" -g")).then_some(())?;
        Some(Jump {
            from: rule.split(' ').next()?.into(),
            to: to.into(),
            rule: rule.into(),
        })
    });
    Removal::plan(chains.map(String::from).collect(), jumps.collect())
}

impl LegacyTable {
    pub async fn remove(&self) -> anyhow::Result<()> {
        let program = format!("{}tables-legacy-restore", self.family);
        let script = script(self.name, &self.removal);
        run(program, &["--noflush", "--wait"], script.as_bytes()).await?;
        Ok(())
    }
}

fn script(table: &str, removal: &Removal) -> String {
    let Removal {
        jumps,
        named,
        chains,
    } = removal;
    let lines: String = (jumps.iter())
        .map(|jump| format!("-D {}\n", String::from_utf8_lossy(&jump.rule)))
        .chain(
            named
                .iter()
                .chain(chains)
                .map(|chain| format!("-F {chain}\n")),
        )
        .chain(chains.iter().map(|chain| format!("-X {chain}\n")))
        .collect();
    format!("*{table}\n{lines}COMMIT\n")
}

async fn run(program: String, arguments: &[&str], input: &[u8]) -> anyhow::Result<String> {
    let output = match process::run(&program, arguments, input, TIMEOUT).await {
        Err(error) if error.kind() == io::ErrorKind::TimedOut => bail!("{program} hangs: {error}"),
        output => output.with_context(|| format!("cannot run {program}"))?,
    };
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "{program}: {:.500}",
        complaint.trim()
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_comment_is_not_a_jump() {
        let saved = r#"*nat
:OUTPUT ACCEPT [0:0]
:KUBE-SERVICES - [0:0]
-A OUTPUT -m comment --comment "service portals" -j KUBE-SERVICES
-A OUTPUT -m comment --comment "was -j KUBE-SERVICES"
COMMIT
"#;
        let expected = r#"*nat
-D OUTPUT -m comment --comment "service portals" -j KUBE-SERVICES
-F KUBE-SERVICES
-X KUBE-SERVICES
COMMIT
"#;
        assert_eq!(script("nat", &parse(saved).unwrap()), expected);
    }
}
