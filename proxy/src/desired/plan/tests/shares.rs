//! A group's share of connections, from the annotation to IPVS's weights and the table's slots.

use std::net::IpAddr;

use fastrand::Rng;

use super::notation::{catalog, key, policy, render};
use crate::{
    desired::{
        datapath::{AddrPort, slots},
        plan::{ServicePlan, plan},
    },
    model::DataPath,
};

/// A share, and how many backends have it between them.
type Group = (u32, usize);

/// The groups' addresses are interleaved, as those of pods are.
fn member(group: usize, number: usize) -> String {
    format!("20.{}.{}.{group}", number / 256, number % 256)
}

fn planned(groups: &[Group], of_clusters: bool, scheduler: &str) -> ServicePlan {
    let (mut shares, mut objects) = (Vec::new(), String::new());
    for (group, (share, size)) in groups.iter().enumerate() {
        shares.push(format!("g{group}={share}"));
        let members = Vec::from_iter((0..*size).map(|number| member(group, number))).join(" ");
        objects += &match of_clusters {
            true => format!("; slice web@g{group} {members}"),
            false => format!("; service g{group} 10.96.1.{group}; slice g{group} {members}"),
        };
    }
    let web = match of_clusters {
        true => "import web 243.0.0.1 | cluster-weights",
        false => "service web 10.96.0.1 | split",
    };
    let shares = shares.join(",");
    let objects = format!("{web}: {shares} | scheduler: {scheduler}{objects}");
    let catalog = catalog(policy(), &objects);
    plan(&catalog, &key(&catalog, "web"), None)
}

/// The slots of the last plan, after each of the others was rendered in turn.
fn slots_after(plans: &[&ServicePlan]) -> Vec<AddrPort> {
    let mut rendered = Vec::new();
    for plan in plans {
        rendered = render(plan, DataPath::Nftables, &rendered);
    }
    Vec::from_iter(slots(&rendered[0].1.entries).map(|(_, backend)| backend))
}

fn share_of(group: usize, parts: &[(IpAddr, u32)]) -> f64 {
    let is_member = |address| matches!(address, IpAddr::V4(ip) if ip.octets()[3] == group as u8);
    let (mut own, mut all) = (0.0, 0.0);
    for (address, part) in parts {
        own += f64::from(u32::from(is_member(*address)) * part);
        all += f64::from(*part);
    }
    own / all
}

fn check(groups: &[Group], of_clusters: bool, scheduler: &str) {
    let plan = planned(groups, of_clusters, scheduler);
    let backends = &plan.ports[0].backends;
    let weights = Vec::from_iter(
        (backends.iter()).map(|backend| (backend.address.ip(), backend.cluster_weight)),
    );
    let slots = Vec::from_iter((slots_after(&[&plan]).iter()).map(|slot| (slot.address, 1)));
    assert!(slots.len() <= 16_384.max(4 * backends.len()), "{groups:?}");
    // Equal backends are hashed to 256 slots, with no correction.
    let is_plain = weights.iter().all(|(_, weight)| *weight == weights[0].1);

    let total: u32 = groups.iter().map(|(share, _)| share).sum();
    for (group, (share, _)) in groups.iter().enumerate() {
        let wanted = f64::from(*share) / f64::from(total);
        let case = format!("{scheduler} {groups:?}: group {group} should get {wanted}");
        let by_weight = share_of(group, &weights);
        assert!(
            (by_weight - wanted).abs() <= wanted * 0.011,
            "{case}, but its weights give {by_weight}"
        );
        let by_slot = share_of(group, &slots);
        assert!(
            (is_plain && scheduler == "mh") || (by_slot - by_weight).abs() <= 0.002,
            "{case}, but its slots give {by_slot}"
        );
    }
}

#[test]
fn a_canary_of_fifty_pods_gets_one_percent_and_uses_every_pod() {
    let plan = planned(&[(99, 50), (1, 50)], false, "wrr");
    let mut slots = Vec::from_iter((slots_after(&[&plan]).iter()).map(|slot| (slot.address, 1)));
    assert_eq!(share_of(1, &slots), 0.01);
    slots.sort();
    slots.dedup();
    assert_eq!(slots.len(), 100);
}

#[test]
fn a_small_share_of_many_backends_is_not_rounded_up() {
    check(&[(999, 1), (1, 2000)], false, "wrr");
}

#[test]
fn hashing_keeps_the_shares() {
    check(&[(99, 20), (1, 20)], false, "mh");
    check(&[(3, 2), (1, 2)], true, "mh");
}

#[test]
fn random_groups_get_their_shares() {
    for seed in 0..100 {
        let mut rng = Rng::with_seed(seed);
        let (heaviest, largest) = (rng.choice([3, 100, 65_535]), rng.choice([4, 20, 300]));
        let groups = Vec::from_iter((0..rng.usize(2..=4)).map(|_| {
            let share = rng.u32(1..=heaviest.unwrap());
            let size = rng.usize(1..=largest.unwrap());
            (if rng.u8(..3) == 0 { 1 } else { share }, size)
        }));
        check(&groups, rng.bool(), if rng.bool() { "mh" } else { "wrr" });
    }
}

/// The part of all hash values that lead to another backend.
fn moved(before: &[AddrPort], after: &[AddrPort]) -> f64 {
    let count = before.len().max(after.len());
    let at = |slots: &[AddrPort], index: usize| slots[index * slots.len() / count];
    let moved = (0..count).filter(|index| at(before, *index) != at(after, *index));
    moved.count() as f64 / count as f64
}

#[test]
fn a_backend_that_leaves_a_group_frees_only_its_own_slots() {
    let [old, new] = [50, 49].map(|size| planned(&[(99, size), (1, 50)], false, "wrr"));
    let (before, after) = (slots_after(&[&old]), slots_after(&[&old, &new]));
    let changed = before.iter().zip(&after).filter(|(old, new)| old != new);
    // It had 99 of 5,000, and the rounding of the weights takes one more off the end.
    assert_eq!((changed.count(), after.len()), (99, 4999));
}

#[test]
fn weighted_hashing_is_the_same_on_every_node_and_moves_few_clients() {
    for (old, new, most) in [
        // The backend had 9% of the clients.
        ([(9, 10), (1, 5)], [(9, 9), (1, 5)], 0.18),
        // It had 12.5%, and before it left all weights were equal.
        ([(1, 4), (1, 4)], [(1, 4), (1, 3)], 0.25),
    ] {
        let [old, new] = [old, new].map(|groups| planned(&groups, false, "mh"));
        let after = slots_after(&[&old, &new]);
        assert_eq!(after, slots_after(&[&new]));
        let moved = moved(&slots_after(&[&old]), &after);
        assert!(moved <= most, "{moved}");
    }
}
