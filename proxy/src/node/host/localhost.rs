//! Relays TCP NodePorts on localhost. Translating them in the kernel would take `route_localnet`,
//! which opens the node's loopback servers to its network.

use std::{collections::HashMap, sync::Arc, time::Duration};

use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    time::sleep,
};
use tracing::{debug, warn};

use crate::{
    desired::plan::LocalhostPort,
    model::ServiceKey,
    support::{
        Backoff,
        descriptors::{Budget, Share},
        supervisor::{Essential, contained},
    },
};

/// A port that we have just closed ourselves is free again by then.
const FIRST_RETRY: Duration = Duration::from_millis(50);
const SLOWEST_RETRY: Duration = Duration::from_secs(5);

/// Use it inside the runtime. Closing a port leaves its connections open.
pub(crate) struct Relays {
    services: HashMap<ServiceKey, Vec<Relay>>,
    ports: Arc<Budget>,
    connections: Arc<Budget>,
}

struct Relay {
    port: LocalhostPort,
    _listener: Essential,
}

impl Relays {
    pub fn new() -> Self {
        Self {
            services: HashMap::new(),
            ports: Arc::new(Budget::new(Share::RELAY_PORTS)),
            connections: Arc::new(Budget::new(Share::RELAYS)),
        }
    }

    pub fn set(&mut self, key: &ServiceKey, wanted: Vec<LocalhostPort>) {
        let mut relays = self.services.remove(key).unwrap_or_default();
        relays.retain(|relay| wanted.contains(&relay.port));
        for port in wanted {
            if relays.iter().all(|relay| relay.port != port) {
                let task = listen(port, self.ports.clone(), self.connections.clone());
                let _listener = Essential::spawn("the relay of a NodePort on localhost", task);
                relays.push(Relay { port, _listener });
            }
        }
        if !relays.is_empty() {
            self.services.insert(key.clone(), relays);
        }
    }
}

async fn listen(
    LocalhostPort { address, frontend }: LocalhostPort,
    ports: Arc<Budget>,
    connections: Arc<Budget>,
) {
    let consequence = format!("{address} and any further ones stay closed");
    let _place = ports.take(consequence).await;
    let mut backoff = Backoff::new(FIRST_RETRY, SLOWEST_RETRY);
    let listener = loop {
        match TcpListener::bind(address).await {
            Ok(listener) => break listener,
            // Once, and not for the first attempts, which may race our own last listener.
            Err(error) if backoff.peek() == FIRST_RETRY * 4 => {
                warn!(%error, "cannot serve the NodePort on {address}; retrying");
            }
            Err(_) => {}
        }
        sleep(backoff.advance()).await;
    };
    loop {
        let accepted = connections.accept(&listener, "further clients wait");
        let Ok((mut client, place)) = accepted.await else {
            sleep(FIRST_RETRY).await;
            continue;
        };
        tokio::spawn(contained(async move {
            let relay = async {
                let mut server = TcpStream::connect(frontend).await?;
                client.set_nodelay(true)?;
                server.set_nodelay(true)?;
                copy_bidirectional(&mut client, &mut server).await
            };
            if let Err(error) = relay.await {
                debug!(%error, "a connection from {address} to {frontend} ended");
            }
            drop((client, place));
        }));
    }
}
