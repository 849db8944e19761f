//! Where objects come from: the API server and files. Kubernetes' wire formats stop here.

mod address;
pub mod annotations;
pub mod api;
pub mod manifests;
mod wire;

/// The same cases on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        cases: 1000,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
