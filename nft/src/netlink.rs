//! The nfnetlink framing of nftables requests. Messages are written straight into one buffer,
//! since a cold start sends tens of thousands of elements.

use std::io;

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer,
    NlasIterator,
};
use netlink_sys::{Socket, SocketAddr, protocols::NETLINK_NETFILTER};
use nix::{
    errno::Errno,
    libc,
    sys::socket::{setsockopt, sockopt},
};

use crate::Error;

const SUBSYSTEM: u16 = libc::NFNL_SUBSYS_NFTABLES as u16;
const FAMILY: u8 = libc::NFPROTO_INET as u8;
/// The attribute that names the table, in every kind of message.
const TABLE_NAME: u16 = 1;
/// The kernel fills at most 32 KiB a read.
pub(crate) const READ_SIZE: usize = 64 << 10;
/// A dump starts again when another writer commits during it.
const DUMP_ATTEMPTS: usize = 10;

/// Messages under construction.
#[derive(Default)]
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

    fn message(&mut self, kind: u16, flags: u16, sequence: u32, content: impl FnOnce(&mut Self)) {
        let start = self.bytes.len();
        self.bytes.resize(start + 16, 0);
        self.bytes.extend([FAMILY, 0]);
        self.bytes.extend(SUBSYSTEM.to_be_bytes());
        content(self);
        let length = (self.bytes.len() - start) as u32;
        let mut header = NetlinkBuffer::new(&mut self.bytes[start..]);
        header.set_length(length);
        header.set_message_type(kind);
        header.set_flags(NLM_F_REQUEST | flags);
        header.set_sequence_number(sequence);
    }
}

/// Requests that the kernel applies together or not at all.
pub(crate) struct Batch<'a> {
    connection: &'a mut Connection,
    writer: Writer,
    first: u32,
    descriptions: Vec<String>,
}

impl Batch<'_> {
    pub fn push(
        &mut self,
        command: i32,
        flags: u16,
        description: String,
        content: impl FnOnce(&mut Writer),
    ) {
        self.connection
            .request(&mut self.writer, command, flags, content);
        self.descriptions.push(description);
    }

    pub fn commit(mut self) -> Result<(), Error> {
        if self.descriptions.is_empty() {
            return Ok(());
        }
        let end = libc::NFNL_MSG_BATCH_END as u16;
        self.writer
            .message(end, 0, self.connection.sequence, |_| {});
        self.connection.send(&self.writer.bytes)?;
        // Nothing is acknowledged, and any error is queued by now: silence is success.
        let mut outcome = Ok(());
        loop {
            match self.connection.receive() {
                Ok(()) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return outcome,
                // More errors than the socket holds; the first ones are still there.
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => continue,
                Err(error) => return Err(error.into()),
            }
            for message in messages(&self.connection.buffer) {
                if let (Ok(()), Some(errno)) = (&outcome, errno(&message)) {
                    let index = message.sequence_number().wrapping_sub(self.first) as usize;
                    let request = self
                        .descriptions
                        .get(index)
                        .map_or("commit", String::as_str);
                    outcome = Err(Error::kernel(request, errno));
                }
            }
        }
    }
}

/// A socket whose every request names one table.
pub(crate) struct Connection {
    socket: Socket,
    pub table: String,
    pub port: u32,
    sequence: u32,
    buffer: Vec<u8>,
    send_buffer: usize,
}

impl Connection {
    pub fn open(table: &str) -> io::Result<Self> {
        let mut socket = Socket::new(NETLINK_NETFILTER)?;
        let port = socket.bind_auto()?.port_number();
        socket.connect(&SocketAddr::new(0, 0))?;
        socket.set_non_blocking(true)?;
        socket.set_cap_ack(true)?;
        Ok(Self {
            socket,
            table: table.into(),
            port,
            sequence: 0,
            buffer: Vec::with_capacity(READ_SIZE),
            send_buffer: 0,
        })
    }

    pub fn batch(&mut self) -> Batch<'_> {
        let mut writer = Writer::default();
        writer.message(libc::NFNL_MSG_BATCH_BEGIN as u16, 0, self.sequence, |_| {});
        Batch {
            first: self.sequence.wrapping_add(1),
            connection: self,
            writer,
            descriptions: Vec::new(),
        }
    }

    /// Decodes the attributes of each object that a request for a list returns.
    pub fn dump<T>(
        &mut self,
        command: i32,
        description: &str,
        content: impl Fn(&mut Writer),
        decode: impl Fn(&[u8], &mut Vec<T>),
    ) -> Result<Vec<T>, Error> {
        for _ in 0..DUMP_ATTEMPTS {
            let mut found = Vec::new();
            if self.read(command, NLM_F_DUMP, description, &content, |it| {
                decode(it, &mut found)
            })? {
                return Ok(found);
            }
        }
        Err(Error::kernel(description, Errno::EINTR))
    }

    /// The attributes of the one object that a request names.
    pub fn get(
        &mut self,
        command: i32,
        description: &str,
        content: impl Fn(&mut Writer),
    ) -> Result<Vec<u8>, Error> {
        let mut found = Vec::new();
        self.read(command, NLM_F_ACK, description, content, |it| {
            found = it.to_vec()
        })?;
        Ok(found)
    }

    /// Returns false if the answer is inconsistent.
    fn read(
        &mut self,
        command: i32,
        flags: u16,
        description: &str,
        content: impl Fn(&mut Writer),
        mut visit: impl FnMut(&[u8]),
    ) -> Result<bool, Error> {
        let mut writer = Writer::default();
        self.request(&mut writer, command, flags, content);
        self.send(&writer.bytes)?;
        let mut consistent = true;
        loop {
            self.receive()?;
            for message in messages(&self.buffer).filter(|it| it.sequence_number() == self.sequence)
            {
                consistent &= message.flags() & NLM_F_DUMP_INTR == 0;
                if let Some(errno) = errno(&message) {
                    return Err(Error::kernel(description, errno));
                }
                match message.message_type() {
                    NLMSG_DONE | NLMSG_ERROR => return Ok(consistent),
                    _ => visit(message.payload().get(4..).unwrap_or_default()),
                }
            }
        }
    }

    fn request(
        &mut self,
        writer: &mut Writer,
        command: i32,
        flags: u16,
        content: impl FnOnce(&mut Writer),
    ) {
        self.sequence = self.sequence.wrapping_add(1);
        writer.message(
            SUBSYSTEM << 8 | command as u16,
            flags,
            self.sequence,
            |writer| {
                writer.string(TABLE_NAME, &self.table);
                content(writer);
            },
        );
    }

    fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        // A transaction is one datagram, however large.
        if bytes.len() > self.send_buffer {
            self.send_buffer = (bytes.len() * 2).max(READ_SIZE);
            setsockopt(&self.socket, sockopt::SndBufForce, &self.send_buffer)
                .or_else(|_| setsockopt(&self.socket, sockopt::SndBuf, &self.send_buffer))?;
        }
        self.socket.send(bytes, 0).map(drop)
    }

    fn receive(&mut self) -> io::Result<()> {
        self.buffer.clear();
        self.socket.recv(&mut self.buffer, 0).map(drop)
    }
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

fn errno(message: &NetlinkBuffer<&[u8]>) -> Option<Errno> {
    error_code(message).map(Errno::from_raw)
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
mod tests {
    use super::*;

    #[test]
    fn no_damaged_byte_panics_or_reads_past_the_datagram() {
        let mut writer = Writer::default();
        for kind in [SUBSYSTEM << 8, NLMSG_ERROR] {
            writer.message(kind, 0, 1, |it| {
                it.string(TABLE_NAME, "ours");
                it.nest(2, |it| it.attribute(1, &[7; 5]));
            });
        }
        let read = |datagram: &[u8]| -> usize {
            let ours = messages(datagram).filter(|it| {
                let payload = it.payload().get(4..).unwrap_or_default();
                let nested = attributes(payload).flat_map(|(_, value)| attributes(value));
                assert!(nested.map(|(_, it)| it.len()).sum::<usize>() <= payload.len());
                error_code(it).is_none() && concerns(it, "ours")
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
