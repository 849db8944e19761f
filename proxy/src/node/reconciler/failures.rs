//! The writes that have failed, each with its error and its own backoff. Commits pass over them until
//! they are released, so that they hold up no new work.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use super::report::{Scope, SyncReport};
use crate::support::Backoff;

const FIRST_RETRY: Duration = Duration::from_millis(50);
const SLOWEST_RETRY: Duration = Duration::from_secs(30);
/// Many Services can wait for one of these.
const SLOWEST_SHARED_RETRY: Duration = Duration::from_secs(10);
/// Few enough for one commit to find out about each of them.
const RETRIES_AT_ONCE: usize = 8;

#[derive(Clone, Debug)]
pub(crate) struct FailedWrite {
    pub error: Arc<str>,
    pub attempts: u32,
    pub due: Instant,
    backoff: Backoff,
    /// Orders the retries.
    serial: u64,
    /// The next commit tries it.
    released: bool,
}

#[derive(Default)]
pub(super) struct Failures {
    entries: BTreeMap<Scope, FailedWrite>,
    serial: u64,
    /// Each round of retries that wholly succeeds doubles the next.
    successes: u32,
}

fn is_shared(scope: Scope) -> bool {
    matches!(scope, Scope::Chains | Scope::Routing | Scope::Need(_))
}

impl Failures {
    pub fn get(&self, scope: Scope) -> Option<&FailedWrite> {
        self.entries.get(&scope)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Scope, &FailedWrite)> {
        self.entries.iter().map(|(scope, found)| (*scope, found))
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.entries.values().map(|failure| failure.due).min()
    }

    pub fn release(&mut self, scope: Scope) {
        if let Some(failure) = self.entries.get_mut(&scope) {
            failure.released = true;
        }
    }

    pub fn release_all(&mut self) {
        (self.entries.values_mut()).for_each(|failure| failure.released = true);
    }

    /// Releases the next few whose time has come.
    pub fn release_due(&mut self, now: Instant) {
        let due = (self.entries.iter_mut()).filter(|(_, failure)| failure.due <= now);
        let mut due = Vec::from_iter(due);
        // One that has failed only once may have been blamed for another's failure.
        due.sort_unstable_by_key(|(scope, failure)| {
            (!is_shared(**scope), failure.attempts > 1, failure.serial)
        });
        due.truncate(RETRIES_AT_ONCE << self.successes.min(8));
        (due.into_iter()).for_each(|(_, failure)| failure.released = true);
        self.successes += 1;
    }

    pub fn clear(&mut self, scope: Scope) {
        self.entries.remove(&scope);
    }

    /// Has the writes that follow pass over whatever is waiting.
    pub fn begin(&mut self, report: &mut SyncReport) {
        self.record(report);
        let waiting = self.iter().filter(|(_, failure)| !failure.released);
        report.begin(waiting.map(|(scope, _)| scope));
    }

    /// What was released and has not failed again is cured.
    pub fn end(&mut self, report: &mut SyncReport) {
        self.record(report);
        self.entries.retain(|_, failure| !failure.released);
    }

    pub fn record(&mut self, report: &mut SyncReport) {
        let (now, first) = (Instant::now(), self.serial);
        for (scope, error) in std::mem::take(&mut report.errors) {
            let slowest = match is_shared(scope) {
                true => SLOWEST_SHARED_RETRY,
                false => SLOWEST_RETRY,
            };
            let failure = self.entries.entry(scope).or_insert_with(|| FailedWrite {
                error: "".into(),
                attempts: 0,
                due: now,
                backoff: Backoff::new(FIRST_RETRY, slowest),
                serial: 0,
                released: false,
            });
            // One attempt can fail in several requests.
            if failure.serial > first {
                continue;
            }
            report.has_new_failure |= failure.error != error;
            (self.serial, self.successes) = (self.serial + 1, 0);
            (failure.error, failure.serial, failure.released) = (error, self.serial, false);
            failure.attempts = failure.attempts.saturating_add(1);
            failure.due = now + failure.backoff.advance();
        }
    }
}
