//! Parts that are judged on their own, with no proxy.

mod fixtures;
mod ipvs_client;

use super::Scenario;

pub fn scenarios() -> Vec<Scenario> {
    let files = [fixtures::scenarios(), ipvs_client::scenarios()];
    files.into_iter().flatten().collect()
}
