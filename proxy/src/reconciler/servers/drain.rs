//! Removes real servers at weight 0, and retired virtual servers, once their connections are done.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use portway_ipvs::{Error, Request, ServerEntry};

use super::{Servers, service_id, weight_in};
use crate::{
    kernel::Kernel,
    model::Socket,
    reconciler::{
        desired::Target,
        report::{Report, Scope},
    },
};

/// Long enough for a connection that was being set up to show as open.
const FIRST_CHECK: Duration = Duration::from_secs(1);
const SLOWEST_CHECK: Duration = Duration::from_secs(8);
/// So that a mass deletion does not hold up other changes.
const CHECKS_AT_ONCE: usize = 256;

pub(super) struct Drain {
    check: Instant,
    interval: Duration,
    /// For backends that are no longer listed. One that is listed keeps its connections.
    deadlines: BTreeMap<Target, Instant>,
    /// For the virtual server itself, once it is retired.
    retirement: Option<Instant>,
}

impl Drain {
    fn schedule(&mut self, now: Instant) {
        let deadlines = self.deadlines.values().chain(&self.retirement);
        let soonest = deadlines.fold(now + self.interval, |soonest, it| soonest.min(*it));
        self.check = soonest.max(now + FIRST_CHECK);
    }
}

impl Servers {
    pub(super) fn begin_draining(&mut self, front: Socket, deadline: Instant) {
        let earlier = self.draining.remove(&front);
        let Some(actual) = self.actual.get(&front) else {
            return;
        };
        let spec = self.wanted.get(&front);
        let unchosen: Vec<_> = (actual.servers.iter().map(|(target, _)| *target))
            .filter(|target| spec.is_some_and(|spec| weight_in(&spec.pool, *target).is_none()))
            .collect();
        if spec.is_some() && unchosen.is_empty() {
            return;
        }
        let deadline_of = |target| {
            earlier
                .as_ref()
                .and_then(|it| it.deadlines.get(&target).copied())
        };
        let mut drain = Drain {
            check: deadline,
            interval: FIRST_CHECK,
            deadlines: (unchosen.into_iter())
                .filter(|target| spec.is_some_and(|spec| !spec.listed.contains(*target)))
                .map(|target| (target, deadline_of(target).unwrap_or(deadline)))
                .collect(),
            retirement: spec.is_none().then(|| {
                earlier
                    .as_ref()
                    .and_then(|it| it.retirement)
                    .unwrap_or(deadline)
            }),
        };
        drain.schedule(Instant::now());
        if let Some(earlier) =
            earlier.filter(|it| it.retirement.is_some() == drain.retirement.is_some())
        {
            // A front that changes all the time must still be checked.
            drain.check = drain.check.min(earlier.check);
        }
        self.draining.insert(front, drain);
    }

    /// Ends a retired front's connections at the next check.
    pub fn cut_short(&mut self, front: Socket, now: Instant) {
        if let Some(drain) = self
            .draining
            .get_mut(&front)
            .filter(|it| it.retirement.is_some())
        {
            (drain.check, drain.retirement) = (now, Some(now));
        }
    }

    pub async fn reap(&mut self, kernel: &mut impl Kernel, now: Instant, report: &mut Report) {
        let due: Vec<_> = (self.draining.iter())
            .filter(|(front, drain)| drain.check <= now && !self.pending.contains(front))
            .map(|(front, _)| *front)
            .take(CHECKS_AT_ONCE)
            .collect();
        let mut requests = Vec::new();
        for front in due {
            match kernel.real_servers(service_id(front)).await {
                Ok(servers) => {
                    let finished = self.finished(front, &servers, now);
                    if !finished.is_empty() {
                        // To be planned anew, without what has gone.
                        self.pending.insert(front);
                    }
                    requests.extend(finished);
                }
                Err(Error::NoSuchService) => {
                    self.actual.remove(&front);
                    self.pending.insert(front);
                }
                Err(error) => report.fail(Scope::Node, error),
            }
            if let Some(drain) = self.draining.get_mut(&front) {
                drain.interval = (drain.interval * 2).min(SLOWEST_CHECK);
                drain.schedule(now);
            }
        }
        self.send_or_fail(kernel, requests, report).await;
    }

    fn finished(&self, front: Socket, servers: &[ServerEntry], now: Instant) -> Vec<Request> {
        let (id, Some(drain)) = (service_id(front), self.draining.get(&front)) else {
            return Vec::new();
        };
        let Some(spec) = self.wanted.get(&front) else {
            // Closed connections are not waited for: until it goes, the port is closed to the host.
            let done = drain.retirement <= Some(now) || servers.iter().all(|it| it.active == 0);
            return done
                .then_some(Request::DeleteService(id))
                .into_iter()
                .collect();
        };
        let is_done = |entry: &&ServerEntry| {
            let target = entry.server.address.into();
            // A half-closed connection counts as inactive, and may still be carrying a reply.
            let idle = entry.active == 0 && entry.inactive == 0;
            weight_in(&spec.pool, target).is_none()
                && (idle || drain.deadlines.get(&target).is_some_and(|it| *it <= now))
        };
        servers
            .iter()
            .filter(is_done)
            .map(|entry| Request::DeleteServer(id, entry.server.address))
            .collect()
    }
}
