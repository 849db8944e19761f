//! A lab that judges a Kubernetes service proxy by where real packets end up.
//!
//! A module imports only from lower levels.
//!
//! | Level | Module | Job |
//! |---|---|---|
//! | 0 | [`support`] | Child processes, waiting, the checkout's files |
//! | 1 | [`net`] | Hosts and links, made of network namespaces |
//! | 2 | [`cluster`] | A real control plane, and a client for it |
//! | 2 | [`traffic`] | Servers that say who they are, and clients that check who answered |
//! | 3 | [`world`] | A network, an API server, its objects and the proxies under test |
//! | 4 | [`guest_cluster`] | A cluster whose node is a guest with a real kubelet |
//! | 4 | [`demo`] | What `hack/demo` shows |
//! | 5 | [`scenarios`] | The rules that a proxy is judged by |
//! | 5 | [`bench`](mod@bench) | Measures proxies in the same worlds |
//! | 6 | [`lab`] | Seals, boots and schedules it all |

pub mod bench;
pub mod cluster;
pub mod demo;
pub mod guest_cluster;
pub mod lab;
pub mod net;
pub mod scenarios;
pub mod support;
pub mod traffic;
pub mod world;
