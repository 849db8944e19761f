//! DNS over UDP and TCP, with bounded connections.

use std::{io, net::SocketAddr, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};
use socket2::{Domain, Socket, Type};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream, UdpSocket},
    time::{sleep, timeout},
};

use super::answer::Transport;
use crate::support::descriptors::{Budget, Share};

const MAX_REQUEST: usize = 4096;
/// For a whole request and its reply, so that a slow client cannot hold a connection.
const TIMEOUT: Duration = Duration::from_secs(10);

pub struct DnsServer {
    udp: UdpSocket,
    tcp: TcpListener,
}

impl DnsServer {
    /// An unspecified address means both families, where the host has them.
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        let tcp = crate::monitoring::http::server::bind(address)?;
        let address = tcp.local_addr()?;
        let udp = Socket::new(
            Domain::for_address(address),
            Type::DGRAM.nonblocking(),
            None,
        )?;
        if address.is_ipv6() {
            udp.set_only_v6(false)?;
        }
        udp.bind(&address.into())?;
        Ok(Self {
            udp: UdpSocket::from_std(udp.into())?,
            tcp,
        })
    }

    /// Never ends.
    pub async fn run(self, reply: impl Fn(&[u8], Transport) -> Option<Vec<u8>>) {
        tokio::join!(datagrams(self.udp, &reply), connections(self.tcp, &reply));
    }
}

async fn datagrams(socket: UdpSocket, reply: &impl Fn(&[u8], Transport) -> Option<Vec<u8>>) {
    let mut request = [0; MAX_REQUEST];
    loop {
        if let Ok((length, client)) = socket.recv_from(&mut request).await
            && let Some(reply) = reply(&request[..length], Transport::Udp)
            && let Err(error) = socket.send_to(&reply, client).await
        {
            tracing::debug!(%error, %client, "cannot send a DNS reply");
        }
    }
}

async fn connections(listener: TcpListener, reply: &impl Fn(&[u8], Transport) -> Option<Vec<u8>>) {
    let budget = Budget::new(Share::DNS_CONNECTIONS);
    let mut open = FuturesUnordered::new();
    loop {
        tokio::select! {
            accepted = budget.accept(&listener, "further clients wait") => match accepted {
                Ok((mut stream, place)) => open.push(async move {
                    while let Ok(Ok(())) = timeout(TIMEOUT, exchange(&mut stream, reply)).await {}
                    drop((stream, place));
                }),
                // Out of descriptors, most likely; do not spin.
                Err(_) => sleep(Duration::from_millis(100)).await,
            },
            Some(()) = open.next() => {}
        }
    }
}

async fn exchange(
    stream: &mut TcpStream,
    reply: &impl Fn(&[u8], Transport) -> Option<Vec<u8>>,
) -> io::Result<()> {
    let length = usize::from(stream.read_u16().await?);
    if length > MAX_REQUEST {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut request = vec![0; length];
    stream.read_exact(&mut request).await?;
    let reply = reply(&request, Transport::Tcp).ok_or(io::ErrorKind::InvalidData)?;
    let length = u16::try_from(reply.len()).map_err(io::Error::other)?;
    stream
        .write_all(&[&length.to_be_bytes(), &reply[..]].concat())
        .await
}
