//! Sharing a node with kube-proxy and other programs, and replacing kube-proxy.

mod companion;
mod leftovers;
mod other_programs;
mod takeover;

use super::Scenario;

pub fn scenarios() -> Vec<Scenario> {
    let files = [
        companion::scenarios(),
        leftovers::scenarios(),
        other_programs::scenarios(),
        takeover::scenarios(),
    ];
    files.into_iter().flatten().collect()
}
