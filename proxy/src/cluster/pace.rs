//! Keeps every user of the client from hurrying a server that is in trouble.

use std::{
    collections::HashMap,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use bytes::Bytes;
use futures::{Stream, StreamExt, stream};
use http::{Response, StatusCode, Uri, header::RETRY_AFTER};
use http_body_util::BodyExt;
use kube::client::Body;
use tokio::time::Instant;
use tower::BoxError;

/// A watch that ends sooner has failed, as in client-go.
pub const SHORTEST_WATCH: Duration = Duration::from_secs(1);
/// One wrong header must not leave a node deaf for a day.
const LONGEST_HOLD: Duration = Duration::from_secs(300);

/// Until when the server has asked not to be asked, by resource. A flood of Events that it turns
/// away thus delays no watch and no Lease.
#[derive(Default)]
pub struct Holds(Mutex<HashMap<String, Instant>>);

impl Holds {
    /// Adds up to half again, since every node is told the same.
    pub fn hold(&self, resource: &str, seconds: u64) {
        let asked = Duration::from_secs(seconds).min(LONGEST_HOLD);
        let until = Instant::now() + asked.mul_f64(1.0 + fastrand::f64() / 2.0);
        let mut holds = self.lock();
        let held = holds.entry(resource.to_owned()).or_insert(until);
        *held = until.max(*held);
    }

    pub async fn wait(&self, resource: &str) {
        let until = self.lock().get(resource).copied();
        if let Some(until) = until.filter(|until| *until > Instant::now()) {
            tokio::time::sleep_until(until).await;
        }
    }

    pub(super) fn note(&self, resource: &str, response: &Response<Body>) {
        let status = response.status();
        let header = response.headers().get(RETRY_AFTER);
        if (status == StatusCode::TOO_MANY_REQUESTS || status.is_server_error())
            && let Some(seconds) = header.and_then(|value| value.to_str().ok()?.parse().ok())
        {
            self.hold(resource, seconds);
        }
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<String, Instant>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The plural that a request is about; empty for one such as `/version`.
pub(super) fn resource(uri: &Uri) -> &str {
    let segments: Vec<_> = uri.path().split('/').collect();
    match segments[..] {
        ["", "api", _, ref rest @ ..] | ["", "apis", _, _, ref rest @ ..] => match *rest {
            ["namespaces", _, plural, ..] | [plural, ..] => plural,
            [] => "",
        },
        _ => "",
    }
}

pub(super) fn is_watch(uri: &Uri) -> bool {
    let query = uri.query().unwrap_or_default();
    query.split('&').any(|pair| pair == "watch=true")
}

/// Makes an error of an early end. A watch that ends is opened again at once and in silence, but
/// one that fails is logged and waits.
pub(super) fn fail_if_short(watch: Body) -> impl Stream<Item = Result<Bytes, BoxError>> {
    let opened = Instant::now();
    stream::unfold(Some(watch.into_data_stream()), move |data| async move {
        let mut data = data?;
        let end = match data.next().await {
            Some(Ok(bytes)) => return Some((Ok(bytes), Some(data))),
            _ if opened.elapsed() < SHORTEST_WATCH => "the server ended the watch at once".into(),
            Some(Err(error)) => error.into(),
            None => return None,
        };
        Some((Err(end), None))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hold_is_for_one_resource_with_jitter_and_a_limit() {
        for (path, expected) in [
            ("/api/v1/services?watch=true", "services"),
            ("/api/v1/namespaces/shop/events", "events"),
            (
                "/apis/coordination.k8s.io/v1/namespaces/a/leases/b",
                "leases",
            ),
            ("/version", ""),
        ] {
            assert_eq!(resource(&Uri::from_static(path)), expected);
        }
        let (holds, before) = (Holds::default(), Instant::now());
        holds.hold("events", u64::MAX);
        holds.hold("events", 0);
        let until = holds.lock()["events"];
        assert!((before + LONGEST_HOLD..=Instant::now() + LONGEST_HOLD * 3 / 2).contains(&until));
        assert_eq!(holds.lock().len(), 1);
    }
}
