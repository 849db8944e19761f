//! One server that plays every endpoint: it answers a connection with the address it was sent to.

use std::io::{Read, Write};
use std::mem::MaybeUninit;
use std::net::{IpAddr, Ipv4Addr, Shutdown, TcpListener, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;

use anyhow::Result;
use ipnet::Ipv4Net;
use nix::unistd::{Pid, gettid};
use socket2::SockRef;

use super::dataset::endpoint_ip;
use crate::net::Host;

pub const ADDRESSES: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(10, 128, 0, 0), 10);
pub const PORT: u16 = 8080;
/// Answers any request with 200.
pub const HTTP_PORT: u16 = 8081;
/// The one endpoint that also answers datagrams.
pub const FIRST: u32 = 1;

/// It stops when dropped.
pub struct BenchServer {
    /// The one that answers connections.
    pub thread: Pid,
    listener: Arc<TcpListener>,
    web: Arc<TcpListener>,
    datagrams: Arc<UdpSocket>,
    floods: Arc<AtomicBool>,
}

impl BenchServer {
    pub fn start(host: &Host) -> Result<Self> {
        let range = ADDRESSES.to_string();
        host.run(&["ip", "route", "add", "local", &range, "dev", "lo"])?;
        let listen = |port| {
            let listener = host.enter(|| TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)))?;
            SockRef::from(&listener).listen(4096)?;
            anyhow::Ok(Arc::new(listener))
        };
        let (listener, floods) = (listen(PORT)?, Arc::<AtomicBool>::default());
        let (started, thread) = mpsc::channel();
        let backend = Self {
            thread: {
                let (listener, floods) = (listener.clone(), floods.clone());
                thread::spawn(move || {
                    let _ = started.send(gettid());
                    answer_connections(&listener, &floods);
                });
                thread.recv()?
            },
            listener,
            web: listen(HTTP_PORT)?,
            datagrams: Arc::new(host.enter(|| UdpSocket::bind((endpoint_ip(FIRST), PORT)))?),
            floods,
        };
        let web = backend.web.clone();
        thread::spawn(move || answer_requests(&web));
        let socket = backend.datagrams.clone();
        thread::spawn(move || {
            // Unlike the standard library's, this call copes with being woken by a shutdown.
            let socket = SockRef::from(&*socket);
            while let Ok((1.., peer)) = socket.recv_from(&mut [MaybeUninit::uninit()]) {
                let _ = socket.send_to(&endpoint_ip(FIRST).octets(), &peer);
            }
        });
        Ok(backend)
    }

    /// From now on, a connection gets bytes until the client hangs up.
    pub fn flood(&self) {
        self.floods.store(true, Ordering::SeqCst);
    }
}

fn answer_connections(listener: &TcpListener, floods: &AtomicBool) {
    let filler = vec![0; 1 << 18];
    while let Ok((mut stream, _)) = listener.accept() {
        let flooding = floods.load(Ordering::SeqCst);
        if let Ok(IpAddr::V4(ip)) = stream.local_addr().map(|address| address.ip()) {
            let _ = stream.write_all(&ip.octets());
        }
        while flooding && stream.write_all(&filler).is_ok() {}
    }
}

fn answer_requests(listener: &TcpListener) {
    while let Ok((mut stream, _)) = listener.accept() {
        if let Ok(1..) = stream.read(&mut [0; 1024]) {
            let _ = stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n");
        }
    }
}

impl Drop for BenchServer {
    fn drop(&mut self) {
        // This wakes the threads, although the datagram socket reports an error.
        let _ = SockRef::from(&*self.listener).shutdown(Shutdown::Both);
        let _ = SockRef::from(&*self.web).shutdown(Shutdown::Both);
        let _ = SockRef::from(&*self.datagrams).shutdown(Shutdown::Both);
    }
}
