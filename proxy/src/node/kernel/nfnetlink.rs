//! Plain nfnetlink requests, for what lies outside our own table: other tables, ipsets, the lock.

use std::io;

use netlink_packet_core::{
    DefaultNla, Emitable, NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NLMSG_DONE,
    NLMSG_ERROR, NetlinkHeader,
};
use netlink_sys::{Socket, SocketAddr, protocols::NETLINK_NETFILTER};
use nix::libc;
use portway_nft::wire;

const READ_SIZE: usize = 64 << 10;
/// A dump starts again when another writer commits during it.
const DUMP_ATTEMPTS: usize = 10;

#[derive(Clone, Debug)]
pub struct Request {
    kind: u16,
    family: u8,
    resource: u16,
    attributes: Vec<DefaultNla>,
}

impl Request {
    pub fn new(subsystem: i32, command: i32, family: i32) -> Self {
        Self {
            kind: (subsystem << 8 | command) as u16,
            family: family as u8,
            resource: 0,
            attributes: Vec::new(),
        }
    }

    pub fn nftables(command: i32, family: i32) -> Self {
        Self::new(libc::NFNL_SUBSYS_NFTABLES, command, family)
    }

    pub fn resource(self, resource: u16) -> Self {
        Self { resource, ..self }
    }

    pub fn bytes(mut self, kind: u16, value: &[u8]) -> Self {
        self.attributes.push(DefaultNla::new(kind, value.into()));
        self
    }

    pub fn string(self, kind: u16, value: &str) -> Self {
        self.bytes(kind, &[value.as_bytes(), &[0]].concat())
    }

    fn encode(&self, flags: u16) -> Vec<u8> {
        let (mut header, attributes) = (NetlinkHeader::default(), self.attributes.as_slice());
        let start = header.buffer_len();
        let mut bytes = vec![0; start + 4 + attributes.buffer_len()];
        header.length = bytes.len() as u32;
        (header.message_type, header.flags) = (self.kind, NLM_F_REQUEST | flags);
        header.emit(&mut bytes);
        bytes[start] = self.family;
        bytes[start + 2..start + 4].copy_from_slice(&self.resource.to_be_bytes());
        attributes.emit(&mut bytes[start + 4..]);
        bytes
    }

    /// Returns the socket, since some requests hold only while it is open.
    pub fn send(&self) -> io::Result<Socket> {
        let socket = transmit(&self.encode(NLM_F_ACK))?;
        receive(&socket, |_| {})?;
        Ok(socket)
    }

    /// Decodes the attributes of each object that the kernel lists.
    pub fn dump<T, I: IntoIterator<Item = T>>(
        &self,
        decode: impl Fn(&[u8]) -> I,
    ) -> io::Result<Vec<T>> {
        for _ in 0..DUMP_ATTEMPTS {
            let (socket, mut found) = (transmit(&self.encode(NLM_F_DUMP))?, Vec::new());
            if receive(&socket, |it| found.extend(decode(it)))? {
                return Ok(found);
            }
        }
        Err(io::ErrorKind::Interrupted.into())
    }
}

/// Applies nftables requests together or not at all. They must fit a socket's default buffer.
pub fn transact(requests: &[Request]) -> io::Result<()> {
    let mark =
        |kind| (Request::new(0, kind, 0).resource(libc::NFNL_SUBSYS_NFTABLES as u16)).encode(0);
    let mut bytes = mark(libc::NFNL_MSG_BATCH_BEGIN);
    bytes.extend(requests.iter().flat_map(|it| it.encode(0)));
    bytes.extend(mark(libc::NFNL_MSG_BATCH_END));
    let socket = transmit(&bytes)?;
    // Any error is queued by now, so silence is success.
    socket.set_non_blocking(true)?;
    match receive(&socket, |_| {}) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(()),
        outcome => outcome.map(drop),
    }
}

/// A socket for each exchange, so that no answer can be taken for another request's.
fn transmit(bytes: &[u8]) -> io::Result<Socket> {
    let socket = Socket::new(NETLINK_NETFILTER)?;
    socket.connect(&SocketAddr::new(0, 0))?;
    socket.send(bytes, 0)?;
    Ok(socket)
}

/// Returns false if the answer is inconsistent.
fn receive(socket: &Socket, mut visit: impl FnMut(&[u8])) -> io::Result<bool> {
    let (mut buffer, mut consistent) = (Vec::with_capacity(READ_SIZE), true);
    loop {
        buffer.clear();
        socket.recv(&mut buffer, 0)?;
        for message in wire::messages(&buffer) {
            consistent &= message.flags() & NLM_F_DUMP_INTR == 0;
            if let Some(code) = wire::error_code(&message) {
                return Err(io::Error::from_raw_os_error(code));
            }
            match message.message_type() {
                NLMSG_DONE | NLMSG_ERROR => return Ok(consistent),
                _ => visit(message.payload().get(4..).unwrap_or_default()),
            }
        }
    }
}
