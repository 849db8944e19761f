//! Single requests, for what lies outside our own table: other tables, ipsets and conntrack.

use std::io;

use netlink_packet_core::{NLM_F_ACK, NLM_F_DUMP};
use netlink_sys::Socket;
use nix::libc;

use super::{Answer, DUMP_ATTEMPTS, Header, Writer, connect, read_answer, read_refusal};

/// A request to any netfilter subsystem. The numbers are those of the kernel's headers.
#[derive(Clone, Debug)]
pub struct Request {
    header: Header,
    attributes: Writer,
}

impl Request {
    /// A command of an `NFNL_SUBSYS_*` subsystem, for an `NFPROTO_*` family.
    pub fn new(subsystem: i32, command: i32, family: i32) -> Self {
        Self {
            header: Header::new(subsystem, command, family),
            attributes: Writer::default(),
        }
    }

    /// An `NFT_MSG_*` command.
    pub fn nftables(command: i32, family: i32) -> Self {
        Self::new(libc::NFNL_SUBSYS_NFTABLES, command, family)
    }

    /// Sets the header's resource id, such as a log group.
    pub fn resource(mut self, resource: u16) -> Self {
        self.header.resource = resource;
        self
    }

    /// Adds an attribute. Its kind may include the `NLA_F_*` flags.
    pub fn bytes(mut self, kind: u16, value: &[u8]) -> Self {
        self.attributes.attribute(kind, value);
        self
    }

    /// Adds a string attribute, with its terminator.
    pub fn string(mut self, kind: u16, value: &str) -> Self {
        self.attributes.string(kind, value);
        self
    }

    /// Returns the socket, since some requests hold only while it is open.
    pub fn send(&self) -> io::Result<Socket> {
        let socket = connect()?;
        self.exchange(&socket, NLM_F_ACK, |_| {})?;
        Ok(socket)
    }

    /// Decodes the attributes of each object that the kernel lists.
    pub fn dump<T, I: IntoIterator<Item = T>>(
        &self,
        decode: impl Fn(&[u8]) -> I,
    ) -> io::Result<Vec<T>> {
        for _ in 0..DUMP_ATTEMPTS {
            let mut found = Vec::new();
            if self.exchange(&connect()?, NLM_F_DUMP, |object| {
                found.extend(decode(object))
            })? {
                return Ok(found);
            }
        }
        Err(io::ErrorKind::Interrupted.into())
    }

    /// Asks once, with `NLM_F_ACK` or `NLM_F_DUMP`, on a socket that has no earlier answer waiting.
    /// Passes on the attributes of each object, and returns false if a writer interrupted the dump.
    pub fn exchange(
        &self,
        socket: &Socket,
        flags: u16,
        visit: impl FnMut(&[u8]),
    ) -> io::Result<bool> {
        let mut writer = Writer::default();
        self.encode(&mut writer, flags);
        socket.send(&writer.bytes, 0)?;
        match read_answer(socket, 0, visit)? {
            Answer::Whole => Ok(true),
            Answer::Interrupted => Ok(false),
            Answer::Refused(code) => Err(io::Error::from_raw_os_error(code)),
        }
    }

    fn encode(&self, writer: &mut Writer, flags: u16) {
        writer.message(self.header, flags, 0, |writer| {
            writer.bytes.extend(&self.attributes.bytes)
        });
    }
}

/// Applies nftables requests together or not at all. They must fit a socket's default buffer.
pub fn transact(requests: &[Request]) -> io::Result<()> {
    let mut writer = Writer::default();
    writer.message(Header::BATCH_BEGIN, 0, 0, |_| {});
    for request in requests {
        request.encode(&mut writer, 0);
    }
    writer.message(Header::BATCH_END, 0, 0, |_| {});
    let socket = connect()?;
    socket.send(&writer.bytes, 0)?;
    match read_refusal(&socket)? {
        Some((_, code)) => Err(io::Error::from_raw_os_error(code)),
        None => Ok(()),
    }
}
