//! Turns shares into the small whole weights that a kernel wants.

use super::{Backend, candidates::Candidate};

/// What scaled weights add up to at most. IPVS sums them in 31 bits.
const MAX_TOTAL: f64 = 1e9;
/// How far rounding may move a backend from its share.
const TOLERANCE: f64 = 0.005;

/// Scales a group so that its weights add up to the given totals, however many members it has.
pub(super) fn scale(mut group: Vec<&mut Candidate<'_>>, cluster_total: f64, local_total: f64) {
    let factor = |total: f64, sum: f64| if sum > 0.0 { total / sum } else { 0.0 };
    let cluster = factor(
        cluster_total,
        group.iter().map(|candidate| candidate.cluster_weight).sum(),
    );
    let local = factor(
        local_total,
        group.iter().map(|candidate| candidate.local_weight).sum(),
    );
    for member in &mut group {
        member.cluster_weight *= cluster;
        member.local_weight *= local;
    }
}

/// Merges backends that were reached by several ways, and rounds the weights.
pub(super) fn finish(mut candidates: Vec<Candidate<'_>>) -> Vec<Backend> {
    candidates.sort_by_key(|candidate| candidate.address);
    candidates.dedup_by(|later, kept| {
        let same = later.address == kept.address;
        if same {
            kept.cluster_weight += later.cluster_weight;
            kept.local_weight += later.local_weight;
            kept.serving |= later.serving;
            kept.hairpin |= later.hairpin;
            kept.masquerade |= later.masquerade;
        }
        same
    });
    let cluster = multiplier(candidates.iter().map(|candidate| candidate.cluster_weight));
    let local = multiplier(candidates.iter().map(|candidate| candidate.local_weight));
    (candidates.into_iter())
        .map(|candidate| Backend {
            address: candidate.address,
            cluster_weight: round(candidate.cluster_weight, cluster),
            local_weight: round(candidate.local_weight, local),
            out: candidate.out.filter(|_| candidate.cluster_weight == 0.0),
            serving: candidate.serving,
            hairpin: candidate.hairpin,
            masquerade: candidate.masquerade,
            cluster: candidate.cluster,
        })
        .collect()
}

fn round(weight: f64, multiplier: f64) -> u32 {
    if weight > 0.0 {
        (weight * multiplier).round().max(1.0) as u32
    } else {
        0
    }
}

/// The smallest factor that makes the weights whole. Weighted round robin gives the heaviest
/// backend a run of connections as long as its lead, so smaller weights mix better.
fn multiplier(weights: impl Iterator<Item = f64> + Clone) -> f64 {
    let weights = weights.filter(|weight| *weight > 0.0);
    if weights.clone().all(|weight| weight.fract() == 0.0) {
        return 1.0;
    }
    let lightest = weights.clone().fold(f64::INFINITY, f64::min);
    let total: f64 = weights.clone().sum();
    let is_whole = |weight: f64| (weight.round() - weight).abs() <= weight * TOLERANCE;
    // With the lightest at 100, every weight is within the tolerance of a whole number.
    (1..=100)
        .map(|units| f64::from(units) / lightest)
        .take_while(|factor| total * factor <= MAX_TOTAL)
        .find(|factor| weights.clone().all(|weight| is_whole(weight * factor)))
        .unwrap_or(MAX_TOTAL / total)
}
