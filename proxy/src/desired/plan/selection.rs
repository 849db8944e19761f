//! Chooses the cluster-wide and the node-local pool.

use super::{Exclusion, PortContext, candidates::Candidate, clusters};
use crate::{
    desired::catalog::Catalog,
    model::{EndpointExtra, Name},
};

/// In order of preference. A pool is drawn from the first tier that has a member.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Tier {
    Ready,
    Backup,
    Terminating,
}

fn tier(candidate: &Candidate<'_>) -> Option<Tier> {
    match candidate {
        Candidate { out: Some(_), .. } => None,
        Candidate {
            ready: true,
            backup: false,
            ..
        } => Some(Tier::Ready),
        Candidate { ready: true, .. } => Some(Tier::Backup),
        Candidate {
            serving: true,
            terminating: true,
            ..
        } => Some(Tier::Terminating),
        _ => None,
    }
}

pub(super) fn select(
    catalog: &Catalog,
    context: PortContext<'_>,
    candidates: &mut [Candidate<'_>],
) {
    for candidate in candidates
        .iter_mut()
        .filter(|candidate| candidate.weight == 0)
    {
        candidate.out = Some(Exclusion::WeightZero);
    }

    // The two pools fall back independently, and hints never apply to the local one.
    let best = candidates
        .iter()
        .filter(|candidate| candidate.local)
        .filter_map(tier)
        .min();
    for candidate in candidates.iter_mut().filter(|candidate| candidate.local) {
        if best.is_some() && tier(candidate) == best {
            candidate.local_weight = candidate.weight.into();
        }
    }

    let best = candidates.iter().filter_map(tier).min();
    for candidate in candidates
        .iter_mut()
        .filter(|candidate| candidate.out.is_none())
    {
        candidate.out = match tier(candidate) {
            None => Some(Exclusion::NotReady),
            tier if tier == best => None,
            Some(Tier::Terminating) => Some(Exclusion::Terminating),
            Some(_) => Some(Exclusion::Backup),
        };
    }
    clusters::prefer(catalog, context, candidates);
    if best == Some(Tier::Ready) {
        follow_hints(catalog, candidates);
    }
    for candidate in candidates
        .iter_mut()
        .filter(|candidate| candidate.out.is_none())
    {
        candidate.cluster_weight = candidate.weight.into();
    }
    clusters::share(catalog, context, candidates);
}

fn follow_hints(catalog: &Catalog, candidates: &mut [Candidate<'_>]) {
    if candidates.iter().all(|candidate| candidate.hints.is_none()) {
        return;
    }
    let node = &catalog.policy().node_name;
    if !follow(
        candidates,
        |hints| &hints.for_nodes,
        node,
        &Exclusion::OtherNode,
    ) && let Some(zone) = catalog.own_node().and_then(|node| node.zone.as_ref())
    {
        follow(
            candidates,
            |hints| &hints.for_zones,
            zone,
            &Exclusion::OtherZone,
        );
    }
}

/// One kind of hint counts only if every backend has it and at least one names `here`.
fn follow(
    candidates: &mut [Candidate<'_>],
    kind: fn(&EndpointExtra) -> &[Name],
    here: &Name,
    otherwise: &Exclusion,
) -> bool {
    let has_any =
        |candidate: &Candidate<'_>| candidate.hints.is_some_and(|hints| !kind(hints).is_empty());
    let names_here = |candidate: &Candidate<'_>| {
        candidate
            .hints
            .is_some_and(|hints| kind(hints).contains(here))
    };
    let pool = || {
        candidates
            .iter()
            .filter(|candidate| candidate.out.is_none())
    };
    if !pool().all(has_any) || !pool().any(names_here) {
        return false;
    }
    for candidate in candidates {
        if candidate.out.is_none() && !names_here(candidate) {
            candidate.out = Some(otherwise.clone());
        }
    }
    true
}
