use std::{fmt, net::SocketAddr};

use nix::errno::Errno;

use crate::{Error, RealServer, ServiceId, VirtualServer};

/// One change to the IPVS table, for [`Client::apply`](crate::Client::apply).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    /// Creates a virtual server.
    AddService(VirtualServer),
    /// Replaces a virtual server's settings, keeping its real servers and connections.
    UpdateService(VirtualServer),
    /// Removes a virtual server with all its real servers.
    DeleteService(ServiceId),
    /// Adds a real server to a virtual server.
    AddServer(ServiceId, RealServer),
    /// Replaces the settings of the real server with this address.
    UpdateServer(ServiceId, RealServer),
    /// Removes a real server from a virtual server.
    DeleteServer(ServiceId, SocketAddr),
}

impl Request {
    /// The virtual server that this request concerns.
    pub fn service(&self) -> ServiceId {
        match *self {
            Self::AddService(service) | Self::UpdateService(service) => service.id,
            Self::DeleteService(id)
            | Self::AddServer(id, _)
            | Self::UpdateServer(id, _)
            | Self::DeleteServer(id, _) => id,
        }
    }

    /// Names the kernel's refusal. What `ENOENT` means depends on the request.
    pub(crate) fn error(&self, errno: Errno) -> Error {
        match (self, errno) {
            (Self::AddService(service) | Self::UpdateService(service), Errno::ENOENT) => {
                Error::UnknownScheduler(service.scheduler)
            }
            (Self::UpdateServer(..) | Self::DeleteServer(..), Errno::ENOENT) => Error::NoSuchServer,
            _ => Error::from_errno(errno),
        }
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let id = self.service();
        match self {
            Self::AddService(_) => write!(f, "add {id}"),
            Self::UpdateService(_) => write!(f, "update {id}"),
            Self::DeleteService(_) => write!(f, "delete {id}"),
            Self::AddServer(_, server) => write!(f, "add {} to {id}", server.address),
            Self::UpdateServer(_, server) => write!(f, "update {} of {id}", server.address),
            Self::DeleteServer(_, address) => write!(f, "delete {address} from {id}"),
        }
    }
}
