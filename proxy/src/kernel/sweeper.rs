//! Deletes stale conntrack entries. Finding them means listing the table, so a thread does it.

use std::{
    collections::{BTreeSet, HashMap, HashSet, VecDeque},
    io,
    net::SocketAddr,
    sync::mpsc::{self, RecvTimeoutError},
    thread::{JoinHandle, sleep},
    time::{Duration, Instant},
};

use super::conntrack::{self, Flow};
use crate::{
    model::{Family, Socket},
    telemetry::Metrics,
};

/// The thread rests this many times as long as a sweep took, so churn cannot make it a hog.
const REST_FACTOR: u32 = 4;
/// Deleting the entry of a request that is under way would lose its answer.
const REPLY_GRACE: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_secs(5);

/// Which flows of each front to delete.
pub type Sweep = HashMap<Socket, Stale>;

/// By the backend that they reach.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stale {
    AllBut(HashSet<SocketAddr>),
    Only(HashSet<SocketAddr>),
}

impl Stale {
    /// A newer list of survivors replaces an older one; lists of casualties add up.
    pub fn add_to(self, sweep: &mut Sweep, front: Socket) {
        match (sweep.get_mut(&front), self) {
            (Some(Self::Only(earlier)), Self::Only(more)) => earlier.extend(more),
            (_, stale) => drop(sweep.insert(front, stale)),
        }
    }

    fn includes(&self, backend: SocketAddr) -> bool {
        match self {
            Self::AllBut(kept) => !kept.contains(&backend),
            Self::Only(gone) => gone.contains(&backend),
        }
    }
}

pub(super) struct Sweeper(mpsc::Sender<Sweep>, JoinHandle<()>);

impl Sweeper {
    pub fn start(metrics: Metrics) -> io::Result<Self> {
        let (sender, receiver) = mpsc::channel();
        let thread = std::thread::Builder::new()
            .name("conntrack".into())
            .spawn(move || run(&receiver, &metrics))?;
        Ok(Self(sender, thread))
    }

    pub fn submit(&self, sweep: Sweep) {
        // The thread ends only when this sender is dropped.
        let _ = self.0.send(sweep);
    }

    /// Blocks until all that was submitted is done, or has failed.
    pub fn stop(self) {
        drop(self.0);
        let _ = self.1.join();
    }
}

/// Flows that get a moment for their reply, in the order of their deadlines.
type Reprieved = VecDeque<(Instant, Family, Vec<Flow>)>;

fn run(receiver: &mpsc::Receiver<Sweep>, metrics: &Metrics) {
    let (mut sweep, mut reprieved) = (Sweep::new(), Reprieved::new());
    let left = |due: Instant| due.saturating_duration_since(Instant::now());
    let mut stopping = false;
    while !stopping {
        let patience = match reprieved.front() {
            _ if !sweep.is_empty() => Duration::ZERO,
            next => next.map_or(Duration::MAX, |it| left(it.0)),
        };
        let first = receiver.recv_timeout(patience);
        stopping = matches!(first, Err(RecvTimeoutError::Disconnected));
        for (front, stale) in first.into_iter().chain(receiver.try_iter()).flatten() {
            stale.add_to(&mut sweep, front);
        }
        let start = Instant::now();
        let swept = sweep_now(&mut sweep, &mut reprieved, metrics);
        let mut rest = start.elapsed() * REST_FACTOR;
        if let Some((last, ..)) = reprieved.back().filter(|_| stopping) {
            sleep(left(*last));
        }
        if let Err(error) = swept.and(finish(&mut reprieved, metrics)) {
            tracing::warn!(%error, "cannot delete stale conntrack entries");
            rest = RETRY;
        }
        sleep(rest);
    }
}

/// What fails stays in `sweep`.
fn sweep_now(sweep: &mut Sweep, reprieved: &mut Reprieved, metrics: &Metrics) -> io::Result<()> {
    let kind = |front: &Socket| (front.family(), front.protocol);
    let kinds: BTreeSet<_> = sweep.keys().map(kind).collect();
    let sweep_kind = |(family, protocol)| {
        let start = Instant::now();
        let is_stale = |front, backend| sweep.get(&front).is_some_and(|it| it.includes(backend));
        let stale = conntrack::find(family, protocol, is_stale)?.into_iter();
        let (later, now): (Vec<_>, Vec<_>) = stale.partition(|it| it.awaits_reply);
        let deleted = conntrack::delete(&now)?;
        metrics.conntrack_cleaned(family, start.elapsed(), deleted);
        reprieved.extend((!later.is_empty()).then(|| (start + REPLY_GRACE, family, later)));
        sweep.retain(|front, _| kind(front) != (family, protocol));
        Ok(())
    };
    kinds.into_iter().map(sweep_kind).fold(Ok(()), Result::and)
}

fn finish(reprieved: &mut Reprieved, metrics: &Metrics) -> io::Result<()> {
    let start = Instant::now();
    while let Some((_, family, flows)) = reprieved.front().filter(|it| it.0 <= start) {
        let deleted = conntrack::delete(flows)?;
        metrics.conntrack_cleaned(*family, start.elapsed(), deleted);
        reprieved.pop_front();
    }
    Ok(())
}
