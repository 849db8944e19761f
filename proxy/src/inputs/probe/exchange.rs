//! TCP and UDP probes: send some bytes, expect some back.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, Interest},
    net::{TcpStream, UdpSocket},
};

use super::{
    check::MAX_REPLY,
    failure::{Cause, ProbeResult},
};
use crate::model::Exchange;

const UNEXPECTED: &str = "the reply lacks the expected bytes";

pub async fn tcp(mut stream: TcpStream, exchange: &Exchange) -> ProbeResult {
    stream.write_all(&exchange.send).await?;
    let mut stream = stream.take(MAX_REPLY as u64);
    let mut reply = Vec::new();
    let mut from = 0;
    while !contains(&reply[from..], &exchange.expect) {
        from = reply.len().saturating_sub(exchange.expect.len());
        reply.reserve(1024);
        if stream.read_buf(&mut reply).await? == 0 {
            return Err(Cause::Reply.because(UNEXPECTED));
        }
    }
    Ok(())
}

pub async fn udp(address: SocketAddr, exchange: &Exchange) -> ProbeResult {
    let any: IpAddr = match address {
        SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(address).await?;
    socket.send(&exchange.send).await?;
    // A closed port shows as an error on the socket, not as something to read.
    socket.ready(Interest::READABLE | Interest::ERROR).await?;
    if let Some(error) = socket.take_error()? {
        return Err(error.into());
    }
    let mut reply = Vec::with_capacity(MAX_REPLY);
    socket.recv_buf(&mut reply).await?;
    if !contains(&reply, &exchange.expect) {
        return Err(Cause::Reply.because(UNEXPECTED));
    }
    Ok(())
}

fn contains(reply: &[u8], expected: &[u8]) -> bool {
    expected.is_empty() || reply.windows(expected.len()).any(|part| part == expected)
}
