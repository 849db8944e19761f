//! Tells load balancers, on each Service's `healthCheckNodePort`, whether this node has endpoints.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use futures::future::ready;
use serde_json::json;
use tokio::{sync::watch, task::JoinHandle};

use super::{
    BIND_RETRY, server,
    server::{Response, Server},
};
use crate::{
    model::{HealthCheck, ServiceKey},
    monitoring::telemetry::Health,
    support::{Backoff, timer},
};

/// A port that we have just closed ourselves is free again by then.
const FIRST_RETRY: Duration = Duration::from_millis(50);

/// The Services on one port. Only while it passes from one to another is there a second.
type Checks = BTreeMap<ServiceKey, HealthCheck>;

/// The open ports. Use it inside the runtime; dropping it closes them.
#[derive(Debug)]
pub struct HealthCheckPorts {
    health: Health,
    server: Server,
    addresses: Vec<IpAddr>,
    port_of: HashMap<ServiceKey, u16>,
    ports: HashMap<u16, Port>,
    /// The set of ports is not as it was last reported.
    unreported: bool,
}

#[derive(Debug, Default)]
struct Port {
    checks: watch::Sender<Checks>,
    listeners: HashMap<IpAddr, Listener>,
}

#[derive(Debug)]
struct Listener(JoinHandle<()>);

impl Drop for Listener {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl HealthCheckPorts {
    /// Listens on all addresses until told otherwise.
    pub fn new(health: Health) -> Self {
        Self {
            health,
            server: Server::default(),
            addresses: all_addresses(),
            port_of: HashMap::new(),
            ports: HashMap::new(),
            unreported: true,
        }
    }

    /// Opens, updates, moves or closes a Service's port.
    pub fn set(&mut self, key: &ServiceKey, check: Option<HealthCheck>) {
        let previous = match check {
            Some(check) => self.port_of.insert(key.clone(), check.port),
            None => self.port_of.remove(key),
        };
        if let Some(port) = previous.filter(|&port| check.is_none_or(|check| check.port != port)) {
            self.update(port, |checks| _ = checks.remove(key));
        }
        if let Some(check) = check {
            self.update(check.port, |checks| _ = checks.insert(key.clone(), check));
        }
    }

    /// The open ports: at the first call, and after that only if one has opened or closed.
    pub(crate) fn take_changed_ports(&mut self) -> Option<BTreeSet<u16>> {
        std::mem::take(&mut self.unreported).then(|| self.ports.keys().copied().collect())
    }

    /// The addresses to listen on; `None` is all of them.
    pub fn set_addresses(&mut self, addresses: Option<Vec<IpAddr>>) {
        let addresses = addresses.unwrap_or_else(all_addresses);
        if addresses == self.addresses {
            return;
        }
        self.addresses = addresses;
        for port in Vec::from_iter(self.ports.keys().copied()) {
            self.update(port, |_| {});
        }
    }

    /// Changes a port's checks and makes its listeners match, leaving alone those that stay.
    fn update(&mut self, number: u16, change: impl FnOnce(&mut Checks)) {
        self.unreported |= !self.ports.contains_key(&number);
        let port = self.ports.entry(number).or_default();
        port.checks.send_modify(change);
        let Some(check) = port.checks.borrow().values().next().copied() else {
            self.ports.remove(&number);
            self.unreported = true;
            return;
        };
        let wanted = |ip: &IpAddr| local_endpoints(check, *ip).is_some();
        port.listeners
            .retain(|ip, _| wanted(ip) && self.addresses.contains(ip));
        for ip in self.addresses.iter().copied().filter(wanted) {
            port.listeners.entry(ip).or_insert_with(|| {
                let (checks, health) = (port.checks.subscribe(), self.health.clone());
                Listener(tokio::spawn(listen(
                    (ip, number).into(),
                    self.server.clone(),
                    checks,
                    health,
                )))
            });
        }
    }
}

fn all_addresses() -> Vec<IpAddr> {
    vec![Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()]
}

fn local_endpoints(check: HealthCheck, ip: IpAddr) -> Option<u32> {
    if ip.is_ipv4() {
        check.local_v4
    } else {
        check.local_v6
    }
}

async fn listen(
    address: SocketAddr,
    server: Server,
    checks: watch::Receiver<Checks>,
    health: Health,
) {
    let _place = server::health_check_place(address).await;
    let mut backoff = Backoff::new(FIRST_RETRY, timer("BIND_RETRY", BIND_RETRY));
    let listener = loop {
        match server::bind_one_family(address) {
            Ok(listener) => break listener,
            // Once, and not for the first attempts, which may race our own last listener.
            Err(error) if backoff.peek() == FIRST_RETRY * 4 => {
                let service = checks.borrow().keys().next().map(ToString::to_string);
                tracing::warn!(service, %error, "cannot serve healthCheckNodePort on {address}; retrying");
            }
            Err(_) => {}
        }
        tokio::time::sleep(backoff.advance()).await;
    };
    let answer = move |_| ready(answer(&checks.borrow(), address.ip(), &health));
    match server.run(listener, answer).await {}
}

fn answer(checks: &Checks, ip: IpAddr, health: &Health) -> Response {
    let Some((key, check)) = checks.first_key_value() else {
        return server::text(server::status(false), "no Service has this port\n");
    };
    let count = local_endpoints(*check, ip).unwrap_or(0);
    let healthy = health.serves(key);
    let body = json!({
        "service": { "namespace": key.namespace, "name": key.name },
        "localEndpoints": count,
        "serviceProxyHealthy": healthy,
    });
    let mut response = server::json(server::status(count > 0 && healthy), &body);
    response
        .headers_mut()
        .insert("x-load-balancing-endpoint-weight", count.into());
    response
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Kind, Origin};

    /// It has no family, so nothing listens.
    fn check(port: u16) -> Option<HealthCheck> {
        Some(HealthCheck {
            port,
            local_v4: None,
            local_v6: None,
        })
    }

    fn ports_and_key() -> (HealthCheckPorts, ServiceKey) {
        let key = ServiceKey::new(Origin::Api, Kind::Service, "shop", "web");
        (HealthCheckPorts::new(Health::new(Duration::ZERO)), key)
    }

    #[test]
    fn the_same_addresses_again_touch_no_port() {
        let (mut ports, key) = ports_and_key();
        ports.set(&key, check(30_000));
        let checks = ports.ports[&30_000].checks.subscribe();
        ports.set_addresses(None);
        assert!(!checks.has_changed().unwrap());
        ports.set_addresses(Some(vec![Ipv4Addr::LOCALHOST.into()]));
        assert!(checks.has_changed().unwrap());
    }

    #[test]
    fn the_ports_are_listed_only_when_one_opens_or_closes() {
        let (mut ports, key) = ports_and_key();
        for (wanted, listed) in [
            (None, Some([].into())),
            (None, None),
            (check(30_000), Some([30_000].into())),
            (check(30_000), None),
            (check(30_001), Some([30_001].into())),
            (None, Some([].into())),
        ] {
            ports.set(&key, wanted);
            assert_eq!(ports.take_changed_ports(), listed);
        }
    }
}
