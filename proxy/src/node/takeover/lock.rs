//! One portway on a node.
//!
//! The lock is an NFLOG group that nothing logs to. Only a privileged process can bind one, it
//! belongs to the network namespace, so pods need no shared mount, and it ends with its process.
//! It adds nothing to the ruleset that a firewall might save and restore.

use std::{io, time::Duration};

use anyhow::Context;
use nix::libc;
use portway_nft::wire::Request;
use tracing::warn;

/// "pw".
const GROUP: u16 = 0x7077;
const RETRY: Duration = Duration::from_millis(100);

/// Held until dropped.
pub struct Lock {
    _socket: Option<netlink_sys::Socket>,
}

impl Lock {
    /// Waits for as long as another portway holds it.
    pub async fn acquire() -> anyhow::Result<Self> {
        let mut said = false;
        loop {
            if let Some(lock) = Self::try_acquire()? {
                return Ok(lock);
            }
            if !std::mem::replace(&mut said, true) {
                warn!("another portway runs on this node; waiting for it to stop");
            }
            tokio::time::sleep(RETRY).await;
        }
    }

    fn try_acquire() -> anyhow::Result<Option<Self>> {
        let bind = Request::new(libc::NFNL_SUBSYS_ULOG, libc::NFULNL_MSG_CONFIG, 0)
            .resource(GROUP)
            .bytes(
                libc::NFULA_CFG_CMD as u16,
                &[libc::NFULNL_CFG_CMD_BIND as u8],
            );
        match bind.send() {
            Ok(socket) => Ok(Some(Self {
                _socket: Some(socket),
            })),
            Err(error) if matches!(error.raw_os_error(), Some(libc::EPERM | libc::EBUSY)) => {
                // The kernel gives the same answer to a process without privileges.
                Request::nftables(libc::NFT_MSG_GETGEN, 0).send().context(
                    "cannot use nftables; run portway as root or with the capability NET_ADMIN",
                )?;
                Ok(None)
            }
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => {
                warn!(
                    "the kernel lacks nfnetlink_log, so nothing keeps a second portway off this node"
                );
                Ok(Some(Self { _socket: None }))
            }
            Err(error) => Err(error).context("cannot take the node's lock"),
        }
    }
}
