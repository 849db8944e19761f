//! Spares the kernel from announcing our own large writes.
//!
//! While anyone listens, it builds a message for every element, which takes a fifth of a write's
//! time. So the monitor stops listening for that long, and the ruleset's generation number tells
//! whether anyone else wrote meanwhile.

use std::sync::atomic::{AtomicBool, Ordering};

use netlink_sys::{AsyncSocket, TokioSocket};
use nix::libc::{NFNLGRP_NFTABLES, NFT_MSG_GETGEN};

use crate::{
    Error,
    netlink::{Connection, find},
};

pub(crate) const GROUP: u32 = NFNLGRP_NFTABLES as u32;
const GENERATION_ID: u16 = 1;

/// What a table shares with its monitor.
pub(crate) struct Subscription {
    pub socket: TokioSocket,
    /// Notifications may have been lost.
    pub missed: AtomicBool,
}

impl Subscription {
    /// Runs one transaction unannounced.
    pub fn muted(
        &self,
        connection: &mut Connection,
        write: impl FnOnce(&mut Connection) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let before = generation(connection)?;
        // A transaction is counted before it is announced, so one may still be at that.
        connection.await_writers()?;
        self.socket.socket_ref().drop_membership(GROUP)?;
        let written = write(connection);
        let rejoined = self.socket.socket_ref().add_membership(GROUP);
        let expected = before.wrapping_add(written.is_ok().into());
        if rejoined.is_err() || generation(connection).ok() != Some(expected) {
            self.missed.store(true, Ordering::Relaxed);
        }
        written
    }
}

fn generation(connection: &mut Connection) -> Result<u32, Error> {
    let answer = connection.get(NFT_MSG_GETGEN, "read the generation", |_| {})?;
    let number = find(&answer, GENERATION_ID).and_then(<[u8]>::first_chunk);
    Ok(number.map_or(0, |it| u32::from_be_bytes(*it)))
}
