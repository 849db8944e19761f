//! How much traffic a check makes. Under emulation a connection is dear, and every gap that it
//! could fall into is ten times as long.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

static EMULATED: AtomicBool = AtomicBool::new(false);

pub fn suit_emulator() {
    EMULATED.store(true, Ordering::Relaxed);
}

/// Answers in a row that show no other backend is being picked. IPVS takes backends in turn, so
/// in the emulator a few are enough.
pub fn streak() -> usize {
    if EMULATED.load(Ordering::Relaxed) {
        4
    } else {
        10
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
