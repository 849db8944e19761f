//! Sharing a node with kube-proxy, and taking the node over from it.
//!
//! `lock` admits one portway. `kube_proxy` finds a running kube-proxy, and `leftovers` what one has
//! put in the kernel. `coexistence` decides from both when to wait and when to remove.

mod coexistence;
mod kube_proxy;
mod leftovers;
mod lock;

pub use coexistence::{CoexistingKubeProxy, KubeProxyState};
pub use kube_proxy::KubeProxy;
pub use leftovers::Leftovers;
pub use lock::Lock;
