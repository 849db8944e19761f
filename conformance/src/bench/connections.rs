//! What the programmed rules cost a connection.
//!
//! A pod connects to ClusterIPs, and to an endpoint directly through the same node. An outside host
//! connects to NodePorts, and another, as a control, to an endpoint without passing the node. They take
//! turns, so that they meet the same noise, and proxies are compared by their ratios to the control.

use std::collections::BTreeMap;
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

const ROUNDS: usize = 15;
/// In a round, each way makes so many runs of so many connections.
const TURNS: usize = 20;
const CONNECTIONS: usize = 20;
/// And so many streams of this length.
const STREAMS: usize = 3;
const STREAM: Duration = Duration::from_millis(40);

pub fn measure(session: &Session) -> Result<Samples> {
    let (rig, shape) = (&session.rig, session.shape);
    let direct = vec![(dataset::endpoint_ip(backend::FIRST), backend::PORT).into()];
    // From all over the range, since iptables tries its rules one by one.
    let cluster_ips = shape.spread(20).map(dataset::cluster_ip).collect();
    let node_ports = (0..shape.services)
        .filter_map(dataset::node_port)
        .map(|port| SocketAddr::new(Node::A.ips().v4, port))
        .collect();
    let ways: [(_, Vec<SocketAddr>, _, _); 4] = [
        (
            &rig.control,
            direct.clone(),
            Figure::ConnectControl,
            Figure::ThroughputControl,
        ),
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
    // Attempts from before the rules were there would claim a reused port.
    rig.node().run(&["conntrack", "-F"])?;
    let mut samples = Vec::new();
    for _ in 0..ROUNDS {
        let mut round: BTreeMap<Figure, Vec<f64>> = BTreeMap::new();
        for turn in 0..TURNS {
            for (client, addresses, figure, _) in &ways {
                let addresses = addresses.iter().cycle().skip(turn * CONNECTIONS);
                let times = client.enter(|| set_up_times(addresses.take(CONNECTIONS)))?;
                round.entry(*figure).or_default().extend(times);
            }
        }
        for (client, addresses, _, figure) in ways.iter().cycle().take(STREAMS * ways.len()) {
            rig.backend.flood(true);
            let gigabits = client.enter(|| throughput(addresses[0]));
            rig.backend.flood(false);
            round.entry(*figure).or_default().push(gigabits?);
        }
        samples.extend(
            round
                .iter()
                .map(|(figure, all)| (*figure, quantile(all, 0.5))),
        );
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

/// In seconds.
fn set_up_times<'a>(addresses: impl Iterator<Item = &'a SocketAddr>) -> Result<Vec<f64>> {
    let times = addresses.map(|&address| Ok(connect(address)?.1.as_secs_f64()));
    times.collect()
}

/// Of one connection, in gigabits a second.
fn throughput(address: SocketAddr) -> Result<f64> {
    let (mut socket, mut buffer) = (connect(address)?.0, vec![0; 1 << 18]);
    let (start, mut bytes) = (Instant::now(), 0);
    while start.elapsed() < STREAM {
        bytes += socket.read(&mut buffer)?;
    }
    Ok(8e-9 * bytes as f64 / start.elapsed().as_secs_f64())
}
