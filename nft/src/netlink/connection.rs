//! Requests about our own table, on one long-lived socket.

use std::io;

use netlink_packet_core::{NLM_F_ACK, NLM_F_DUMP};
use netlink_sys::{Socket, SocketAddr};
use nix::{
    errno::Errno,
    libc,
    sys::socket::{setsockopt, sockopt},
};

use super::{
    Answer, DUMP_ATTEMPTS, FAMILY, Header, READ_SIZE, TABLE_NAME, Writer, connect, read_answer,
    read_refusal,
};
use crate::Error;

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
        (self.writer).message(Header::BATCH_END, 0, self.connection.sequence, |_| {});
        self.connection.send(&self.writer.bytes)?;
        let Some((sequence, code)) = read_refusal(&self.connection.socket)? else {
            return Ok(());
        };
        let index = sequence.wrapping_sub(self.first) as usize;
        let request = self
            .descriptions
            .get(index)
            .map_or("commit", String::as_str);
        Err(Error::kernel(request, Errno::from_raw(code)))
    }
}

/// A socket whose every request names one table.
pub(crate) struct Connection {
    socket: Socket,
    pub table: String,
    pub port: u32,
    sequence: u32,
    send_buffer: usize,
}

impl Connection {
    pub fn open(table: &str) -> io::Result<Self> {
        let (socket, mut address) = (connect()?, SocketAddr::new(0, 0));
        socket.get_address(&mut address)?;
        socket.set_non_blocking(true)?;
        socket.set_cap_ack(true)?;
        Ok(Self {
            socket,
            table: table.into(),
            port: address.port_number(),
            sequence: 0,
            send_buffer: 0,
        })
    }

    pub fn batch(&mut self) -> Batch<'_> {
        let mut writer = Writer::default();
        writer.message(Header::BATCH_BEGIN, 0, self.sequence, |_| {});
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
            let visit = |object: &[u8]| decode(object, &mut found);
            if self.read(command, NLM_F_DUMP, description, &content, visit)? {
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
        let visit = |object: &[u8]| found = object.to_vec();
        self.read(command, NLM_F_ACK, description, content, visit)?;
        Ok(found)
    }

    /// Returns false if the answer is inconsistent.
    fn read(
        &mut self,
        command: i32,
        flags: u16,
        description: &str,
        content: impl Fn(&mut Writer),
        visit: impl FnMut(&[u8]),
    ) -> Result<bool, Error> {
        let mut writer = Writer::default();
        self.request(&mut writer, command, flags, content);
        self.send(&writer.bytes)?;
        match read_answer(&self.socket, self.sequence, visit)? {
            Answer::Whole => Ok(true),
            Answer::Interrupted => Ok(false),
            Answer::Refused(code) => Err(Error::kernel(description, Errno::from_raw(code))),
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
        let header = Header::new(libc::NFNL_SUBSYS_NFTABLES, command, FAMILY.into());
        writer.message(header, flags, self.sequence, |writer| {
            writer.string(TABLE_NAME, &self.table);
            content(writer);
        });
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
}
