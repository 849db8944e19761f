//! Judges how connections were shared between backends.

use std::ops::RangeInclusive;

use anyhow::{Result, ensure};

/// The chance that a right share falls off one end of its range. A check has up to twelve ends
/// (two for each of three backends in two families), so it fails wrongly less than once in a million.
const TAIL: f64 = 5e-8;
/// How far the proxy's rounding of weights may move a share.
const ROUNDING: f64 = 0.01;

/// Requires that `counts` are in the proportions of `shares`, as far as chance allows.
pub fn judge(counts: &[usize], shares: &[usize]) -> Result<()> {
    let (sample, total): (usize, usize) = (counts.iter().sum(), shares.iter().sum());
    ensure!(sample > 0, "no answers to judge");
    for (count, &share) in counts.iter().zip(shares) {
        let allowed = allowed(sample, share as f64 / total as f64);
        ensure!(
            allowed.contains(count),
            "they got {counts:?}, but a share of {share} in {total} gets {allowed:?}"
        );
    }
    Ok(())
}

/// The counts that a backend with this share can get if each connection is placed at random.
fn allowed(sample: usize, share: f64) -> RangeInclusive<usize> {
    // What one backend gets at most is what the others, together, leave at least.
    fewest(sample, share - ROUNDING)..=sample - fewest(sample, 1.0 - share - ROUNDING)
}

fn fewest(sample: usize, share: f64) -> usize {
    if share <= 0.0 {
        return 0;
    }
    let mut chance = 0.0;
    let is_unlikely = |of_count: &f64| {
        chance += of_count;
        chance < TAIL
    };
    binomial(sample, share).take_while(is_unlikely).count()
}

/// The chance of each count from 0 to `sample`, by way of logarithms because the first underflow.
fn binomial(sample: usize, share: f64) -> impl Iterator<Item = f64> {
    let of_none = sample as f64 * (1.0 - share).ln();
    (0..=sample).scan(of_none, move |logarithm, count| {
        let chance = logarithm.exp();
        *logarithm += ((sample - count) as f64 / (count + 1) as f64 * share / (1.0 - share)).ln();
        Some(chance)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::traffic::pace::{EMULATED_SAMPLE, NATIVE_SAMPLE};

    /// The chance that two backends pass for `shares` when the first truly gets `truth`.
    fn chance_of_passing(sample: usize, truth: f64, shares: [usize; 2]) -> f64 {
        binomial(sample, truth)
            .enumerate()
            .filter(|&(count, _)| judge(&[count, sample - count], &shares).is_ok())
            .map(|(_, chance)| chance)
            .sum()
    }

    #[test]
    fn the_distribution_is_that_of_four_coins() {
        let sixteenths = binomial(4, 0.5).map(|chance| (chance * 16.0).round());
        assert_eq!(Vec::from_iter(sixteenths), [1.0, 4.0, 6.0, 4.0, 1.0]);
    }

    #[test]
    fn right_shares_fail_less_than_once_in_a_million_even_when_rounded() {
        for sample in [EMULATED_SAMPLE, NATIVE_SAMPLE] {
            for (truth, shares) in [
                (0.75, [3, 1]),
                (0.741, [3, 1]),
                (0.5, [1, 1]),
                (0.1, [1, 9]),
            ] {
                let failing = 1.0 - chance_of_passing(sample, truth, shares);
                assert!(failing < 1e-7, "{truth} in {sample}: {failing}");
            }
        }
    }

    #[test]
    fn sixty_forty_at_random_does_not_pass_for_three_to_one() {
        assert!(chance_of_passing(NATIVE_SAMPLE, 0.6, [3, 1]) < 1e-6);
    }

    #[test]
    fn wrong_shares_taken_in_turn_fail_in_the_emulators_sample() {
        let counts = |percents: &[usize]| {
            Vec::from_iter(
                percents
                    .iter()
                    .map(|percent| percent * EMULATED_SAMPLE / 100),
            )
        };
        assert!(judge(&counts(&[75, 25]), &[3, 1]).is_ok());
        assert!(judge(&counts(&[60, 40]), &[3, 1]).is_err());
        // A backend that is counted twice, and one that is left out.
        assert!(judge(&counts(&[67, 33]), &[1, 1]).is_err());
        assert!(judge(&counts(&[80, 20, 0]), &[8, 1, 1]).is_err());
        assert!(judge(&[0, 0], &[1, 1]).is_err());
    }
}
