//! Notices when someone else changes the table.

use std::{io, os::fd::AsFd};

use netlink_sys::{AsyncSocket, AsyncSocketExt, TokioSocket, protocols::NETLINK_NETFILTER};
use nix::libc;
use socket2::{SockFilter, SockRef};

use crate::netlink::{READ_SIZE, concerns, messages};

/// Kernel notifications about one table; see [`Table::monitor`](crate::Table::monitor).
pub struct Monitor {
    socket: TokioSocket,
    table: String,
    buffer: Vec<u8>,
}

impl Monitor {
    pub(crate) fn open(table: &str, own_port: u32) -> io::Result<Self> {
        let mut socket = TokioSocket::new(NETLINK_NETFILTER)?;
        socket.socket_mut().bind_auto()?;
        ignore_sender(socket.socket_ref(), own_port)?;
        (socket.socket_ref()).add_membership(libc::NFNLGRP_NFTABLES as u32)?;
        Ok(Self {
            socket,
            table: table.into(),
            buffer: Vec::with_capacity(READ_SIZE),
        })
    }

    /// Waits until the table may have changed: it did, or notifications were lost. Changes that
    /// [`Table::ensure`](crate::Table::ensure) makes are reported too. Safe to cancel.
    pub async fn changed(&mut self) -> io::Result<()> {
        loop {
            self.buffer.clear();
            let received = self.socket.recv(&mut self.buffer).await;
            if self.is_news(received)? {
                return self.drain().map(drop);
            }
        }
    }

    /// Discards the notifications so far, and returns whether the table may have changed.
    pub fn drain(&mut self) -> io::Result<bool> {
        let mut changed = false;
        loop {
            self.buffer.clear();
            match self.socket.socket_ref().recv(&mut self.buffer, 0) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(changed),
                received => changed |= self.is_news(received.map(drop))?,
            }
        }
    }

    fn is_news(&self, received: io::Result<()>) -> io::Result<bool> {
        match received {
            Ok(()) => Ok(messages(&self.buffer).any(|it| concerns(&it, &self.table))),
            Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => Ok(true),
            Err(error) => Err(error),
        }
    }
}

/// Makes the kernel discard, before they fill a netlink socket, the notifications that requests
/// from another netlink port cause. Otherwise our own large writes would look like lost news.
pub fn ignore_sender(socket: &impl AsFd, port: u32) -> io::Result<()> {
    const PORT_OFFSET: u32 = 12;
    let instruction =
        |code: u32, skip_if_not, value| SockFilter::new(code as u16, 0, skip_if_not, value);
    SockRef::from(socket).attach_filter(&[
        instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, PORT_OFFSET),
        // The filter loads big-endian; the header is in host order.
        instruction(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 1, port.to_be()),
        instruction(libc::BPF_RET | libc::BPF_K, 0, 0),
        instruction(libc::BPF_RET | libc::BPF_K, 0, u32::MAX),
    ])
}
