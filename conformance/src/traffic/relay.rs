//! Carries TCP from a world to a server outside it, which is how worlds reach the API server
//! without a link to anything.

use std::io;
use std::net::SocketAddr;

use anyhow::Result;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};

use crate::net::Host;
use crate::support::wait::{RUNTIME, block_on};

/// Large enough that the relay adds little to the time of a long list.
const BUFFER: usize = 1 << 18;

/// Dropping it closes the listener and every connection, as a stopped server would.
pub struct Relay {
    task: JoinHandle<()>,
    frozen: watch::Sender<bool>,
}

impl Relay {
    /// Listens on `address` in `host`; `upstream` is in the lab's own namespace.
    pub fn start(host: &Host, address: SocketAddr, upstream: SocketAddr) -> Result<Self> {
        let _runtime = RUNTIME.enter();
        let listener = host.bind(|| std::net::TcpListener::bind(address))?;
        listener.set_nonblocking(true)?;
        let listener = TcpListener::from_std(listener)?;
        let (frozen, watcher) = watch::channel(false);
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                while connections.try_join_next().is_some() {}
                connections.spawn(carry(client, upstream, watcher.clone()));
            }
        });
        Ok(Self { task, frozen })
    }

    /// While frozen, connections stay open and carry nothing.
    pub fn freeze(&self, frozen: bool) {
        self.frozen.send_replace(frozen);
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.task.abort();
        let _ = block_on(&mut self.task);
    }
}

async fn carry(
    mut client: TcpStream,
    upstream: SocketAddr,
    mut frozen: watch::Receiver<bool>,
) -> io::Result<()> {
    let mut server = TcpStream::connect(upstream).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let mut copying = std::pin::pin!(tokio::io::copy_bidirectional_with_sizes(
        &mut client,
        &mut server,
        BUFFER,
        BUFFER
    ));
    while frozen.wait_for(|frozen| !frozen).await.is_ok() {
        tokio::select! {
            biased;
            _ = frozen.changed() => {}
            done = &mut copying => return done.map(drop),
        }
    }
    Ok(())
}
