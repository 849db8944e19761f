//! `portway::takeover` as released.

use std::collections::HashSet;
use std::fmt::{Debug, Display};
use std::sync::Arc;

use ipnet::IpNet;
use portway::config::Config;
use portway::model::Socket;
use portway::reconciler::DataPath;
use portway::takeover::{KubeProxy, Leftovers, Lock, Neighbour, Situation};

structs! {
    Situation { has_leftovers: bool, fronts: Arc<HashSet<Socket>>, excluded: Option<Vec<IpNet>>,
        starting: bool }
}

public_fields! {
    KubeProxy { mode: Option<&'static str> }
}

implements! {
    KubeProxy: Copy, Debug, Default, Display, Eq, Send, Sync;
    Leftovers: Send, Sync;
    Lock: Send, Sync;
    Neighbour: Send, Sync;
    Situation: Clone, Debug, Default, Eq, Send, Sync;
}

functions! {
    async fn KubeProxy::find(config: &Config) -> Option<KubeProxy>;
    async fn KubeProxy::find_answering(config: &Config) -> Option<KubeProxy>;
    async fn KubeProxy::has_synced(this: &KubeProxy) -> bool;
    async fn KubeProxy::excluded_cidrs(this: &KubeProxy) -> Option<Vec<IpNet>>;
    async fn Leftovers::survey() -> anyhow::Result<Leftovers>;
    fn Leftovers::is_empty(this: &Leftovers) -> bool;
    fn Leftovers::describe(this: &Leftovers) -> Vec<String>;
    async fn Lock::acquire() -> anyhow::Result<Lock>;
    async fn Neighbour::meet(config: &Config, path: DataPath) -> Neighbour;
    fn Neighbour::situation(this: &Neighbour) -> &Situation;
    async fn Neighbour::changed(this: &mut Neighbour);
    fn Neighbour::all_programmed(this: &Neighbour);
}
