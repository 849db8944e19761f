//! Restarts, upgrades, faults and damage to what the proxy wrote.

mod api_faults;
mod credentials;
mod faults;
mod process;
mod repair;
mod restart;
mod upgrade;

use super::Scenario;

pub fn scenarios() -> Vec<Scenario> {
    let files = [
        api_faults::scenarios(),
        credentials::scenarios(),
        faults::scenarios(),
        process::scenarios(),
        repair::scenarios(),
        restart::scenarios(),
        upgrade::scenarios(),
    ];
    files.into_iter().flatten().collect()
}
