//! Notices when someone else changes the table.

use std::{
    io,
    os::fd::AsFd,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use netlink_sys::{AsyncSocket, AsyncSocketExt, TokioSocket, protocols::NETLINK_NETFILTER};
use nix::libc;
use socket2::{SockFilter, SockRef};

use crate::{
    mute::{GROUP, Subscription},
    netlink::{READ_SIZE, concerns, messages},
};

/// The end of a transaction.
const NEW_GENERATION: u16 = (libc::NFNL_SUBSYS_NFTABLES << 8 | libc::NFT_MSG_NEWGEN) as u16;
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
    pub(crate) subscription: Arc<Subscription>,
}

impl Monitor {
    pub(crate) fn open(table: &str, own_port: u32, children: Children) -> io::Result<Self> {
        let mut socket = TokioSocket::new(NETLINK_NETFILTER)?;
        socket.socket_mut().bind_auto()?;
        ignore_sender(socket.socket_ref(), own_port)?;
        socket.socket_ref().add_membership(GROUP)?;
        let subscription = Arc::new(Subscription {
            socket,
            missed: AtomicBool::new(false),
        });
        Ok(Self {
            table: table.into(),
            buffer: Vec::with_capacity(READ_SIZE),
            children,
            subscription,
        })
    }

    /// Waits until the table may have changed: it did, or notifications were lost. Safe to cancel.
    ///
    /// A call that is already waiting does not learn what a large [`commit`](crate::Table::commit)
    /// made it miss; the next does.
    pub async fn changed(&mut self) -> io::Result<()> {
        while !self.subscription.missed.load(Ordering::Relaxed) {
            self.buffer.clear();
            let received = self.subscription.socket.recv(&mut self.buffer).await;
            if self.is_news(received)? {
                break;
            }
        }
        self.drain().map(drop)
    }

    /// Discards the notifications so far, and returns whether the table may have changed.
    pub fn drain(&mut self) -> io::Result<bool> {
        let mut changed = self.subscription.missed.swap(false, Ordering::Relaxed);
        loop {
            self.buffer.clear();
            match self
                .subscription
                .socket
                .socket_ref()
                .recv(&mut self.buffer, 0)
            {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(changed),
                received => changed |= self.is_news(received.map(drop))?,
            }
        }
    }

    fn is_news(&self, received: io::Result<()>) -> io::Result<bool> {
        match received {
            Ok(()) => Ok(messages(&self.buffer).fold(false, |news, message| {
                let sender = message.port_number();
                if message.message_type() == NEW_GENERATION {
                    self.children.remove(sender);
                }
                news || (concerns(&message, &self.table) && !self.children.contains(sender))
            })),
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
