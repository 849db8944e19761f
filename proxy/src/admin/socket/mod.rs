//! The local socket through which `status`, `explain` and `doctor` question the running proxy.
//!
//! It is an abstract unix socket: one per network namespace, with no file, so it needs no mount and
//! works on a read-only root. Having no permissions either, each side checks the other's user.
//!
//! A client sends one [`AdminRequest`] as a line of JSON. The answer is a line with the
//! [`ProxyView`](crate::admin::inspect::ProxyView), a line for each item, and `null`.

mod client;
mod server;

use std::{io, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::net::UnixStream;

pub(crate) use self::client::status_on_node;
pub use self::{
    client::{Error, explain, proxy, status},
    server::serve,
};
use crate::{
    admin::inspect::{
        Selector,
        explain::{Explanation, Question},
    },
    node::reconciler::Facts,
};

const ADDRESS: &str = "\0portway";
/// For one line. The engine answers between syncs, and a large node's first sync takes seconds.
const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, Serialize, Deserialize)]
enum AdminRequest {
    Proxy,
    Status(Option<Selector>),
    Explain(Question),
}

/// With what the kernel should hold for its frontends. The client reads the kernel, so that a large
/// table costs the proxy neither time nor memory.
pub type Explained = (Explanation, Facts);

/// Root, or whoever this process is: neither can learn or fake more than it could anyway.
fn stranger(stream: &UnixStream) -> io::Result<Option<u32>> {
    let user = stream.peer_cred()?.uid();
    Ok((user != 0 && user != nix::unistd::geteuid().as_raw()).then_some(user))
}
