//! What a packet that is between two hooks sees of a change.

use fastrand::Rng;

use super::*;
use crate::desired::datapath::{Route, RouteKind};

/// One that was translated and then not masqueraded would leave its connection hanging for good.
#[tokio::test]
async fn masquerading_outlasts_the_transaction_that_ends_translation() {
    let size = |state: &KernelState, prefixes: &[&str]| -> usize {
        (state.sets.iter())
            .filter(|(name, _)| prefixes.iter().any(|prefix| name.starts_with(prefix)))
            .map(|(_, elements)| elements.len())
            .sum()
    };
    let masquerading = ["fronts", "masquerade_"];
    let mut checked = 0;
    for seed in 0..20 {
        let rng = &mut Rng::with_seed(seed);
        let objects: Objects = (0..30)
            .map(|_| objects::random(rng))
            .map(|object| (object.key().clone(), object))
            .collect();
        let mut proxy = Proxy::start(KernelState::default(), DataPath::Nftables, &objects).await;
        let before = proxy.settle().await;
        if size(&before, &["pick"]) == 0 {
            continue;
        }
        (objects.into_keys()).for_each(|key| proxy.send(Update::Delete(key)));
        proxy.kernel().lifetime = Some(1);
        proxy.sync().await;
        let after = &proxy.kernel().state;
        assert_eq!(size(after, &["pick"]), 0, "seed {seed}");
        assert_eq!(
            size(after, &masquerading),
            size(&before, &masquerading),
            "seed {seed}"
        );
        checked += 1;
    }
    assert!(checked > 10, "only {checked} seeds had a backend");
}

#[tokio::test]
async fn an_adopted_fwmark_route_gets_its_set_element_before_anything_is_listed() {
    let route = Route {
        address: [198, 51, 100, 1].into(),
        kind: RouteKind::Steering,
    };
    let state = KernelState {
        routes: [route].into(),
        ..KernelState::default()
    };
    let mut proxy = Proxy::start(state, DataPath::Ipvs, &Objects::new()).await;
    proxy.engine.prepare().await;
    assert_eq!(proxy.kernel().state.sets["captured4"].len(), 1);
    assert!(proxy.settle().await.sets["captured4"].is_empty());
}
