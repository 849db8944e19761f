use std::net::{IpAddr, SocketAddr};

use proptest::{collection::vec, prelude::*, sample::Index, test_runner::RngSeed};

use super::{
    decode::{self, Reply},
    encode::{self, Header},
};
use crate::*;

const HEADER: Header = Header {
    family: 33,
    flags: 0,
    sequence: 7,
};

fn address() -> impl Strategy<Value = SocketAddr> {
    any::<(IpAddr, u16)>().prop_map(SocketAddr::from)
}

fn id() -> impl Strategy<Value = ServiceId> {
    let protocol = prop_oneof![
        Just(Protocol::Tcp),
        Just(Protocol::Udp),
        Just(Protocol::Sctp)
    ];
    let family = prop_oneof![Just(Family::V4), Just(Family::V6)];
    prop_oneof![
        (protocol, address()).prop_map(|(protocol, address)| ServiceId::new(protocol, address)),
        (family, 1..u32::MAX).prop_map(|(family, mark)| ServiceId::Fwmark { family, mark }),
    ]
}

prop_compose! {
    fn service()(id in id(), name in "[a-z_]{1,15}", bits: u32, persistence: Option<(u32, u8)>) -> VirtualServer {
        VirtualServer {
            id,
            scheduler: name.parse().unwrap(),
            flags: Flags::from_bits(bits),
            persistence: persistence.map(|(timeout, bits)| Persistence { timeout, prefix_len: bits % (id.family().bits() + 1) }),
        }
    }
}

prop_compose! {
    fn server()(address in address(), numbers: [u32; 3], method in 0..4usize) -> RealServer {
        let [weight, upper_threshold, lower_threshold] = numbers;
        let methods = [Forwarding::Nat, Forwarding::Tunnel, Forwarding::DirectRoute, Forwarding::Other(1)];
        RealServer { address, weight, forwarding: methods[method], upper_threshold, lower_threshold }
    }
}

fn encoded(request: Request) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode::request(&mut bytes, HEADER, &request);
    bytes
}

fn attributes(mut message: &[u8]) -> &[u8] {
    match decode::reply(&mut message).unwrap() {
        (7, Reply::Data(attributes)) if message.is_empty() => attributes,
        other => panic!("not one whole message: {other:?}"),
    }
}

fn decode_as_everything(mut bytes: &[u8]) {
    let all = |bytes| {
        let _ = (
            decode::service(bytes),
            decode::server(bytes),
            decode::timeouts(bytes),
        );
        let _ = (decode::info(bytes), decode::family_id(bytes));
    };
    all(bytes);
    while let Ok((_, reply)) = decode::reply(&mut bytes) {
        if let Reply::Data(attributes) = reply {
            all(attributes);
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn services_round_trip(service in service()) {
        let entry = decode::service(attributes(&encoded(Request::AddService(service))))?;
        prop_assert_eq!(entry.map(|entry| entry.service), Some(service));
    }

    #[test]
    fn servers_round_trip(id in id(), server in server()) {
        let entry = decode::server(attributes(&encoded(Request::UpdateServer(id, server))))?;
        prop_assert_eq!(entry.server, server);
    }

    #[test]
    fn timeouts_round_trip(tcp: u32, tcp_fin: u32, udp: u32) {
        let (timeouts, mut bytes) = (Timeouts { tcp, tcp_fin, udp }, Vec::new());
        encode::message(&mut bytes, HEADER, 0, |writer| writer.timeouts(timeouts));
        prop_assert_eq!(decode::timeouts(attributes(&bytes))?, timeouts);
    }

    #[test]
    fn noise_never_panics(bytes in vec(prop_oneof![0..20u8, any::<u8>()], 0..200)) {
        decode_as_everything(&bytes);
    }

    #[test]
    fn damaged_messages_never_panic(service in service(), server in server(), damage in vec(any::<(Index, u8)>(), 1..4), cut: Index) {
        let mut bytes = encoded(Request::AddService(service));
        bytes.extend(encoded(Request::AddServer(service.id, server)));
        for (at, value) in damage {
            *at.get_mut(&mut bytes) = value;
        }
        decode_as_everything(&bytes);
        decode_as_everything(&bytes[..cut.index(bytes.len())]);
    }
}

#[test]
fn statistics_keep_all_64_bits() {
    let mut bytes = Vec::new();
    let id = ServiceId::Fwmark {
        family: Family::V4,
        mark: 1,
    };
    let plain = encoded(Request::AddService(VirtualServer::new(id, Scheduler::RR)));
    encode::message(&mut bytes, HEADER, 0, |writer| {
        writer.attribute(super::svc::STATS64, |writer| {
            writer.bytes(5, &(1u64 << 40).to_ne_bytes())
        });
    });
    let fields = [&attributes(&plain)[4..], attributes(&bytes)].concat();
    bytes.clear();
    encode::message(&mut bytes, HEADER, 0, |writer| {
        writer.bytes(super::top::SERVICE, &fields)
    });

    let stats = decode::service(attributes(&bytes)).unwrap().unwrap().stats;
    assert_eq!(
        stats,
        Stats {
            bytes_out: 1 << 40,
            ..Stats::default()
        }
    );
}
