//! Blocking reads, kept for programs that were written against them.

#![expect(deprecated, reason = "this is the deprecated type's own code")]

use std::{
    collections::BTreeSet,
    net::SocketAddr,
    pin::pin,
    sync::{Mutex, PoisonError},
    task::{Context, Poll, Waker},
};

use tokio::task::coop::unconstrained;

use crate::{Client, Error, Family, RealServer, ServiceId};

/// Polls one network namespace's IPv4 virtual servers, without a runtime.
///
/// It makes the same requests as a [`Client`], and costs as much.
#[deprecated(note = "use `Client::services` and `Client::servers`")]
#[derive(Debug)]
pub struct Census(Mutex<Client>);

impl Census {
    /// For the calling thread's network namespace.
    pub fn open() -> Result<Self, Error> {
        Ok(Self(Client::open()?.into()))
    }

    /// How many IPv4 virtual servers there are.
    pub fn ipv4_services(&self) -> Result<u32, Error> {
        let entries = self.ask(async |client| client.services().await)?;
        // A dump can show an entry twice.
        let mut ids = BTreeSet::from_iter(entries.iter().map(|entry| entry.service.id));
        ids.retain(|id| id.family() == Family::V4);
        Ok(ids.len() as u32)
    }

    /// A virtual server's real servers. `None` for a mark and for IPv6 on either side, which
    /// [`Client::servers`] reads.
    pub fn servers(&self, id: ServiceId) -> Result<Option<Vec<RealServer>>, Error> {
        let ServiceId::Address {
            address: SocketAddr::V4(_),
            ..
        } = id
        else {
            return Ok(None);
        };
        let entries = self.ask(async |client| client.servers(id).await)?;
        let servers = entries.into_iter().map(|entry| entry.server);
        Ok(servers
            .map(|server| server.address.is_ipv4().then_some(server))
            .collect())
    }

    /// The kernel answers a read before `send` returns, so one poll completes the call.
    fn ask<T>(&self, call: impl AsyncFnOnce(&mut Client) -> Result<T, Error>) -> Result<T, Error> {
        let mut client = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let answer = pin!(unconstrained(async {
            client.find_family().await?;
            call(&mut client).await
        }));
        match answer.poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(answer) => answer,
            Poll::Pending => Err(Error::Timeout),
        }
    }
}
