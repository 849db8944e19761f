//! How often a server in trouble is asked, and what is logged meanwhile. Times are lower bounds,
//! which a slow machine cannot break.

use std::time::Instant;

use super::*;
use crate::cluster::mock::CapturedLog;

#[tokio::test]
async fn a_watch_that_ends_at_once_is_logged_backed_off_and_no_contact() {
    let log = CapturedLog::start();
    let (mut server, mut updates) = watching(Kind::Service, |_| {}).await;
    let first = serve(&mut server, &mut updates, "a").await;
    let (began, listed) = (Instant::now(), server.api.last_contact());
    drop(first);
    drop(server.expect(WATCH).await.open(200));
    server.expect(WATCH).await.open(200).event(
        "BOOKMARK",
        json!({"kind": "Service", "apiVersion": "v1", "metadata": {"resourceVersion": "9"}}),
    );
    drop(server.expect("resourceVersion=9").await.open(200));
    let _fifth = server.expect(WATCH).await;
    let least = Duration::from_millis(125 + 250 + 500 + 1000);
    assert!(began.elapsed() >= least, "{:?}", began.elapsed());
    assert_eq!(log.count("ended the watch at once"), 4);
    assert_eq!(server.api.last_contact(), listed);
}

#[tokio::test]
async fn retry_after_is_kept_to_in_a_header_and_in_a_watch() {
    let (mut server, mut updates) = watching(Kind::Service, |_| {}).await;
    let list = server.expect(CACHED_LIST).await;
    let told = Instant::now();
    list.ask_to_wait(429, 1);
    let stream = serve(&mut server, &mut updates, "a").await;
    assert!(told.elapsed() >= Duration::from_secs(1));

    let mut busy = status(504);
    busy["details"] = json!({"retryAfterSeconds": 2});
    let told = Instant::now();
    stream.event("ERROR", busy);
    drop(stream);
    server.expect(WATCH).await;
    assert!(told.elapsed() >= Duration::from_secs(2));
}

#[tokio::test]
async fn a_kind_that_stays_refused_is_asked_for_ever_less_often() {
    for code in [403, 404] {
        let (mut server, mut updates) = watching(Kind::ServiceImport, |_| {}).await;
        confirm_refusal(&mut server, code).await;
        let began = Instant::now();
        assert_eq!(updates.next().await, "replace []");
        if code == 404 {
            server.expect("customresourcedefinitions").await.fail(403);
        }
        for _ in 0..7 {
            refuse_imports(&mut server, code).await;
        }
        // Half of 20 ms, doubled six times, and all the waits before it.
        let least = Duration::from_millis(1270);
        assert!(began.elapsed() >= least, "{:?}", began.elapsed());
        if code == 404 {
            server.expect("customresourcedefinitions").await;
        }
    }
}

#[tokio::test]
async fn a_server_that_is_starting_is_not_blamed_on_rbac_or_listed_again() {
    let log = CapturedLog::start();
    let (mut server, mut updates) = watching(Kind::Service, |_| {}).await;
    drop(serve(&mut server, &mut updates, "a").await);
    server.expect(WATCH).await.fail(403);
    server.expect(WATCH).await.fail(403);
    let stream = server.expect(WATCH).await.open(200);
    stream.event("ADDED", object("b"));
    assert_eq!(updates.next().await, "apply b");
    assert_eq!((log.count("ERROR"), log.count("ClusterRole")), (0, 0));
}

#[tokio::test]
async fn a_refusal_that_comes_first_or_lasts_is_blamed_on_rbac() {
    let log = CapturedLog::start();
    let starting = |timeouts: &mut Timeouts| timeouts.starting = Duration::from_millis(100);
    let (mut server, mut updates) = watching(Kind::Service, starting).await;
    server.expect(CACHED_LIST).await.fail(403);
    let stream = serve(&mut server, &mut updates, "a").await;
    assert_eq!(log.count("forbids reading services"), 1);
    drop(stream);
    server.expect(WATCH).await.fail(403);
    server.expect(WATCH).await.fail(403);
    server.expect(LATER_LIST).await;
    assert_eq!(log.count("forbids reading services"), 2);
}
