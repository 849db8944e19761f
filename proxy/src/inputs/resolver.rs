//! Follows the host names in `backends` by their time to live.

use std::{
    collections::HashMap,
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use hickory_proto::{
    op::Query,
    rr::{self, RecordType},
};
use hickory_resolver::{Hosts, TokioResolver, config::ResolveHosts, lookup::Lookup};
use tokio::{
    sync::{Semaphore, mpsc::UnboundedSender},
    task::{AbortHandle, spawn_blocking},
};
use tracing::{Instrument, debug_span};

use crate::{model::Name, support::Backoff};

const MIN_TTL: Duration = Duration::from_secs(1);
const MAX_TTL: Duration = Duration::from_secs(300);
/// The longest pause after a failure, and how often a name from the hosts file is read again.
const RECHECK: Duration = Duration::from_secs(30);
const MAX_IN_FLIGHT: usize = 128;

pub struct Resolver {
    results: UnboundedSender<(Name, Vec<IpAddr>)>,
    in_flight: Arc<Semaphore>,
    tasks: HashMap<Name, AbortHandle>,
}

impl Resolver {
    /// Each change of a name's addresses is sent, sorted and never empty.
    pub fn new(results: UnboundedSender<(Name, Vec<IpAddr>)>) -> Self {
        Self {
            results,
            in_flight: Arc::new(Semaphore::new(MAX_IN_FLIGHT)),
            tasks: HashMap::new(),
        }
    }

    /// Needs a Tokio runtime.
    pub fn start(&mut self, name: Name) {
        self.tasks.entry(name).or_insert_with_key(|name| {
            let task = follow(name.clone(), self.results.clone(), self.in_flight.clone());
            let span = debug_span!(parent: None, "lookup", "{name}");
            tokio::spawn(task.instrument(span)).abort_handle()
        });
    }

    /// A result that is already on its way may still arrive.
    pub fn stop(&mut self, name: &Name) {
        if let Some(task) = self.tasks.remove(name) {
            task.abort();
        }
    }
}

impl Drop for Resolver {
    fn drop(&mut self) {
        self.tasks.values().for_each(AbortHandle::abort);
    }
}

async fn follow(
    name: Name,
    results: UnboundedSender<(Name, Vec<IpAddr>)>,
    in_flight: Arc<Semaphore>,
) {
    let mut known = Vec::new();
    let (mut failing, mut backoff) = (false, Backoff::new(MIN_TTL, RECHECK));
    loop {
        let permit = in_flight.acquire().await;
        let answer = Box::pin(look_up(&name)).await;
        drop(permit);
        let pause = match answer {
            Ok(Resolution { addresses, ttl }) => {
                if addresses != known || failing {
                    tracing::info!(%name, ?addresses, "resolved a backend's name");
                }
                if addresses != known && results.send((name.clone(), addresses.clone())).is_err() {
                    return;
                }
                (known, failing) = (addresses, false);
                backoff.reset();
                ttl
            }
            Err(error) => {
                if !failing {
                    let error = format!("{error:#}");
                    tracing::warn!(%name, error, keeping = ?known, "cannot resolve a backend's name");
                }
                failing = true;
                backoff.advance()
            }
        };
        tokio::time::sleep(pause.mul_f64(1.0 + 0.1 * fastrand::f64())).await;
    }
}

#[derive(Debug)]
struct Resolution {
    addresses: Vec<IpAddr>,
    ttl: Duration,
}

impl Resolution {
    fn of(lookups: &[Lookup], max_ttl: Duration) -> Result<Self> {
        let records = lookups.iter().flat_map(Lookup::answers);
        let addresses = records.filter_map(|record| record.data.ip_addr());
        let mut addresses: Vec<_> = addresses.map(|address| address.to_canonical()).collect();
        addresses.sort_unstable();
        addresses.dedup();
        ensure!(!addresses.is_empty(), "the name has no address");
        let expiry = lookups.iter().map(Lookup::valid_until).min();
        let ttl = expiry.map_or(MIN_TTL, |at| at.saturating_duration_since(Instant::now()));
        Ok(Self {
            addresses,
            ttl: ttl.clamp(MIN_TTL, max_ttl),
        })
    }
}

/// Reads the system's configuration each time, since it changes under a long-lived process.
async fn look_up(name: &str) -> Result<Resolution> {
    let name = rr::Name::from_ascii(name)?;
    // A name in the hosts file must not depend on a server for its other family.
    if let Ok(hosts) = spawn_blocking(Hosts::from_system).await? {
        let records = [RecordType::A, RecordType::AAAA]
            .map(|kind| hosts.lookup_static_host(&Query::query(name.clone(), kind)));
        let records: Vec<_> = records.into_iter().flatten().collect();
        if let Ok(answer) = Resolution::of(&records, RECHECK) {
            return Ok(answer);
        }
    }
    let builder = spawn_blocking(TokioResolver::builder_tokio).await?;
    let mut builder = builder.context("cannot use /etc/resolv.conf")?;
    builder.options_mut().use_hosts_file = ResolveHosts::Never;
    builder.options_mut().cache_size = 0;
    ask(&builder.build()?, name).await
}

/// A family without records is empty, but one that gets no answer fails the whole look-up.
async fn ask(resolver: &TokioResolver, name: rr::Name) -> Result<Resolution> {
    let (v4, v6) = tokio::join!(
        resolver.lookup(name.clone(), RecordType::A),
        resolver.lookup(name, RecordType::AAAA)
    );
    let mut lookups = Vec::new();
    for result in [v4, v6] {
        match result {
            Err(error) if error.is_no_records_found() => {}
            result => lookups.push(result?),
        }
    }
    Resolution::of(&lookups, MAX_TTL)
}

#[cfg(test)]
mod tests {
    use hickory_proto::{
        op::{Message, ResponseCode},
        rr::{RData, Record},
    };
    use hickory_resolver::{
        config::{NameServerConfig, ResolverConfig},
        net::runtime::TokioRuntimeProvider,
    };
    use tokio::net::UdpSocket;

    use super::*;

    fn reply(query: Message) -> Message {
        let Query {
            name, query_type, ..
        } = query.queries[0].clone();
        let mut reply = query.into_response();
        let (ttl, addresses): (_, &[&str]) = match (&*name.to_ascii(), query_type) {
            ("both.test.", RecordType::A) => (900, &["192.0.2.9", "192.0.2.1"]),
            ("both.test.", _) => (100, &["2001:db8::1"]),
            ("brief.test." | "half.test.", RecordType::A) => (0, &["192.0.2.1"]),
            ("long.test.", RecordType::A) => (86_400, &["192.0.2.1"]),
            ("half.test.", _) => {
                reply.metadata.response_code = ResponseCode::ServFail;
                (0, &[])
            }
            _ => (0, &[]),
        };
        for address in addresses {
            let data = RData::from(address.parse::<IpAddr>().unwrap());
            reply.add_answer(Record::from_rdata(name.clone(), ttl, data));
        }
        reply
    }

    #[tokio::test]
    async fn asks_for_both_families_and_bounds_the_ttl() {
        let socket = UdpSocket::bind("127.0.0.1:0").await.unwrap();
        let address = socket.local_addr().unwrap();
        tokio::spawn(async move {
            let mut buffer = [0; 512];
            while let Ok((length, peer)) = socket.recv_from(&mut buffer).await {
                let reply = reply(Message::from_vec(&buffer[..length]).unwrap());
                socket
                    .send_to(&reply.to_vec().unwrap(), peer)
                    .await
                    .unwrap();
            }
        });
        let mut server = NameServerConfig::udp(address.ip());
        server.connections[0].port = address.port();
        let config = ResolverConfig::from_name_servers(vec![server]);
        let builder = TokioResolver::builder_with_config(config, TokioRuntimeProvider::default());
        let resolver = builder.build().unwrap();
        let ask = |name: &str| ask(&resolver, name.parse().unwrap());

        let both = ask("both.test.").await.unwrap();
        assert_eq!(
            format!("{:?}", both.addresses),
            "[192.0.2.1, 192.0.2.9, 2001:db8::1]"
        );
        assert!((50..=100).contains(&both.ttl.as_secs()), "{both:?}");
        assert_eq!(ask("brief.test.").await.unwrap().ttl, MIN_TTL);
        assert_eq!(ask("long.test.").await.unwrap().ttl, MAX_TTL);
        ask("half.test.").await.unwrap_err();
        ask("absent.test.").await.unwrap_err();
    }
}
