//! A non-blocking netlink socket. The kernel handles a request inside the
//! `send` call, so its answer is normally queued by the time we look.

use std::{
    io,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    time::Duration,
};

use nix::{
    errno::Errno,
    sys::socket::{self, MsgFlags, sockopt},
};
use tokio::io::{Interest, unix::AsyncFd};

use crate::Error;

const TIMEOUT: Duration = Duration::from_secs(10);
/// The kernel makes a dump's datagrams as large as our reads, up to this size.
const DATAGRAM_SIZE: usize = 32 * 1024;
/// What one queued refusal may cost the receive buffer, with room to spare.
const REFUSAL_COST: usize = 2048;
/// Longer batches save nothing, and keep the thread in the kernel for longer.
const MAX_BATCH: usize = 256;

pub(super) struct Socket {
    fd: OwnedFd,
    datagram: Box<[u8]>,
    /// How many requests may all fail without overflowing the receive buffer.
    pub batch_len: usize,
}

impl Socket {
    pub fn open() -> io::Result<Self> {
        let socket = netlink_sys::Socket::new(netlink_sys::protocols::NETLINK_GENERIC)?;
        // Once connected, only the kernel can write to us.
        socket.connect(&netlink_sys::SocketAddr::new(0, 0))?;
        socket.set_cap_ack(true)?;
        Self::new(socket.as_fd().try_clone_to_owned()?)
    }

    pub fn new(fd: OwnedFd) -> io::Result<Self> {
        socket::setsockopt(&fd, sockopt::RcvBuf, &(MAX_BATCH * REFUSAL_COST))?;
        let granted = socket::getsockopt(&fd, sockopt::RcvBuf)?;
        Ok(Self {
            fd,
            datagram: vec![0; DATAGRAM_SIZE].into(),
            batch_len: (granted / REFUSAL_COST).clamp(1, MAX_BATCH),
        })
    }

    pub fn send(&self, messages: &[u8]) -> io::Result<()> {
        socket::send(self.fd.as_raw_fd(), messages, MsgFlags::MSG_DONTWAIT)?;
        Ok(())
    }

    pub async fn receive(&mut self) -> Result<&[u8], Error> {
        let Self { fd, datagram, .. } = self;
        let length = match read(fd, datagram) {
            Err(Errno::EAGAIN) => {
                // Only now: while registered, every reply wakes the thread that polls the runtime.
                #[allow(unsafe_code)]
                // SAFETY: a borrowed descriptor stays open and keeps its number while it is held.
                let watched = unsafe {
                    AsyncFd::register_with_interest(OwnedFd::as_fd(fd), Interest::READABLE)
                }
                .map_err(io::Error::from)?;
                let next = watched.async_io(Interest::READABLE, |_| Ok(read(fd, datagram)?));
                tokio::time::timeout(TIMEOUT, next)
                    .await
                    .map_err(|_| Error::Timeout)??
            }
            result => result.map_err(io::Error::from)?,
        };
        datagram
            .get(..length)
            .ok_or(Error::Malformed("datagram length"))
    }

    /// Discards what is queued. That also runs an abandoned dump to its end,
    /// without which the kernel would refuse the next one.
    pub fn drain(&mut self) -> io::Result<()> {
        loop {
            match read(&self.fd, &mut self.datagram) {
                Ok(_) | Err(Errno::ENOBUFS) => {}
                Err(Errno::EAGAIN) => return Ok(()),
                Err(errno) => return Err(errno.into()),
            }
        }
    }
}

/// Returns the datagram's real length, even if it did not fit.
fn read(fd: &OwnedFd, buffer: &mut [u8]) -> nix::Result<usize> {
    socket::recv(
        fd.as_raw_fd(),
        buffer,
        MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_TRUNC,
    )
}
