//! Not a unit test, which would make the compiler build every scenario a second time.

use clap::ValueEnum;
use portway_conformance::scenarios::{self, Mechanism};

#[test]
fn the_quick_set_covers_every_mechanism() {
    let mut scenarios = scenarios::all();
    scenarios.retain(|scenario| {
        !scenario.whatever_the_path && !scenario.full_run_only && scenario.difference.is_none()
    });
    for &mechanism in Mechanism::value_variants() {
        let covered = scenarios
            .iter()
            .any(|scenario| scenario.mechanism == Some(mechanism));
        assert!(covered, "no scenario covers {mechanism:?}");
    }
}
