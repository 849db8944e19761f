//! Other programs' virtual servers.

use portway_ipvs::{Scheduler, VirtualServer};

use super::*;
use crate::{
    model::{Protocol, Socket},
    reconciler::service_id,
};

fn foreign(state: &mut State, port: u16) -> Socket {
    let front = Socket::new([203, 0, 113, 1].into(), port, Protocol::Tcp);
    let service = VirtualServer::new(service_id(front), Scheduler::RR);
    state.servers.insert(front, (service, BTreeMap::new()));
    front
}

#[tokio::test]
async fn a_front_from_the_nftables_path_is_no_claim_to_a_virtual_server() {
    let mut state = State::default();
    let front = foreign(&mut state, 80);
    let theirs = state.servers[&front].clone();
    let objects = objects::exposed_at(front);
    for path in [DataPath::Nftables, DataPath::Ipvs] {
        state = Proxy::start(state, path, &objects).await.settle().await;
        assert_eq!(state.servers.get(&front), Some(&theirs), "on {path:?}");
    }
    assert_eq!(state.servers.len(), 2);
}

#[tokio::test]
async fn a_large_table_of_anothers_is_listed_once_a_period() {
    let mut state = State::default();
    (1..100).for_each(|port| _ = foreign(&mut state, port));
    let mut proxy = Proxy::start(state, DataPath::Ipvs, &Objects::new()).await;
    proxy.reconciler.settings.sync_period = Duration::from_secs(30);
    proxy.kernel().listings = 0;
    for _ in 0..60 {
        proxy.tend().await;
    }
    assert_eq!(proxy.kernel().listings, 2);
}
