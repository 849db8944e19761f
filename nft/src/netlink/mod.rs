//! The framing of nfnetlink, the protocol of nftables, conntrack and ipset. Messages are written
//! straight into one buffer, since a cold start sends tens of thousands of elements.

mod connection;
mod request;

use std::io;

use netlink_packet_core::{
    NLM_F_DUMP_INTR, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer, NlasIterator,
};
use netlink_sys::{Socket, SocketAddr, protocols::NETLINK_NETFILTER};
use nix::libc;

pub(crate) use self::connection::Connection;
pub use self::request::{Request, transact};

/// That of our table.
const FAMILY: u8 = libc::NFPROTO_INET as u8;
/// The attribute that names the table, in every kind of message.
const TABLE_NAME: u16 = 1;
/// The kernel fills at most 32 KiB a read.
pub(crate) const READ_SIZE: usize = 64 << 10;
/// A dump starts again when another writer commits during it.
const DUMP_ATTEMPTS: usize = 10;

/// What a message asks for, and of whom.
#[derive(Clone, Copy, Debug)]
struct Header {
    kind: u16,
    family: u8,
    resource: u16,
}

impl Header {
    const BATCH_BEGIN: Self = Self::batch(libc::NFNL_MSG_BATCH_BEGIN);
    const BATCH_END: Self = Self::batch(libc::NFNL_MSG_BATCH_END);

    const fn new(subsystem: i32, command: i32, family: i32) -> Self {
        Self {
            kind: (subsystem << 8 | command) as u16,
            family: family as u8,
            resource: 0,
        }
    }

    /// One end of an nftables transaction.
    const fn batch(command: i32) -> Self {
        Self {
            resource: libc::NFNL_SUBSYS_NFTABLES as u16,
            ..Self::new(libc::NFNL_SUBSYS_NONE, command, libc::NFPROTO_UNSPEC)
        }
    }
}

/// Messages under construction.
#[derive(Clone, Debug, Default)]
pub(crate) struct Writer {
    pub bytes: Vec<u8>,
}

impl Writer {
    pub fn attribute(&mut self, kind: u16, value: &[u8]) {
        self.wrap(kind, |writer| writer.bytes.extend(value));
    }

    pub fn string(&mut self, kind: u16, value: &str) {
        self.wrap(kind, |writer| writer.bytes.extend(value.bytes().chain([0])));
    }

    pub fn nest(&mut self, kind: u16, content: impl FnOnce(&mut Self)) {
        self.wrap(kind | libc::NLA_F_NESTED as u16, content);
    }

    pub fn wrap(&mut self, kind: u16, content: impl FnOnce(&mut Self)) {
        let start = self.bytes.len();
        self.bytes.extend([0, 0]);
        self.bytes.extend(kind.to_ne_bytes());
        content(self);
        let length = (self.bytes.len() - start) as u16;
        self.bytes[start..start + 2].copy_from_slice(&length.to_ne_bytes());
        self.pad();
    }

    pub fn pad(&mut self) {
        self.bytes.resize(self.bytes.len().next_multiple_of(4), 0);
    }

    fn message(
        &mut self,
        header: Header,
        flags: u16,
        sequence: u32,
        content: impl FnOnce(&mut Self),
    ) {
        let start = self.bytes.len();
        self.bytes.resize(start + 16, 0);
        self.bytes.extend([header.family, 0]);
        self.bytes.extend(header.resource.to_be_bytes());
        content(self);
        let length = (self.bytes.len() - start) as u32;
        let mut message = NetlinkBuffer::new(&mut self.bytes[start..]);
        message.set_length(length);
        message.set_message_type(header.kind);
        message.set_flags(NLM_F_REQUEST | flags);
        message.set_sequence_number(sequence);
    }
}

/// How the kernel's answer to a request ended.
enum Answer {
    Whole,
    /// Another writer committed during the dump, so it is inconsistent.
    Interrupted,
    /// With this error number.
    Refused(i32),
}

/// Reads the answer to one request, and passes on the attributes of each object in it.
fn read_answer(socket: &Socket, sequence: u32, mut visit: impl FnMut(&[u8])) -> io::Result<Answer> {
    let (mut datagram, mut answer) = (Vec::with_capacity(READ_SIZE), Answer::Whole);
    loop {
        datagram.clear();
        socket.recv(&mut datagram, 0)?;
        for message in messages(&datagram).filter(|message| message.sequence_number() == sequence) {
            if message.flags() & NLM_F_DUMP_INTR != 0 {
                answer = Answer::Interrupted;
            }
            match message.message_type() {
                NLMSG_DONE | NLMSG_ERROR => {
                    return Ok(error_code(&message).map_or(answer, Answer::Refused));
                }
                _ => visit(message.payload().get(4..).unwrap_or_default()),
            }
        }
    }
}

/// The sequence number and error number of the first request that a transaction failed on. Nothing
/// is acknowledged, and any error is queued once `send` has returned: silence is success.
fn read_refusal(socket: &Socket) -> io::Result<Option<(u32, i32)>> {
    let (mut datagram, mut first) = (Vec::with_capacity(READ_SIZE), None);
    loop {
        datagram.clear();
        match socket.recv(&mut datagram, libc::MSG_DONTWAIT) {
            Ok(_) => {}
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(first),
            // More errors than the socket holds; the first ones are still there.
            Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => continue,
            Err(error) => return Err(error),
        }
        first = first.or_else(|| {
            messages(&datagram)
                .find_map(|message| Some((message.sequence_number(), error_code(&message)?)))
        });
    }
}

/// A socket that only the kernel can write to.
fn connect() -> io::Result<Socket> {
    let socket = Socket::new(NETLINK_NETFILTER)?;
    socket.connect(&SocketAddr::new(0, 0))?;
    Ok(socket)
}

/// The messages of a datagram.
pub fn messages(mut bytes: &[u8]) -> impl Iterator<Item = NetlinkBuffer<&[u8]>> {
    std::iter::from_fn(move || {
        let length = NetlinkBuffer::new_checked(bytes).ok()?.length() as usize;
        let message = NetlinkBuffer::new(bytes.get(..length)?);
        bytes = bytes.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some(message)
    })
}

/// Whether a notification is about a table, or something in it.
pub(crate) fn concerns(message: &NetlinkBuffer<&[u8]>, table: &str) -> bool {
    let Some(([family, ..], attributes)) = message.payload().split_first_chunk::<4>() else {
        return false;
    };
    *family == FAMILY && find(attributes, TABLE_NAME).map(text) == Some(table)
}

/// The error that a message reports, if any. ipset's are beyond those that have a name.
pub fn error_code(message: &NetlinkBuffer<&[u8]>) -> Option<i32> {
    let code = i32::from_ne_bytes(*message.payload().first_chunk()?);
    let is_status = matches!(message.message_type(), NLMSG_ERROR | NLMSG_DONE);
    (is_status && code < 0).then(|| code.saturating_neg())
}

/// The kind and value of each attribute.
pub fn attributes(bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    NlasIterator::new(bytes)
        .map_while(Result::ok)
        .filter_map(|attribute| {
            let (kind, length) = (attribute.kind(), usize::from(attribute.length()));
            Some((kind, attribute.into_inner().get(4..length)?))
        })
}

/// The value of the first attribute of a kind.
pub fn find(bytes: &[u8], wanted: u16) -> Option<&[u8]> {
    attributes(bytes).find_map(|(kind, value)| (kind == wanted).then_some(value))
}

/// A string attribute, without its terminator.
pub fn text(bytes: &[u8]) -> &str {
    std::str::from_utf8(bytes)
        .unwrap_or_default()
        .trim_end_matches('\0')
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    /// The kernel's message about a table, caused by the netlink port `sender`.
    pub fn notification(command: i32, family: i32, table: &str, sender: u32) -> Vec<u8> {
        let mut writer = Writer::default();
        let header = Header::new(libc::NFNL_SUBSYS_NFTABLES, command, family);
        writer.message(header, 0, 0, |writer| writer.string(TABLE_NAME, table));
        NetlinkBuffer::new(&mut writer.bytes).set_port_number(sender);
        writer.bytes
    }

    #[test]
    fn no_damaged_byte_panics_or_reads_past_the_datagram() {
        let mut writer = Writer::default();
        for (subsystem, command) in [(libc::NFNL_SUBSYS_NFTABLES, 0), (0, NLMSG_ERROR.into())] {
            writer.message(
                Header::new(subsystem, command, FAMILY.into()),
                0,
                1,
                |writer| {
                    writer.string(TABLE_NAME, "ours");
                    writer.nest(2, |writer| writer.attribute(1, &[7; 5]));
                },
            );
        }
        let read = |datagram: &[u8]| -> usize {
            let ours = messages(datagram).filter(|message| {
                let payload = message.payload().get(4..).unwrap_or_default();
                let nested = attributes(payload).flat_map(|(_, value)| attributes(value));
                assert!(nested.map(|(_, value)| value.len()).sum::<usize>() <= payload.len());
                error_code(message).is_none() && concerns(message, "ours")
            });
            ours.count()
        };
        assert!(read(&writer.bytes) > 0);
        for index in 0..writer.bytes.len() {
            assert!(read(&writer.bytes[..index]) < 2);
            for value in 0..=u8::MAX {
                let mut damaged = writer.bytes.clone();
                damaged[index] = value;
                assert!(read(&damaged) <= 2);
            }
        }
    }
}
