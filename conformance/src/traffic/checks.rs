//! What scenarios assert about traffic. Each check covers every target of a frontend.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::{Backend, Connection, Dial, Frontend, Outcome, Reply, Target, pace};
use crate::net::{Host, Node, Pair};
use crate::support::wait::{eventually, in_parallel};

/// Silence for this long counts as a drop. It spans one retransmitted SYN.
const SILENCE: Duration = Duration::from_millis(1500);

/// Timeouts for a check that retries: short while the rules may be missing, then long enough for
/// a busy machine.
fn growing_timeouts() -> impl FnMut() -> Duration {
    let mut timeout = Duration::from_millis(200);
    move || {
        timeout = (timeout * 3 / 2).min(Duration::from_secs(4));
        timeout
    }
}

impl Host {
    /// Waits until new connections are answered by all of `backends` and by nothing else.
    pub fn reaches(&self, frontend: &Frontend, backends: &[&Backend]) -> Result<Replies> {
        let replies = in_parallel(frontend.targets()?, |target| {
            let mut timeout = growing_timeouts();
            let replies = eventually(|| {
                // The first may have begun before the rules were there, and missed its translation.
                let dial = Dial::within(timeout());
                self.ask(target, dial)?;
                self.sample(target, backends, dial)
            });
            replies.with_context(|| {
                format!(
                    "from {}, {target} should reach {:?}",
                    self.name,
                    names(backends)
                )
            })
        })?;
        Ok(Replies(replies.concat()))
    }

    /// As [`Self::reaches`], but it must be so already: one miss fails.
    pub fn still_reaches(&self, frontend: &Frontend, backends: &[&Backend]) -> Result<Replies> {
        let replies = in_parallel(frontend.targets()?, |target| {
            let replies = self.sample(target, backends, Dial::default());
            replies.with_context(|| {
                format!(
                    "from {}, {target} should still reach {:?}",
                    self.name,
                    names(backends)
                )
            })
        })?;
        Ok(Replies(replies.concat()))
    }

    fn sample(&self, target: Target, backends: &[&Backend], dial: Dial) -> Result<Vec<Reply>> {
        let expected = names(backends);
        let mut unseen = expected.clone();
        let mut replies = Vec::new();
        while replies.len() < pace::streak() || !unseen.is_empty() {
            ensure!(
                replies.len() < 40 * expected.len(),
                "{unseen:?} never answered"
            );
            let reply = self.ask(target, dial)?;
            ensure!(
                expected.contains(reply.backend.as_str()),
                "answered by {}",
                reply.backend
            );
            unseen.remove(reply.backend.as_str());
            replies.push(reply);
        }
        Ok(replies)
    }

    /// Waits until connections are refused at once.
    pub fn is_refused(&self, frontend: &Frontend) -> Result<()> {
        self.fails(frontend, "be refused", SILENCE, |outcome| {
            *outcome == Outcome::Refused
        })
    }

    /// Waits until connections meet silence. So do those to a frontend that is not programmed yet:
    /// first show that it works for someone else, or that it did.
    pub fn is_dropped(&self, frontend: &Frontend) -> Result<()> {
        self.fails(frontend, "be dropped", SILENCE, |outcome| {
            *outcome == Outcome::TimedOut
        })
    }

    /// Waits until nothing answers, whichever way. The caution at [`Self::is_dropped`] applies.
    pub fn cannot_reach(&self, frontend: &Frontend) -> Result<()> {
        self.fails(frontend, "not answer", SILENCE, |_| true)
    }

    fn fails(
        &self,
        frontend: &Frontend,
        rule: &str,
        timeout: Duration,
        expected: fn(&Outcome) -> bool,
    ) -> Result<()> {
        let attempt = |target| match self.ask(target, Dial::within(timeout)) {
            Ok(reply) => bail!("answered by {}", reply.backend),
            Err(outcome) if expected(&outcome) => Ok(()),
            Err(outcome) => bail!(outcome),
        };
        in_parallel(frontend.targets()?, |target| {
            eventually(|| in_parallel([target; 2], attempt))
                .with_context(|| format!("from {}, {target} should {rule}", self.name))
        })?;
        Ok(())
    }

    /// Makes `count` connections to each target, which must all be answered.
    pub fn tally(&self, frontend: &Frontend, count: usize) -> Result<Replies> {
        let replies = in_parallel(frontend.targets()?, |target| {
            let replies: Result<Vec<_>, _> = (0..count)
                .map(|_| self.ask(target, Dial::default()))
                .collect();
            replies.with_context(|| format!("from {} to {target}", self.name))
        })?;
        Ok(Replies(replies.concat()))
    }

    /// Waits until new connections are shared in these proportions, give or take 7 points.
    pub fn splits(&self, frontend: &Frontend, shares: &[(&Backend, usize)]) -> Result<()> {
        let backends: Vec<_> = shares.iter().map(|(backend, _)| *backend).collect();
        self.reaches(frontend, &backends)?;
        let total: usize = shares.iter().map(|(_, share)| share).sum();
        eventually(|| {
            let replies = self.tally(frontend, 80)?;
            for (backend, share) in shares {
                let percent = replies.of(backend).0.len() * 100 / replies.0.len();
                let expected = share * 100 / total;
                ensure!(
                    percent.abs_diff(expected) <= 7,
                    "{} should get {expected}% of {:?}",
                    backend.name,
                    replies.counts()
                );
            }
            Ok(())
        })
    }

    /// Opens one lasting flow to each target, waiting until it is answered.
    pub fn open(&self, frontend: &Frontend) -> Result<Flows> {
        let flows = in_parallel(frontend.targets()?, |target| {
            let mut timeout = growing_timeouts();
            let flow = eventually(|| {
                let connection = self.connect(target, Dial::within(timeout()))?;
                connection.ask()?;
                Ok(connection)
            });
            flow.with_context(|| format!("from {}, opening a flow to {target}", self.name))
        })?;
        Ok(Flows(flows))
    }
}

fn names<'a>(backends: &[&'a Backend]) -> BTreeSet<&'a str> {
    backends
        .iter()
        .map(|backend| backend.name.as_str())
        .collect()
}

/// The answers that a check collected.
#[derive(Debug)]
pub struct Replies(pub Vec<Reply>);

impl Replies {
    /// The answers of one backend.
    pub fn of(&self, backend: &Backend) -> Self {
        Self(
            self.0
                .iter()
                .filter(|reply| reply.backend == backend.name)
                .cloned()
                .collect(),
        )
    }

    /// Answers per backend name.
    pub fn counts(&self) -> BTreeMap<&str, usize> {
        let mut counts = BTreeMap::new();
        for reply in &self.0 {
            *counts.entry(reply.backend.as_str()).or_default() += 1;
        }
        counts
    }

    /// The backends saw the client's own address.
    pub fn seen_from(&self, client: &Host) -> Result<()> {
        self.sources_among(&[client.ips])
    }

    /// The backends saw an address of this node.
    pub fn masqueraded_by(&self, node: Node) -> Result<()> {
        self.sources_among(&[node.ips(), node.bridge_ips()])
    }

    pub fn sources_among(&self, allowed: &[Pair]) -> Result<()> {
        ensure!(!self.0.is_empty(), "no answers to judge");
        for Reply {
            backend, source, ..
        } in &self.0
        {
            let known = allowed.iter().any(|ips| ips.contains(source.ip()));
            ensure!(
                known,
                "{backend} saw the source {source}, not one of {allowed:?}"
            );
        }
        Ok(())
    }
}

/// Flows that stay open.
pub struct Flows(pub Vec<Connection>);

impl Flows {
    /// Every flow carries a request and its answer, at the first try.
    pub fn are_alive(&self) -> Result<Replies> {
        self.carry(0, 0)
    }

    /// Every flow carries this many bytes each way, at the first try.
    pub fn carry(&self, up: usize, down: usize) -> Result<Replies> {
        let replies = in_parallel(&self.0, |flow| {
            flow.set_timeout(Dial::default().timeout)?;
            flow.exchange(up, down)
                .with_context(|| format!("the open flow to {} should work", flow.target))
        })?;
        Ok(Replies(replies))
    }

    pub fn still_reach(&self, backend: &Backend) -> Result<()> {
        for (flow, reply) in self.0.iter().zip(self.are_alive()?.0) {
            ensure!(
                reply.backend == backend.name,
                "the flow to {} moved to {}",
                flow.target,
                reply.backend
            );
        }
        Ok(())
    }

    /// Waits until these UDP flows are answered by `backend`.
    pub fn move_to(&self, backend: &Backend) -> Result<()> {
        self.each_eventually(&format!("move to {}", backend.name), |answer| {
            let name = answer?.backend;
            ensure!(name == backend.name, "answered by {name}");
            Ok(())
        })
    }

    /// Waits until no flow is answered any more.
    pub fn end(&self) -> Result<()> {
        self.each_eventually("end", |answer| match answer {
            Ok(reply) => bail!("answered by {}", reply.backend),
            Err(_) => Ok(()),
        })
    }

    fn each_eventually(
        &self,
        rule: &str,
        check: impl Fn(Result<Reply, Outcome>) -> Result<()> + Sync,
    ) -> Result<()> {
        in_parallel(&self.0, |flow| {
            flow.set_timeout(SILENCE)?;
            eventually(|| check(flow.ask()))
                .with_context(|| format!("the open flow to {} should {rule}", flow.target))
        })?;
        Ok(())
    }
}
