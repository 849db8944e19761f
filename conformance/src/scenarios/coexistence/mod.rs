//! Sharing a node with kube-proxy and other programs, and replacing kube-proxy.

mod companion;
mod data_paths;
mod leftovers;
mod other_programs;
mod returning;
mod takeover;

use super::Scenario;

pub fn scenarios() -> Vec<Scenario> {
    let files = [
        companion::scenarios(),
        data_paths::scenarios(),
        leftovers::scenarios(),
        returning::scenarios(),
        other_programs::scenarios(),
        takeover::scenarios(),
    ];
    files.into_iter().flatten().collect()
}
