//! Notices when someone else changes the table.
//!
//! The kernel announces the changes of every table to one group. A socket filter drops our own
//! writes. It cannot drop other tables' as well, because one datagram holds dozens of messages, of
//! any tables that a transaction touched, and a filter has no loop. Those are read and passed over.

use std::{
    io,
    os::fd::AsFd,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use netlink_sys::{AsyncSocket, AsyncSocketExt, TokioSocket, protocols::NETLINK_NETFILTER};
use nix::{
    libc,
    sys::socket::{setsockopt, sockopt},
};
use socket2::{SockFilter, SockRef};

use crate::netlink::{READ_SIZE, concerns, messages};

/// The end of a transaction.
const NEW_GENERATION: u16 = (libc::NFNL_SUBSYS_NFTABLES << 8 | libc::NFT_MSG_NEWGEN) as u16;
/// A transaction is announced in one burst, and what overflows the socket must be taken for a change
/// of our table. The kernel doubles this limit, which then holds about 200,000 changes of another
/// program's, such as kube-proxy. Memory is in use only while they wait to be read.
const RECEIVE_BUFFER: usize = 16 << 20;
/// After this, a process id may have become someone else's.
const CHILD_LIFETIME: Duration = Duration::from_secs(30);

/// Our own runs of `nft` that have not been heard from yet. A process's netlink port is its id.
#[derive(Clone, Default)]
pub(crate) struct Children(Arc<Mutex<Vec<(u32, Instant)>>>);

impl Children {
    fn lock(&self) -> MutexGuard<'_, Vec<(u32, Instant)>> {
        let mut children = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        children.retain(|(_, started)| started.elapsed() < CHILD_LIFETIME);
        children
    }

    pub fn add(&self, id: u32) {
        self.lock().push((id, Instant::now()));
    }

    pub fn remove(&self, id: u32) {
        self.lock().retain(|(child, _)| *child != id);
    }

    fn contains(&self, id: u32) -> bool {
        self.lock().iter().any(|(child, _)| *child == id)
    }
}

/// Kernel notifications about one table; see [`Table::monitor`](crate::Table::monitor).
pub struct Monitor {
    table: String,
    buffer: Vec<u8>,
    children: Children,
    socket: TokioSocket,
}

impl Monitor {
    pub(crate) fn open(table: &str, own_ports: &[u32], children: Children) -> io::Result<Self> {
        let mut socket = TokioSocket::new(NETLINK_NETFILTER)?;
        socket.socket_mut().bind_auto()?;
        ignore_senders(socket.socket_ref(), own_ports)?;
        setsockopt(socket.socket_ref(), sockopt::RcvBufForce, &RECEIVE_BUFFER)
            .or_else(|_| setsockopt(socket.socket_ref(), sockopt::RcvBuf, &RECEIVE_BUFFER))?;
        (socket.socket_ref()).add_membership(libc::NFNLGRP_NFTABLES as u32)?;
        Ok(Self {
            table: table.into(),
            buffer: Vec::with_capacity(READ_SIZE),
            children,
            socket,
        })
    }

    /// Waits until the table may have changed: it did, or notifications were lost. Safe to cancel.
    pub async fn changed(&mut self) -> io::Result<()> {
        loop {
            self.buffer.clear();
            let received = self.socket.recv(&mut self.buffer).await;
            if self.shows_change(received)? {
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
                received => changed |= self.shows_change(received.map(drop))?,
            }
        }
    }

    fn shows_change(&self, received: io::Result<()>) -> io::Result<bool> {
        match received {
            Ok(()) => Ok(has_foreign_change(
                &self.buffer,
                &self.table,
                &self.children,
            )),
            Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => Ok(true),
            Err(error) => Err(error),
        }
    }
}

/// Whether any message of a datagram is about the table, and was not caused by one of `children`.
fn has_foreign_change(datagram: &[u8], table: &str, children: &Children) -> bool {
    messages(datagram).fold(false, |changed, message| {
        let sender = message.port_number();
        if message.message_type() == NEW_GENERATION {
            children.remove(sender);
        }
        changed || (concerns(&message, table) && !children.contains(sender))
    })
}

/// Makes the kernel discard, before they fill a netlink socket, the notifications that requests
/// from another netlink port cause. Otherwise our own large writes would overflow it.
pub fn ignore_sender(socket: &impl AsFd, port: u32) -> io::Result<()> {
    ignore_senders(socket, &[port])
}

fn ignore_senders(socket: &impl AsFd, ports: &[u32]) -> io::Result<()> {
    const PORT_OFFSET: u32 = 12;
    let instruction =
        |code: u32, skip_if_not, value| SockFilter::new(code as u16, 0, skip_if_not, value);
    let load = libc::BPF_LD | libc::BPF_W | libc::BPF_ABS;
    let mut filter = vec![instruction(load, 0, PORT_OFFSET)];
    for port in ports {
        // The filter loads big-endian; the header is in host order.
        filter.extend([
            instruction(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 1, port.to_be()),
            instruction(libc::BPF_RET | libc::BPF_K, 0, 0),
        ]);
    }
    filter.push(instruction(libc::BPF_RET | libc::BPF_K, 0, u32::MAX));
    SockRef::from(socket).attach_filter(&filter)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::netlink::tests::notification;

    #[test]
    fn only_another_programs_change_of_our_table_counts_wherever_it_stands() {
        let (child, stranger, children) = (7, 8, Children::default());
        children.add(child);
        let change =
            |family, table, sender| notification(libc::NFT_MSG_NEWSETELEM, family, table, sender);
        let counts = |parts: &[&[u8]]| has_foreign_change(&parts.concat(), "ours", &children);
        let other_name = change(libc::NFPROTO_INET, "ours-too", stranger);
        let other_family = change(libc::NFPROTO_IPV4, "ours", stranger);
        let foreign = change(libc::NFPROTO_INET, "ours", stranger);
        let own = change(libc::NFPROTO_INET, "ours", child);
        assert!(!counts(&[&other_name, &other_family, &own]));
        assert!(counts(&[&other_name, &foreign, &other_family]));

        // Once its transaction has ended, the child's id may be anyone's.
        assert!(!counts(&[&notification(
            libc::NFT_MSG_NEWGEN,
            0,
            "",
            child
        )]));
        assert!(counts(&[&own]));
    }
}
