//! Look-ups against a server on loopback, with the search list `a.test b.test`.

use std::sync::Mutex;

use hickory_proto::{
    op::{Message, ResponseCode},
    rr::{RData, Record},
};
use hickory_resolver::config::{NameServerConfig, ResolverConfig, ResolverOpts};
use tokio::net::UdpSocket;

use super::*;

/// A zone is lines of a name, a type, and `fail`, `drop` or a TTL with addresses.
fn reply(zone: &str, query: Message) -> Option<Message> {
    let (name, kind) = (query.queries[0].name.clone(), query.queries[0].query_type);
    let mut reply = query.into_response();
    let start = format!("{name} {kind} ");
    let mut lines = zone.split(';').map(str::trim);
    match lines.find_map(|line| line.strip_prefix(&start)) {
        None => {}
        Some("drop") => return None,
        Some("fail") => reply.metadata.response_code = ResponseCode::ServFail,
        Some(records) => {
            let (ttl, addresses) = records.split_once(' ').unwrap();
            for address in addresses.split(' ') {
                let data = RData::from(address.parse::<IpAddr>().unwrap());
                reply.add_answer(Record::from_rdata(name.clone(), ttl.parse().unwrap(), data));
            }
        }
    }
    Some(reply)
}

/// Follows a name through one zone after another. Each step gives, for IPv4 and IPv6, the
/// addresses or `?`, and any failure. Returns the last TTL.
async fn follows(name: &str, steps: &[(&'static str, &str)]) -> Duration {
    let socket = UdpSocket::bind("127.0.0.1:0").await.unwrap();
    let address = socket.local_addr().unwrap();
    let zone = Arc::new(Mutex::new(""));
    let served = zone.clone();
    tokio::spawn(async move {
        let mut buffer = [0; 512];
        while let Ok((length, peer)) = socket.recv_from(&mut buffer).await {
            let zone = *served.lock().unwrap();
            if let Some(reply) = reply(zone, Message::from_vec(&buffer[..length]).unwrap()) {
                let reply = reply.to_vec().unwrap();
                socket.send_to(&reply, peer).await.unwrap();
            }
        }
    });
    let mut server = NameServerConfig::udp(address.ip());
    server.connections[0].port = address.port();
    let domains = ["a.test", "b.test"].map(|domain| domain.parse().unwrap());
    let config = ResolverConfig::from_parts(None, domains.into(), vec![server]);
    let mut options = ResolverOpts::default();
    // So many that a test which waits for them all fails.
    (options.timeout, options.attempts) = (Duration::from_secs(2), 100);

    let (name, mut followed, mut ttl) = (name.parse().unwrap(), FollowedName::default(), MIN_TTL);
    for (records, expected) in steps {
        *zone.lock().unwrap() = records;
        let last = followed.full_name.as_ref();
        let found = search::ask(config.clone(), options.clone(), &name, last);
        let found = tokio::time::timeout(Duration::from_secs(30), found).await;
        ttl = followed.learn(found.unwrap()).0;
        let describe = |family| {
            let addresses = followed.resolution.of(family);
            let addresses = addresses.map_or("?".into(), |addresses| format!("{addresses:?}"));
            let failure = followed.resolution.failure(family);
            addresses + &failure.map_or(String::new(), |failure| format!("!{failure:?}"))
        };
        assert_eq!(Family::ALL.map(describe).join(" "), *expected, "{records}");
    }
    ttl
}

#[tokio::test]
async fn both_families_are_asked_for_and_the_ttl_is_bounded() {
    let zone = "db.test. A 900 192.0.2.9 192.0.2.1; db.test. AAAA 100 2001:db8::1";
    let ttl = follows("db.test", &[(zone, "[192.0.2.1, 192.0.2.9] [2001:db8::1]")]).await;
    assert!((50..=100).contains(&ttl.as_secs()), "{ttl:?}");
    for (zone, ttl) in [
        ("db.test. A 0 192.0.2.1", MIN_TTL),
        ("db.test. A 86400 192.0.2.1", MAX_TTL),
    ] {
        assert_eq!(follows("db.test", &[(zone, "[192.0.2.1] []")]).await, ttl);
    }
}

#[tokio::test]
async fn a_failing_family_keeps_its_addresses_and_holds_up_no_other() {
    let steps = [
        ("db.test. A fail; db.test. AAAA 1 ::a", "?!Server [::a]"),
        (
            "db.test. A 1 192.0.2.1; db.test. AAAA drop",
            "[192.0.2.1] [::a]!Server",
        ),
        (
            "db.test. A fail; db.test. AAAA 1 ::b",
            "[192.0.2.1]!Server [::b]",
        ),
        (
            "db.test. A 1 192.0.2.2; db.test. AAAA fail",
            "[192.0.2.2] [::b]!Server",
        ),
        ("db.test. A 1 192.0.2.2", "[192.0.2.2] []"),
        ("", "[192.0.2.2]!NoAddress []!NoAddress"),
    ];
    follows("db.test", &steps).await;
}

#[tokio::test]
async fn both_families_come_from_one_search_domain() {
    let steps = [
        (
            "db.a.test. A 1 192.0.2.1; db.b.test. AAAA 1 ::b",
            "[192.0.2.1] []",
        ),
        (
            "db.b.test. A fail; db.b.test. AAAA 1 ::b",
            "[]!Server [::b]",
        ),
    ];
    follows("db", &steps).await;
}

#[tokio::test]
async fn a_failing_domain_is_passed_over_unless_the_name_was_found_there() {
    let failing = "db.a.test. A fail; db.b.test. A 1 192.0.2.2";
    let steps = [
        ("db.a.test. A fail", "?!Server ?!Server"),
        (failing, "[192.0.2.2] []"),
        ("db.a.test. A 1 192.0.2.1", "[192.0.2.1] []"),
        (failing, "[192.0.2.1]!Server []!Server"),
    ];
    follows("db", &steps).await;
}

#[tokio::test]
async fn the_dots_in_a_name_decide_where_it_is_looked_for_first() {
    let zone = "db. A 1 192.0.2.1; db.b.test. A 1 192.0.2.2;
        db.x. A 1 192.0.2.3; db.x.a.test. A 1 192.0.2.4; only.a.test. A 1 192.0.2.5";
    for (name, expected) in [
        ("db", "[192.0.2.2] []"),
        ("db.", "[192.0.2.1] []"),
        ("db.x", "[192.0.2.3] []"),
        ("only.", "?!NoAddress ?!NoAddress"),
    ] {
        follows(name, &[(zone, expected)]).await;
    }
}
