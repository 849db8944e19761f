//! Services that other clusters export.

mod clusterset_dns;
mod failover;
mod import_setup;
mod imports;
mod karmada;
mod submariner;

use super::Scenario;

pub fn scenarios() -> Vec<Scenario> {
    let files = [
        clusterset_dns::scenarios(),
        failover::scenarios(),
        import_setup::scenarios(),
        imports::scenarios(),
        karmada::scenarios(),
        submariner::scenarios(),
    ];
    files.into_iter().flatten().collect()
}
