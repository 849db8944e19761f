//! The program of the guest cluster's pods. Each argument, `PORT=ADDRESS`, passes the TCP
//! connections and UDP exchanges of that port on to that address.
//!
//! The lab's clients and backends thus stay outside the emulator, while the connection that a proxy
//! handles is a pod's. With no arguments it only waits, which suits a pod's sandbox.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;
use std::{env, io};

use anyhow::{Context, Result};
use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpSocket, TcpStream, UdpSocket};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::timeout;

/// As long as the lab's clients wait.
const PATIENCE: Duration = Duration::from_secs(10);
const LARGEST_DATAGRAM: usize = 1500;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    // A container's first process ignores a signal that it does not handle.
    let mut terminate = signal(SignalKind::terminate())?;
    for argument in env::args().skip(1) {
        let (port, target) = argument.split_once('=').context("expected PORT=ADDRESS")?;
        let (here, target) = ((Ipv6Addr::UNSPECIFIED, port.parse()?), target.parse()?);
        tokio::spawn(relay_connections(TcpListener::bind(here).await?, target));
        tokio::spawn(relay_datagrams(UdpSocket::bind(here).await?, target));
    }
    terminate.recv().await;
    Ok(())
}

async fn relay_connections(listener: TcpListener, target: SocketAddr) {
    loop {
        if let Ok((client, _)) = listener.accept().await {
            tokio::spawn(report("TCP", target, relay_connection(client, target)));
        }
    }
}

async fn relay_connection(mut client: TcpStream, target: SocketAddr) -> io::Result<()> {
    let socket = match target {
        SocketAddr::V4(_) => TcpSocket::new_v4()?,
        SocketAddr::V6(_) => TcpSocket::new_v6()?,
    };
    socket.bind(fresh_source(target))?;
    let mut server = timeout(PATIENCE, socket.connect(target)).await??;
    copy_bidirectional(&mut client, &mut server).await.map(drop)
}

async fn relay_datagrams(socket: UdpSocket, target: SocketAddr) {
    let socket = Arc::new(socket);
    loop {
        let mut request = Vec::with_capacity(LARGEST_DATAGRAM);
        if let Ok((_, client)) = socket.recv_buf_from(&mut request).await {
            let socket = socket.clone();
            tokio::spawn(report("UDP", target, async move {
                let answer = exchange(&request, target).await?;
                socket.send_to(&answer, client).await.map(drop)
            }));
        }
    }
}

async fn exchange(request: &[u8], target: SocketAddr) -> io::Result<Vec<u8>> {
    let socket = UdpSocket::bind(fresh_source(target)).await?;
    socket.connect(target).await?;
    socket.send(request).await?;
    let mut answer = Vec::with_capacity(LARGEST_DATAGRAM);
    timeout(PATIENCE, socket.recv_buf(&mut answer)).await??;
    Ok(answer)
}

/// Ports in turn, since the kernel would use one for two frontends, which IPVS cannot tell apart
/// at their common backend. They lie outside its own range and the NodePort range.
fn fresh_source(target: SocketAddr) -> SocketAddr {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let port = 12_000 + (NEXT.fetch_add(1, Ordering::Relaxed) % 18_000) as u16;
    match target {
        SocketAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, port).into(),
        SocketAddr::V6(_) => (Ipv6Addr::UNSPECIFIED, port).into(),
    }
}

/// The client sees only that it got no answer, so the cause goes to the log.
async fn report(protocol: &str, target: SocketAddr, job: impl Future<Output = io::Result<()>>) {
    if let Err(error) = job.await {
        eprintln!("{:.3} {target}/{protocol}: {error}", jiff::Timestamp::now());
    }
}
