//! Restarts, faults and damage to what the proxy wrote.

mod api_faults;
mod faults;
mod repair;
mod restart;

use super::Scenario;

pub fn scenarios() -> Vec<Scenario> {
    let files = [
        api_faults::scenarios(),
        faults::scenarios(),
        repair::scenarios(),
        restart::scenarios(),
    ];
    files.into_iter().flatten().collect()
}
