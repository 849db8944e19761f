use std::io;

use nix::errno::Errno;

use crate::Scheduler;

/// Why a call, or one request of a batch, failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The kernel has no IPVS, or its module is not loaded.
    #[error("the kernel has no IPVS: run `modprobe ip_vs`, or use a kernel with CONFIG_IP_VS")]
    Unavailable,
    /// The kernel cannot find the scheduler or load its module.
    #[error("the kernel has no IPVS scheduler \"{0}\" (module ip_vs_{0})")]
    UnknownScheduler(Scheduler),
    /// The process lacks `CAP_NET_ADMIN` in the initial user namespace.
    #[error("IPVS needs the CAP_NET_ADMIN capability")]
    PermissionDenied,
    /// The virtual or real server to add is there already.
    #[error("it already exists")]
    AlreadyExists,
    /// The virtual server does not exist.
    #[error("no such virtual server")]
    NoSuchService,
    /// The virtual server has no such real server.
    #[error("no such real server")]
    NoSuchServer,
    /// IPv6 is disabled, or IPVS was built without it.
    #[error("the kernel's IPVS has no IPv6 (disabled, or built without CONFIG_IP_VS_IPV6)")]
    UnsupportedFamily,
    /// A value is out of range, or the real server's address is not usable.
    #[error("the kernel refused an address, weight, threshold, prefix length or timeout")]
    InvalidValue,
    /// The kernel did not answer in time.
    #[error("no answer from the kernel's IPVS")]
    Timeout,
    /// The kernel's answer could not be decoded.
    #[error("malformed IPVS reply: bad {0}")]
    Malformed(&'static str),
    /// Any other failure of the socket or the kernel.
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Error {
    /// Names an errno that means the same for every command.
    pub(crate) fn from_errno(errno: Errno) -> Self {
        match errno {
            // Generic netlink's answer for a family it does not know.
            Errno::ENOENT => Self::Unavailable,
            Errno::EPERM => Self::PermissionDenied,
            Errno::EEXIST => Self::AlreadyExists,
            Errno::ESRCH => Self::NoSuchService,
            Errno::EAFNOSUPPORT => Self::UnsupportedFamily,
            Errno::EINVAL | Errno::ERANGE => Self::InvalidValue,
            other => Self::Io(other.into()),
        }
    }
}
