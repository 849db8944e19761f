//! Follows the host names in `backends` by their time to live.

mod search;
#[cfg(test)]
mod tests;

use std::{collections::HashMap, net::IpAddr, sync::Arc, time::Duration};

use hickory_proto::rr;
use tokio::sync::mpsc::UnboundedSender;
use tracing::{Instrument, debug_span};

use self::search::{Found, Unanswered};
use crate::{
    model::{Family, Name, Resolution},
    support::{
        Backoff,
        descriptors::{Budget, Share},
        supervisor::Essential,
    },
};

const MIN_TTL: Duration = Duration::from_secs(1);
const MAX_TTL: Duration = Duration::from_secs(300);
/// The longest pause after a failure, and how often a name from the hosts file is read again.
const RECHECK: Duration = Duration::from_secs(30);

/// Takes a name with what was known of it, and what is known now.
type OnChange = Arc<dyn Fn(&Name, &Resolution, &Resolution) + Send + Sync>;

pub struct Resolver {
    on_change: OnChange,
    in_flight: Arc<Budget>,
    tasks: HashMap<Name, Essential>,
}

impl Resolver {
    /// Each change of a name's addresses is sent, sorted and never empty.
    pub fn new(results: UnboundedSender<(Name, Vec<IpAddr>)>) -> Self {
        Self::with(Arc::new(move |name, before, now| {
            if now.addresses != before.addresses && !now.addresses.is_empty() {
                let _ = results.send((name.clone(), now.addresses.clone()));
            }
        }))
    }

    /// Failures are sent too.
    pub(crate) fn reporting(results: UnboundedSender<(Name, Resolution)>) -> Self {
        Self::with(Arc::new(move |name, _, now| {
            let _ = results.send((name.clone(), now.clone()));
        }))
    }

    fn with(on_change: OnChange) -> Self {
        Self {
            on_change,
            in_flight: Arc::new(Budget::new(Share::LOOK_UPS)),
            tasks: HashMap::new(),
        }
    }

    /// Needs a Tokio runtime.
    pub fn start(&mut self, name: Name) {
        self.tasks.entry(name).or_insert_with_key(|name| {
            let task = follow(name.clone(), self.on_change.clone(), self.in_flight.clone());
            let span = debug_span!(parent: None, "lookup", "{name}");
            Essential::spawn("the look-up of a host name", task.instrument(span))
        });
    }

    /// A result that is already on its way may still arrive.
    pub fn stop(&mut self, name: &Name) {
        self.tasks.remove(name);
    }
}

async fn follow(name: Name, on_change: OnChange, in_flight: Arc<Budget>) {
    let (mut followed, mut backoff) = (FollowedName::default(), Backoff::new(MIN_TTL, RECHECK));
    loop {
        let place = in_flight.take("other names wait their turn").await;
        let found = Box::pin(search::look_up(&name, followed.full_name.as_ref())).await;
        drop(place);
        let before = followed.resolution.clone();
        let (ttl, error) = followed.learn(found);
        let now = &followed.resolution;
        if *now != before {
            let addresses = &now.addresses;
            match &error {
                None => tracing::info!(%name, ?addresses, "resolved a backend's name"),
                Some(error) => {
                    tracing::warn!(%name, error, using = ?addresses, "cannot resolve a backend's name");
                }
            }
            on_change(&name, &before, now);
        }
        let pause = if error.is_some() {
            ttl.min(backoff.advance())
        } else {
            backoff.reset();
            ttl
        };
        tokio::time::sleep(pause.mul_f64(1.0 + 0.1 * fastrand::f64())).await;
    }
}

#[derive(Default)]
struct FollowedName {
    resolution: Resolution,
    /// With the search domain that the addresses came from.
    full_name: Option<rr::Name>,
}

impl FollowedName {
    /// Returns how long the result holds, and what went wrong.
    fn learn(&mut self, found: Result<Found, Unanswered>) -> (Duration, Option<String>) {
        let found = match found {
            Ok(found) => found,
            Err(Unanswered { failure, detail }) => {
                self.resolution.failures = Family::ALL.map(|family| (family, failure)).into();
                return (MAX_TTL, Some(detail));
            }
        };
        // Addresses from another search domain are another host's.
        let is_same = self.full_name.replace(found.name.clone()) == Some(found.name);
        let (mut next, mut error) = (Resolution::default(), None);
        for (family, reply) in Family::ALL.into_iter().zip(found.families) {
            let addresses = reply.map(Some).unwrap_or_else(|unanswered| {
                next.failures.push((family, unanswered.failure));
                error = Some(unanswered.detail);
                let kept = self.resolution.of(family);
                kept.map(|kept| if is_same { kept } else { Vec::new() })
            });
            next.known.extend(addresses.is_some().then_some(family));
            next.addresses.extend(addresses.into_iter().flatten());
        }
        next.addresses.sort_unstable();
        next.addresses.dedup();
        self.resolution = next;
        (found.ttl.clamp(MIN_TTL, MAX_TTL), error)
    }
}
