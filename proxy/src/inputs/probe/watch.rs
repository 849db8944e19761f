//! The life of one target: when it is probed, and when its verdict changes.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep_until};

use super::{Shared, check, failure::Cause};
use crate::model::{Probe, ProbeTarget, Verdict};

pub(super) async fn run(target: ProbeTarget, shared: Arc<Shared>) {
    let (backend, kind) = (target.address, target.probe.kind.name());
    let mut meter = shared.metrics.meter(&target);
    let mut streak = Streak::default();
    let (mut reported, mut previous) = (None, None);
    // Targets that start together take their second probe anywhere in the interval.
    let mut share = 1.0 - fastrand::f64();
    loop {
        let permit = shared.limits.admit().await;
        let started = Instant::now();
        let outcome = check::run(&target).await;
        drop(permit);

        let cause = outcome.as_ref().err().map(|failure| failure.cause);
        meter.count(cause);
        let first = streak.passing.is_none();
        // A backend that hung and now answers wrongly needs another remedy. Twice in a row, so
        // that one that fails in several ways does not flood the log.
        let new_reason = reported.is_some() && cause.is_some_and(|cause| Some(cause) != reported);
        let new_reason = std::mem::replace(&mut previous, cause) == cause && new_reason;
        match outcome {
            Err(failure) if failure.cause == Cause::Local => shared.limits.complain(&failure),
            outcome if streak.turns(outcome.is_ok(), &target.probe) || new_reason => {
                if new_reason {
                    meter.list(cause);
                } else {
                    meter.turn(cause);
                }
                reported = cause;
                let verdict = match outcome {
                    Ok(()) if first => {
                        tracing::debug!(%backend, kind, "backend passes its probe");
                        Verdict::Passing
                    }
                    Ok(()) => {
                        tracing::info!(%backend, kind, "backend passes its probe again");
                        Verdict::Passing
                    }
                    Err(failure) => {
                        tracing::warn!(%backend, kind, reason = %failure.detail, "backend fails its probe");
                        Verdict::Failing(failure.detail.into())
                    }
                };
                let _ = shared.results.send((target.clone(), verdict));
            }
            _ => {}
        }

        let mut pause = target.probe.interval.mul_f64(share);
        if streak.passing.is_none() {
            pause = pause.min(Duration::from_secs(1));
        }
        sleep_until(
            shared
                .limits
                .batched(started + pause, target.probe.interval),
        )
        .await;
        share = 0.9 + 0.2 * fastrand::f64();
    }
}

/// Applies `rise` and `fall`.
#[derive(Default)]
struct Streak {
    passing: Option<bool>,
    /// Results in a row that disagree with the verdict.
    against: u32,
}

impl Streak {
    /// Takes a result, and says whether it became the verdict.
    fn turns(&mut self, passed: bool, probe: &Probe) -> bool {
        if self.passing == Some(passed) {
            self.against = 0;
            return false;
        }
        self.against += 1;
        let needed = if passed { probe.rise } else { probe.fall };
        if self.passing.is_some() && self.against < needed {
            return false;
        }
        *self = Self {
            passing: Some(passed),
            against: 0,
        };
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Exchange, ProbeKind};

    #[test]
    fn the_first_result_decides_and_later_ones_need_a_run() {
        let probe = Probe {
            rise: 2,
            fall: 3,
            ..Probe::new(ProbeKind::Tcp(Exchange::default()))
        };
        for (results, expected) in [("+--+---+-++", "^.....^...^"), ("-++", "^.^")] {
            let mut streak = Streak::default();
            let mark = |result| {
                if streak.turns(result == '+', &probe) {
                    '^'
                } else {
                    '.'
                }
            };
            assert_eq!(results.chars().map(mark).collect::<String>(), expected);
        }
    }
}
