//! Relays TCP NodePorts on localhost. Translating them in the kernel would take `route_localnet`,
//! which opens the node's loopback servers to its network.

use std::{collections::HashMap, sync::Arc, time::Duration};

use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    sync::Semaphore,
    task::JoinHandle,
    time::sleep,
};
use tracing::{debug, warn};

use crate::{desired::plan::LocalhostPort, model::ServiceKey, support::Backoff};

/// For all ports together. Further clients wait in the listener's queue.
const MAX_CONNECTIONS: usize = 1024;
/// A port that we have just closed ourselves is free again by then.
const FIRST_RETRY: Duration = Duration::from_millis(50);
const SLOWEST_RETRY: Duration = Duration::from_secs(5);

/// Use it inside the runtime. Closing a port leaves its connections open.
pub(crate) struct Relays {
    services: HashMap<ServiceKey, Vec<Relay>>,
    places: Arc<Semaphore>,
}

struct Relay(LocalhostPort, JoinHandle<()>);

impl Drop for Relay {
    fn drop(&mut self) {
        self.1.abort();
    }
}

impl Relays {
    pub fn new() -> Self {
        Self {
            services: HashMap::new(),
            places: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
        }
    }

    pub fn set(&mut self, key: &ServiceKey, wanted: Vec<LocalhostPort>) {
        let mut relays = self.services.remove(key).unwrap_or_default();
        relays.retain(|relay| wanted.contains(&relay.0));
        for port in wanted {
            if relays.iter().all(|relay| relay.0 != port) {
                relays.push(Relay(port, tokio::spawn(listen(port, self.places.clone()))));
            }
        }
        if !relays.is_empty() {
            self.services.insert(key.clone(), relays);
        }
    }
}

async fn listen(LocalhostPort { address, frontend }: LocalhostPort, places: Arc<Semaphore>) {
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
        let (Ok((mut client, _)), Ok(place)) = (
            listener.accept().await,
            places.clone().acquire_owned().await,
        ) else {
            sleep(FIRST_RETRY).await;
            continue;
        };
        tokio::spawn(async move {
            let relay = async {
                let mut server = TcpStream::connect(frontend).await?;
                client.set_nodelay(true)?;
                server.set_nodelay(true)?;
                copy_bidirectional(&mut client, &mut server).await
            };
            if let Err(error) = relay.await {
                debug!(%error, "a connection from {address} to {frontend} ended");
            }
            drop(place);
        });
    }
}
