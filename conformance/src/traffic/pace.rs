//! How much traffic a check makes. Under emulation a connection is dear, and every gap that it
//! could fall into is ten times as long.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

static EMULATED: AtomicBool = AtomicBool::new(false);

pub fn suit_emulator() {
    EMULATED.store(true, Ordering::Relaxed);
}

/// Answers in a row that show no other backend is being picked, for one of `targets` that must
/// all pass. IPVS takes backends in turn, so in the emulator a few are enough.
///
/// Where backends are picked at random, a check that retries would meet any fixed streak by luck in
/// the end. So the streak grows with each of the `strays` that a wrong backend has answered.
pub fn streak(targets: usize, strays: usize) -> usize {
    if EMULATED.load(Ordering::Relaxed) {
        4 + 2 * strays.min(20)
    } else {
        (40 / targets).max(10) + 10 * strays.min(20)
    }
}

/// Enough to tell 60% from 75% when backends are picked at random.
pub(super) const NATIVE_SAMPLE: usize = 1200;
/// Enough to tell them apart when backends are taken in turn, as IPVS takes them.
pub(super) const EMULATED_SAMPLE: usize = 400;

/// Connections to each target by which shares are judged.
pub fn sample() -> usize {
    if EMULATED.load(Ordering::Relaxed) {
        EMULATED_SAMPLE
    } else {
        NATIVE_SAMPLE
    }
}

/// Between the connections of a background load.
pub fn pause() -> Duration {
    Duration::from_millis(if EMULATED.load(Ordering::Relaxed) {
        70
    } else {
        20
    })
}
