//! What can go wrong.

use std::{io, time::Duration};

use nix::errno::Errno;

/// Why the table could not be read or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The process lacks `CAP_NET_ADMIN`.
    #[error("nftables needs CAP_NET_ADMIN; run as root or grant that capability")]
    PermissionDenied,
    /// `nft` could not be started.
    #[error("cannot run nft: {0}; install nftables 1.0.6 or later")]
    Spawn(io::Error),
    /// `nft` ran too long and was killed.
    #[error("nft did not finish within {0:?} and was killed")]
    Timeout(Duration),
    /// `nft` died of this signal.
    #[error("nft was ended by signal {0}")]
    Crashed(i32),
    /// `nft` is still at work on an earlier change.
    #[error("nft is slow to finish; what needs a new chain or set waits for it")]
    Busy,
    /// `nft` refused the change; this is its error text.
    #[error("nft failed: {0}")]
    Rejected(String),
    /// The kernel refused a request, and with it the whole transaction.
    #[error("cannot {request}: {errno}")]
    Kernel {
        /// What was asked.
        request: String,
        /// The kernel's answer.
        errno: Errno,
    },
    /// The netlink socket failed.
    #[error("nftables netlink socket: {0}")]
    Socket(#[from] io::Error),
}

impl Error {
    pub(crate) fn kernel(request: impl Into<String>, errno: Errno) -> Self {
        match errno {
            Errno::EPERM => Self::PermissionDenied,
            _ => Self::Kernel {
                request: request.into(),
                errno,
            },
        }
    }

    /// Whether the table, set or element was not there.
    pub fn is_not_found(&self) -> bool {
        matches!(
            self,
            Self::Kernel {
                errno: Errno::ENOENT,
                ..
            }
        )
    }
}
