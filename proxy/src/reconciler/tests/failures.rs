//! What must follow when `nft` cannot be run.

use super::*;
use crate::model::{Protocol, Socket};

fn front() -> Socket {
    Socket::new([203, 0, 113, 1].into(), 53, Protocol::Udp)
}

#[tokio::test]
async fn flows_that_began_before_the_chains_came_are_swept() {
    let mut proxy = Proxy::start(State::default(), DataPath::Ipvs, &Objects::new()).await;
    proxy.settle().await;
    proxy.kernel().lacks_nft = true;
    (objects::exposed_at(front()).into_values())
        .for_each(|it| proxy.catalog.apply(Update::Apply(it)));
    assert!(proxy.sync(Report::default()).await > 0);

    proxy.kernel().lacks_nft = false;
    proxy.kernel().sweeps.clear();
    assert_eq!(proxy.resync().await, 0);
    let sweeps = &proxy.kernel().sweeps;
    assert!(
        sweeps.iter().any(|it| it.repaired.contains(&front())),
        "{sweeps:?}"
    );
}

#[tokio::test]
async fn withdrawing_still_removes_every_server_and_route() {
    let objects = objects::exposed_at(front());
    let mut proxy = Proxy::start(State::default(), DataPath::Ipvs, &objects).await;
    let state = proxy.settle().await;
    assert_eq!((state.servers.len(), state.routes.len()), (2, 2));

    let mut cleanup = Proxy::start(state, DataPath::Nftables, &Objects::new()).await;
    cleanup.kernel().lacks_nft = true;
    cleanup.reconciler.withdraw().await;
    let state = &cleanup.kernel().state;
    assert_eq!((state.servers.len(), state.routes.len()), (0, 0));
}
