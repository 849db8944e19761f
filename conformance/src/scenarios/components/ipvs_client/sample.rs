//! Virtual servers of every kind that the client can describe.

use anyhow::Result;
use portway_ipvs::{
    Family, Flags, Forwarding, Persistence, Protocol as Transport, RealServer, Scheduler,
    ServiceId, VirtualServer,
};

/// What [`table`] describes, as `ipvsadm --save` prints it.
pub const SAVED: &str = "\
-A -t 192.0.2.1:80 -s wrr
-a -t 192.0.2.1:80 -r 10.0.0.1:8080 -m -w 3
-a -t 192.0.2.1:80 -r 10.0.0.1:9090 -m -w 0
-A -u 192.0.2.1:53 -s mh -p 600 -M 255.255.240.0 -b mh-fallback,mh-port
-a -u 192.0.2.1:53 -r 10.0.0.2:53 -g -w 1
-A -u [2001:db8::1]:53 -s rr -o
-A --sctp-service [2001:db8::1]:99 -s lc -p 5 -M 64
-a --sctp-service [2001:db8::1]:99 -r [fd00::1]:98 -m -w 65535
-A -f 7 -6 -s sh -b sh-port
-a -f 7 -6 -r 10.0.0.3:0 -i -w 2 --tun-type ipip
";

pub type Table = Vec<(VirtualServer, Vec<RealServer>)>;

pub fn table() -> Result<Table> {
    let service = |protocol, address: &str, scheduler| {
        anyhow::Ok(VirtualServer::new(
            ServiceId::new(protocol, address.parse()?),
            scheduler,
        ))
    };
    let server = |address: &str, weight, forwarding| {
        anyhow::Ok(RealServer {
            forwarding,
            ..RealServer::nat(address.parse()?, weight)
        })
    };
    let web = service(Transport::Tcp, "192.0.2.1:80", Scheduler::WRR)?;
    let mut dns = service(Transport::Udp, "192.0.2.1:53", Scheduler::MH)?;
    dns.flags = Flags::HASH_FALLBACK | Flags::HASH_PORT;
    dns.persistence = Some(Persistence {
        timeout: 600,
        prefix_len: 20,
    });
    let mut dns6 = service(Transport::Udp, "[2001:db8::1]:53", Scheduler::RR)?;
    dns6.flags = Flags::ONE_PACKET;
    let mut sctp = service(Transport::Sctp, "[2001:db8::1]:99", Scheduler::LC)?;
    sctp.persistence = Some(Persistence {
        timeout: 5,
        prefix_len: 64,
    });
    let mut marked = VirtualServer::new(
        ServiceId::Fwmark {
            family: Family::V6,
            mark: 7,
        },
        Scheduler::SH,
    );
    marked.flags = Flags::HASH_PORT;
    Ok(vec![
        (
            web,
            vec![
                server("10.0.0.1:8080", 3, Forwarding::Nat)?,
                server("10.0.0.1:9090", 0, Forwarding::Nat)?,
            ],
        ),
        (
            dns,
            vec![server("10.0.0.2:53", 1, Forwarding::DirectRoute)?],
        ),
        (dns6, vec![]),
        (sctp, vec![server("[fd00::1]:98", 65535, Forwarding::Nat)?]),
        (marked, vec![server("10.0.0.3:0", 2, Forwarding::Tunnel)?]),
    ])
}
