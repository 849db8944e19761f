//! A lab that judges a Kubernetes service proxy by where real packets end up.
//!
//! [`net`] builds hosts out of network namespaces, [`traffic`] sends packets between them and
//! [`cluster`] writes objects to a real API server. A [`world`] joins the three and runs the proxy
//! under test, [`scenarios`] state the rules, and [`lab`] seals, boots and schedules it all.
//! [`bench`](mod@bench) measures proxies in the same worlds, and [`kubelet`] runs the image in them.

pub mod bench;
pub mod cluster;
pub mod demo;
pub mod kubelet;
pub mod lab;
pub mod net;
pub mod process;
pub mod scenarios;
pub mod traffic;
pub mod wait;
pub mod world;
