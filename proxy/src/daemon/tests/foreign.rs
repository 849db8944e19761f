//! Other programs' virtual servers.

use portway_ipvs::{Scheduler, VirtualServer};

use super::*;
use crate::{
    desired::datapath::service_id,
    model::{Protocol, Socket},
};

fn foreign(state: &mut KernelState, port: u16) -> Socket {
    let frontend = Socket::new([203, 0, 113, 1].into(), port, Protocol::Tcp);
    let service = VirtualServer::new(service_id(frontend), Scheduler::RR);
    state.servers.insert(frontend, (service, BTreeMap::new()));
    frontend
}

#[tokio::test]
async fn a_frontend_from_the_nftables_path_is_no_claim_to_a_virtual_server() {
    let mut state = KernelState::default();
    let frontend = foreign(&mut state, 80);
    let theirs = state.servers[&frontend].clone();
    let objects = objects::exposed_at(frontend);
    for path in [DataPath::Nftables, DataPath::Ipvs] {
        state = Proxy::start(state, path, &objects).await.settle().await;
        assert_eq!(state.servers.get(&frontend), Some(&theirs), "on {path:?}");
    }
    assert_eq!(state.servers.len(), 2);
}

#[tokio::test]
async fn a_large_table_of_anothers_is_listed_once_a_period() {
    let mut state = KernelState::default();
    (1..100).for_each(|port| _ = foreign(&mut state, port));
    let settings = NodeSettings {
        sync_period: Duration::from_secs(30),
        ..settings(DataPath::Ipvs)
    };
    let mut proxy = Proxy::start_with(state, settings, &Objects::new()).await;
    proxy.kernel().listings = 0;
    for _ in 0..60 {
        proxy.tick().await;
    }
    assert_eq!(proxy.kernel().listings, 2);
}
