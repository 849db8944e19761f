//! What the programmed rules cost a connection.
//!
//! A pod connects to ClusterIPs, and to an endpoint directly through the same node. An outside host
//! connects to NodePorts. The three take turns, so that they meet the same noise.

use std::io::Read;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use socket2::Socket;

use super::results::{Figure, quantile};
use super::session::{Samples, Session};
use super::{backend, dataset, probe};
use crate::net::Node;
use crate::wait::patience;

const ROUNDS: usize = 7;
const CONNECTIONS: usize = 300;
const ROUND: Duration = Duration::from_millis(120);

pub fn measure(session: &Session) -> Result<Samples> {
    let (rig, shape) = (&session.rig, session.shape);
    let direct = vec![(dataset::endpoint_ip(backend::FIRST), backend::PORT).into()];
    // From all over the range, since iptables tries its rules one by one.
    let cluster_ips = shape.spread(20).map(dataset::cluster_ip).collect();
    let node_ports = (0..shape.services)
        .filter_map(dataset::node_port)
        .map(|port| SocketAddr::new(Node::A.ips().v4, port))
        .collect();
    let ways: [(_, Vec<SocketAddr>, _, _); 3] = [
        (
            &rig.pod,
            direct,
            Figure::ConnectDirect,
            Figure::ThroughputDirect,
        ),
        (
            &rig.pod,
            cluster_ips,
            Figure::ConnectClusterIp,
            Figure::ThroughputClusterIp,
        ),
        (
            &rig.outside,
            node_ports,
            Figure::ConnectNodePort,
            Figure::ThroughputNodePort,
        ),
    ];
    let mut samples = Vec::new();
    for _ in 0..ROUNDS {
        for (client, addresses, set_up, flow) in &ways {
            samples.push((*set_up, client.enter(|| set_up_time(addresses))?));
            rig.backend.flood(true);
            let gigabits = client.enter(|| throughput(addresses[0]));
            rig.backend.flood(false);
            samples.push((*flow, gigabits?));
        }
    }
    Ok(samples)
}

/// Returns the connection after the backend's greeting, and how long the handshake took.
fn connect(address: SocketAddr) -> Result<(Socket, Duration)> {
    let (mut socket, peer) = (probe::stream_socket()?, address.into());
    socket.set_write_timeout(Some(patience()))?;
    socket.set_read_timeout(Some(patience()))?;
    let start = Instant::now();
    let connected = socket.connect(&peer);
    let time = start.elapsed();
    connected
        .and_then(|()| socket.read_exact(&mut [0; 4]))
        .with_context(|| format!("connecting to {address}"))?;
    Ok((socket, time))
}

/// The median of a round, in seconds.
fn set_up_time(addresses: &[SocketAddr]) -> Result<f64> {
    let (start, mut times) = (Instant::now(), Vec::new());
    for &address in addresses.iter().cycle().take(CONNECTIONS) {
        times.push(connect(address)?.1.as_secs_f64());
        if start.elapsed() > ROUND {
            break;
        }
    }
    Ok(quantile(&times, 0.5))
}

/// Of one connection, in gigabits a second.
fn throughput(address: SocketAddr) -> Result<f64> {
    let (mut socket, mut buffer) = (connect(address)?.0, vec![0; 1 << 18]);
    let (start, mut bytes) = (Instant::now(), 0);
    while start.elapsed() < ROUND {
        bytes += socket.read(&mut buffer)?;
    }
    Ok(8e-9 * bytes as f64 / start.elapsed().as_secs_f64())
}
