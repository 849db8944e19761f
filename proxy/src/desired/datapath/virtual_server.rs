//! How a frontend is spelt as an IPVS virtual server.

use portway_ipvs::{self as ipvs, Flags, Persistence, ServiceId, VirtualServer};

use super::{AddrPort, ServerSpec};
use crate::model::{Algorithm, Protocol, Socket};

/// Marks a virtual server as ours. The kernel stores flag bits that it does not know, so the proof
/// is made with the server and outlasts our table and process. Another program's edit clears it.
pub const TAG: Flags = Flags::from_bits(1 << 30);

impl ServerSpec {
    /// `real_servers` are those that the kernel has now, and `missing` the schedulers that it lacks.
    pub fn virtual_server(
        &self,
        frontend: Socket,
        real_servers: &[(AddrPort, u32)],
        missing: &[Algorithm],
    ) -> VirtualServer {
        let mut algorithm = self.scheduler.algorithm;
        // `dh` sends one frontend's connections to one backend and cannot pass over a draining one.
        // `fo` does the first and can do the second.
        let is_draining = |(server, _): &(AddrPort, u32)| weight_in(&self.pool, *server).is_none();
        if algorithm == Algorithm::Dh && real_servers.iter().any(is_draining) {
            algorithm = Algorithm::Fo;
        }
        let mut choices = [algorithm, Algorithm::Wrr].into_iter();
        let algorithm = choices
            .find(|choice| !missing.contains(choice))
            .unwrap_or(Algorithm::Rr);
        let flag = |set: bool, flag| {
            if set && algorithm.hashes_source() {
                flag
            } else {
                Flags::NONE
            }
        };
        let id = service_id(frontend);
        VirtualServer {
            id,
            scheduler: algorithm.name().parse().unwrap_or(ipvs::Scheduler::RR),
            flags: TAG
                | flag(self.scheduler.fallback, Flags::HASH_FALLBACK)
                | flag(self.scheduler.hash_port, Flags::HASH_PORT),
            persistence: self
                .affinity
                .map(|timeout| Persistence::per_address(timeout, id.family())),
        }
    }
}

/// Looks a backend up in a sorted pool.
pub fn weight_in(servers: &[(AddrPort, u32)], target: AddrPort) -> Option<u32> {
    let index = servers
        .binary_search_by_key(&target, |(target, _)| *target)
        .ok()?;
    Some(servers[index].1)
}

const PROTOCOLS: [(Protocol, ipvs::Protocol); 3] = [
    (Protocol::Tcp, ipvs::Protocol::Tcp),
    (Protocol::Udp, ipvs::Protocol::Udp),
    (Protocol::Sctp, ipvs::Protocol::Sctp),
];

pub fn service_id(frontend: Socket) -> ServiceId {
    let protocol = PROTOCOLS
        .into_iter()
        .find(|(ours, _)| *ours == frontend.protocol);
    ServiceId::new(
        protocol.map_or(ipvs::Protocol::Tcp, |(_, theirs)| theirs),
        frontend.socket_addr(),
    )
}

/// `None` for a virtual server that matches by mark.
pub fn frontend_of(id: ServiceId) -> Option<Socket> {
    let ServiceId::Address { protocol, address } = id else {
        return None;
    };
    let (protocol, _) = PROTOCOLS
        .into_iter()
        .find(|(_, theirs)| *theirs == protocol)?;
    Some(Socket::new(address.ip(), address.port(), protocol))
}
