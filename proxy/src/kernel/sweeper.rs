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
    model::{Family, Protocol, Socket},
    telemetry::Metrics,
};

/// The thread rests this many times as long as a sweep took, so churn cannot make it a hog.
const REST_FACTOR: u32 = 4;
/// Deleting the entry of a request that is under way would lose its answer.
const REPLY_GRACE: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_secs(5);

/// Which flows to delete.
#[derive(Debug, Default)]
pub struct Sweep {
    pub stale: HashMap<Socket, Stale>,
    /// Fronts whose rules were broken for a while. A flow that began then keeps what its first
    /// packet got, for as long as the client sends.
    pub repaired: HashSet<Socket>,
}

impl Sweep {
    pub fn is_empty(&self) -> bool {
        self.stale.is_empty() && self.repaired.is_empty()
    }

    /// A newer list of survivors replaces an older one; lists of casualties add up.
    pub fn add(&mut self, front: Socket, stale: Stale) {
        match (self.stale.get_mut(&front), stale) {
            (Some(Stale::Only(earlier)), Stale::Only(more)) => earlier.extend(more),
            (_, stale) => drop(self.stale.insert(front, stale)),
        }
    }

    fn includes(&self, front: Socket, backend: SocketAddr, answered: bool) -> bool {
        let untranslated = front.socket_addr() == backend;
        let stranded = match front.protocol {
            // It may have its backend and lack its masquerading.
            Protocol::Udp => untranslated || !answered,
            // A translated one may be about to get its answer, and would not survive.
            Protocol::Tcp | Protocol::Sctp => untranslated && !answered,
        };
        match self.stale.get(&front) {
            _ if stranded && self.repaired.contains(&front) => true,
            Some(Stale::AllBut(kept)) => !kept.contains(&backend),
            Some(Stale::Only(gone)) => gone.contains(&backend),
            None => false,
        }
    }
}

/// By the backend that they reach.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stale {
    AllBut(HashSet<SocketAddr>),
    Only(HashSet<SocketAddr>),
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
    let (mut sweep, mut reprieved) = (Sweep::default(), Reprieved::new());
    let left = |due: Instant| due.saturating_duration_since(Instant::now());
    let mut stopping = false;
    while !stopping {
        let patience = match reprieved.front() {
            _ if !sweep.is_empty() => Duration::ZERO,
            next => next.map_or(Duration::MAX, |it| left(it.0)),
        };
        let first = receiver.recv_timeout(patience);
        stopping = matches!(first, Err(RecvTimeoutError::Disconnected));
        for more in first.into_iter().chain(receiver.try_iter()) {
            sweep.repaired.extend(more.repaired);
            (more.stale.into_iter()).for_each(|(front, stale)| sweep.add(front, stale));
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
    let kinds: BTreeSet<_> = (sweep.stale.keys().chain(&sweep.repaired))
        .map(kind)
        .collect();
    let sweep_kind = |(family, protocol)| {
        let start = Instant::now();
        let is_stale = |front, backend, answered| sweep.includes(front, backend, answered);
        let stale = conntrack::find(family, protocol, is_stale)?.into_iter();
        let (later, now): (Vec<_>, Vec<_>) = stale.partition(|it| it.awaits_reply);
        let deleted = conntrack::delete(&now)?;
        metrics.conntrack_cleaned(family, start.elapsed(), deleted);
        reprieved.extend((!later.is_empty()).then(|| (start + REPLY_GRACE, family, later)));
        let remains = |front: &Socket| kind(front) != (family, protocol);
        sweep.stale.retain(|front, _| remains(front));
        sweep.repaired.retain(remains);
        Ok(())
    };
    let swept = kinds.into_iter().map(sweep_kind).fold(Ok(()), Result::and);
    sweep.repaired.shrink_to_fit();
    swept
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repair_spares_every_connection_that_may_be_alive() {
        let backend = "10.244.0.5:8080".parse().unwrap();
        let swept = |protocol, port| {
            let front = |port| Socket::new("10.96.0.1".parse().unwrap(), port, protocol);
            let sweep = Sweep {
                repaired: [front(80)].into(),
                ..Sweep::default()
            };
            let front = front(port);
            [front.socket_addr(), backend].map(|reached| {
                [false, true].map(|answered| sweep.includes(front, reached, answered))
            })
        };
        assert_eq!(swept(Protocol::Tcp, 80), [[true, false], [false, false]]);
        assert_eq!(swept(Protocol::Sctp, 80), [[true, false], [false, false]]);
        assert_eq!(swept(Protocol::Udp, 80), [[true, true], [true, false]]);
        assert_eq!(swept(Protocol::Udp, 81), [[false; 2]; 2]);
    }
}
