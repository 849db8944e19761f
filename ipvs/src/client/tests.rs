//! Needs no IPVS: any kernel refuses requests for a family that does not
//! exist, and a socket pair stands in where the answers must be scripted.

use std::{
    net::SocketAddr,
    os::unix::net::UnixDatagram,
    pin::pin,
    task::{Context, Waker},
};

use netlink_packet_core::NLMSG_ERROR;

use super::*;
use crate::{Protocol, RealServer, Scheduler, VirtualServer};

const NO_FAMILY: u16 = u16::MAX;

fn id() -> ServiceId {
    ServiceId::new(Protocol::Tcp, address())
}

fn address() -> SocketAddr {
    ([192, 0, 2, 1], 80).into()
}

fn status(sequence: u32, errno: i32) -> Vec<u8> {
    let kind = NLMSG_ERROR.to_ne_bytes();
    let words = [
        20u32.to_ne_bytes(),
        [kind[0], kind[1], 0, 0],
        sequence.to_ne_bytes(),
        [0; 4],
        (-errno).to_ne_bytes(),
    ];
    words.concat()
}

fn scripted() -> (Client, UnixDatagram) {
    let (ours, kernel) = UnixDatagram::pair().unwrap();
    (Client::new(Socket::new(ours.into()).unwrap()), kernel)
}

#[tokio::test]
async fn every_refusal_of_a_large_batch_arrives_in_order() {
    let mut client = Client::new(Socket::open().unwrap());
    client.family = NO_FAMILY;
    client.sequence = u32::MAX - 100;

    let refused = client
        .apply(&vec![Request::DeleteService(id()); 20_000])
        .await
        .unwrap();

    assert!(refused.iter().map(|(index, _)| *index).eq(0..20_000));
    assert!(
        refused
            .iter()
            .all(|(_, error)| matches!(error, Error::Unavailable))
    );
}

#[tokio::test]
async fn a_refusal_is_named_after_its_request() {
    let (mut client, kernel) = scripted();
    for (sequence, errno) in [(0, Errno::ENOENT), (2, Errno::ENOENT), (3, Errno::EEXIST)] {
        kernel.send(&status(sequence, errno as i32)).unwrap();
    }
    kernel.send(&status(4, 0)).unwrap();
    let add = Request::AddServer(id(), RealServer::nat(address(), 1));
    let requests = [
        Request::AddService(VirtualServer::new(id(), Scheduler::MH)),
        add,
        Request::DeleteServer(id(), address()),
        add,
        add,
    ];

    let refused = client.apply(&requests).await.unwrap();

    assert!(
        matches!(
            refused[..],
            [
                (0, Error::UnknownScheduler(Scheduler::MH)),
                (2, Error::NoSuchServer),
                (3, Error::AlreadyExists)
            ]
        ),
        "{refused:?}"
    );
}

#[tokio::test]
async fn late_replies_to_a_dropped_call_are_not_mistaken_for_the_next() {
    let (mut client, kernel) = scripted();
    let request = [Request::DeleteService(id())];
    let mut context = Context::from_waker(Waker::noop());
    assert!(pin!(client.apply(&request)).poll(&mut context).is_pending());

    let mut next = pin!(client.apply(&request));
    assert!(next.as_mut().poll(&mut context).is_pending());
    kernel.send(&status(0, Errno::ESRCH as i32)).unwrap();
    kernel.send(&status(1, 0)).unwrap();

    assert!(next.await.unwrap().is_empty());
}

#[tokio::test]
async fn a_missing_capability_fails_the_whole_call() {
    let (mut client, kernel) = scripted();
    kernel.send(&status(0, Errno::EPERM as i32)).unwrap();
    let result = client.apply(&[Request::DeleteService(id()); 2]).await;
    assert!(matches!(result, Err(Error::PermissionDenied)), "{result:?}");
}
