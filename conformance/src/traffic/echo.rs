//! The backend: answers each line or datagram with `NAME LOCAL PEER REQUEST-LENGTH`.
//!
//! A request that starts with a number gets its answer padded to that many bytes.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use socket2::Socket;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::task::JoinSet;

use super::{Frontend, Protocol};
use crate::net::{Host, Node, Pair};
use crate::support::wait::{RUNTIME, block_on, lock};

const LARGEST_ANSWER: usize = 1 << 24;

/// A server on one port, in both families and every protocol. It stops with its last clone.
#[derive(Clone)]
pub struct Backend {
    pub name: String,
    pub host: Host,
    pub port: u16,
    /// Its entry in an EndpointSlice, less the address.
    pub listing: Value,
    tasks: Arc<Mutex<JoinSet<io::Result<()>>>>,
}

impl Host {
    pub fn serve(&self, name: &str, port: u16) -> Result<Backend> {
        self.serve_on(name, self.ips, port)
    }

    /// Serves on the wildcard addresses, as a node's daemons do.
    pub fn serve_everywhere(&self, name: &str, port: u16) -> Result<Backend> {
        self.serve_on(name, crate::net::EVERYWHERE.nth(0), port)
    }

    pub fn serve_on(&self, name: &str, ips: Pair, port: u16) -> Result<Backend> {
        let _runtime = RUNTIME.enter();
        let mut tasks = JoinSet::new();
        for target in ips.port(port).0 {
            let socket = self.bind(|| {
                let socket = target.protocol.socket(target.address.ip())?;
                if target.address.is_ipv6() {
                    socket.set_only_v6(true)?;
                }
                socket.set_nonblocking(true)?;
                socket.bind(&target.address.into()).map(|()| socket)
            });
            let socket: Socket = socket.with_context(|| format!("listening on {target}"))?;
            if target.protocol == Protocol::Udp {
                tasks.spawn(answer_datagrams(
                    name.to_owned(),
                    UdpSocket::from_std(socket.into())?,
                ));
            } else {
                // One-to-one SCTP sockets take the same calls as TCP's.
                socket.listen(1024)?;
                tasks.spawn(accept(
                    name.to_owned(),
                    TcpListener::from_std(socket.into())?,
                ));
            }
        }
        Ok(Backend {
            name: name.to_owned(),
            tasks: Arc::new(Mutex::new(tasks)),
            ..Backend::elsewhere(self, port)
        })
    }
}

impl Backend {
    /// Stands in a slice for a server that some other program runs.
    pub fn elsewhere(host: &Host, port: u16) -> Self {
        Self {
            name: host.name.clone(),
            host: host.clone(),
            port,
            listing: json!({ "nodeName": host.node, "conditions": { "ready": true } }),
            tasks: Arc::default(),
        }
    }

    /// Its own addresses, with no proxy in between.
    pub fn direct(&self) -> Frontend {
        self.host.ips.port(self.port)
    }

    /// `v4:port, [v6]:port`, as the `backends` annotation takes them.
    pub fn addresses(&self) -> String {
        self.host
            .ips
            .both()
            .map(|ip| SocketAddr::new(ip, self.port).to_string())
            .join(", ")
    }

    /// Closes its sockets and connections; the host stays.
    pub fn stop(&self) {
        block_on(lock(&self.tasks).shutdown());
    }

    /// The same server with one field of its EndpointSlice entry changed.
    pub fn listed_with(&self, field: &str, value: Value) -> Self {
        let mut backend = self.clone();
        backend.listing[field] = value;
        backend
    }

    pub fn not_ready(&self) -> Self {
        self.listed_with(
            "conditions",
            json!({ "ready": false, "serving": false, "terminating": false }),
        )
    }

    /// Terminating, and still serving.
    pub fn terminating(&self) -> Self {
        self.listed_with(
            "conditions",
            json!({ "ready": false, "serving": true, "terminating": true }),
        )
    }

    /// Terminating, and no longer serving.
    pub fn terminated(&self) -> Self {
        self.listed_with(
            "conditions",
            json!({ "ready": false, "serving": false, "terminating": true }),
        )
    }

    pub fn for_zone(&self, zone: &str) -> Self {
        let mut backend = self.clone();
        backend.listing["hints"]["forZones"] = json!([{ "name": zone }]);
        backend
    }

    pub fn for_node(&self, node: Node) -> Self {
        let mut backend = self.clone();
        backend.listing["hints"]["forNodes"] = json!([{ "name": node.name() }]);
        backend
    }
}

fn answer(name: &str, local: SocketAddr, peer: SocketAddr, request: &[u8]) -> Vec<u8> {
    let first_word = request
        .split(u8::is_ascii_whitespace)
        .next()
        .unwrap_or_default();
    let size: usize = String::from_utf8_lossy(first_word).parse().unwrap_or(0);
    super::client::padded_line(
        &format!("{name} {local} {peer} {}", request.len()),
        size.min(LARGEST_ANSWER),
    )
}

async fn answer_datagrams(name: String, socket: UdpSocket) -> io::Result<()> {
    let mut request = Vec::with_capacity(1 << 16);
    let local = socket.local_addr()?;
    loop {
        request.clear();
        let (_, peer) = socket.recv_buf_from(&mut request).await?;
        // A peer with no route back is its scenario's business.
        let _ = socket
            .send_to(&answer(&name, local, peer, &request), peer)
            .await;
    }
}

async fn accept(name: String, listener: TcpListener) -> io::Result<()> {
    let mut connections = JoinSet::new();
    loop {
        while connections.try_join_next().is_some() {}
        if let Ok((stream, peer)) = listener.accept().await {
            connections.spawn(answer_lines(name.clone(), stream, peer));
        }
    }
}

async fn answer_lines(name: String, stream: TcpStream, peer: SocketAddr) -> io::Result<()> {
    let local = stream.local_addr()?;
    let mut stream = BufReader::new(stream);
    let mut request = Vec::new();
    while stream.read_until(b'\n', &mut request).await? > 0 {
        for message in answer(&name, local, peer, &request).chunks(super::client::LARGEST_WRITE) {
            stream.write_all(message).await?;
        }
        request.clear();
    }
    Ok(())
}
