//! The limit on one Service's kernel entries.

use super::notation::{catalog, key, policy, render, with_ports};
use crate::{
    desired::{
        catalog::ThisNode,
        plan::{ServicePlan, plan},
    },
    model::{ClaimKind, DataPath},
};

fn addresses(prefix: &str, count: usize, separator: &str) -> String {
    let address = |number| format!("{prefix}.{}.{}", number / 250, number % 250 + 1);
    Vec::from_iter((0..count).map(address)).join(separator)
}

fn planned(objects: &str, ports: u16) -> ServicePlan {
    let mut catalog = catalog(policy(), objects);
    let web = with_ports(&mut catalog, "web", ports);
    plan(&catalog, &web, None)
}

fn entries(plan: &ServicePlan) -> usize {
    let rendered = render(plan, DataPath::Nftables, &[]);
    let frontends = rendered.iter();
    frontends.map(|(_, desired)| desired.entries.len()).sum()
}

#[test]
fn the_ports_that_fit_are_served_and_the_rest_are_named() {
    let listed = addresses("20.0", 1000, ",");
    let plan = planned(&format!("service web 10.96.0.1 | backends: {listed}"), 500);
    assert_eq!(plan.ports.len(), 199);
    assert!((plan.ports.iter()).all(|port| port.backends.len() == 1000));
    assert!((390_000..=400_000).contains(&entries(&plan)));
    let [warning] = &plan.warnings[..] else {
        panic!("{:?}", plan.warnings)
    };
    for part in ["200/TCP", "300 ports", "1000 backends", "400000", "divide"] {
        assert!(warning.message.contains(part), "{}", warning.message);
    }
}

#[test]
fn slots_for_hashing_and_for_weights_are_bounded_too() {
    let hashed = "service web 10.96.0.1 | backends: 20.0.0.1, 20.0.0.2 | scheduler: mh";
    let plan = planned(hashed, 2000);
    assert_eq!(plan.warnings.len(), 1);
    assert!(entries(&plan) <= 400_000);

    let weighted = "service web 10.96.0.1 | backends: 20.0.0.1 weight=65535, 20.0.0.2";
    let plan = planned(weighted, 500);
    assert_eq!((plan.ports.len(), plan.warnings.len()), (500, 0));
    assert!(entries(&plan) <= 410_000);
}

#[test]
fn backends_that_are_skipped_count_too() {
    let refused = addresses("200.0", 1000, ",");
    let plan = planned(&format!("service web 10.96.0.1 | backends: {refused}"), 500);
    assert_eq!((plan.ports.len(), plan.warnings.len()), (398, 1001));
}

#[test]
fn a_port_with_too_many_addresses_keeps_its_cluster_ip() {
    let (external, pods) = (addresses("30.0", 500, ","), addresses("10.244", 1000, " "));
    let objects = format!("service web 10.96.0.1 externalIPs={external}; slice web {pods}");
    let catalog = catalog(policy(), &objects);
    let plan = plan(&catalog, &key(&catalog, "web"), None);
    let frontends = &plan.ports[0].fronts;
    assert_eq!(
        (frontends[0].kind, frontends.len(), plan.warnings.len()),
        (ClaimKind::ClusterIp, 398, 1)
    );
}

/// 5,000 pods behind a ClusterIP, an external address and a NodePort in each family.
fn large(ports: u16, node_addresses: u8) -> ServicePlan {
    let v6 = Vec::from_iter((1..=5000).map(|number| format!("fd00:244::{number}"))).join(" ");
    let objects = format!(
        "service web 10.96.0.1,fd00:96::1 type=NodePort nodePort=30000 externalIPs=30.0.0.1,fd00:30::1
        sessionAffinity=ClientIP | target-port: 8080; slice web {}; slice web {v6}",
        addresses("10.244", 5000, " ")
    );
    let mut catalog = catalog(policy(), &objects);
    let v4 = (1..=node_addresses).map(|host| [172, 18, 0, host].into());
    catalog.set_this_node(ThisNode {
        addresses: v4.chain(["fd00::11".parse().unwrap()]).collect(),
        ..ThisNode::default()
    });
    let web = with_ports(&mut catalog, "web", ports);
    plan(&catalog, &web, None)
}

#[test]
fn a_large_real_service_fits() {
    let plan = large(6, 3);
    assert_eq!((plan.ports.len(), &plan.warnings[..]), (12, &[][..]));
    assert!((plan.ports.iter()).all(|port| port.backends.len() == 5000 && port.fronts.len() >= 3));
}

#[test]
fn every_node_stops_at_the_same_port_and_earlier_ones_keep_both_families() {
    let (one, several) = (large(9, 1), large(9, 3));
    assert_eq!((one.warnings.len(), &one.warnings), (1, &several.warnings));
    let served = Vec::from_iter(several.ports.iter().map(|port| port.port));
    assert_eq!(served, [1, 2, 3, 4, 5, 6, 7, 1, 2, 3, 4, 5, 6]);
}
