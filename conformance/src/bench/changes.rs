//! Changes, each timed from the API server's reply to the first answer of a new endpoint.

use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};

use super::dataset::{self, Dataset, Name, Slice, endpoint_ip};
use super::probe::{self, ANY};
use super::results::Figure;
use super::session::{Budget, Samples, Session};
use super::storage::Etcd;
use crate::net::{Node, SERVICE_CIDR};
use crate::support::wait::{in_parallel, lock};

/// A prime, so that successive changes go to different Services all over the range.
const STRIDE: u64 = 7919;
const STREAM_WRITERS: u32 = 32;
/// Timing every change of the stream would take the processor from the proxy.
const TIMED_EVERY: u32 = 5;
const SLICE_SIZE: u32 = 100;
const WIDE_NODE_PORT: u16 = 32_000;

fn nth_service(session: &Session, n: u32) -> u32 {
    (u64::from(n + 1) * STRIDE % u64::from(session.shape.services)) as u32
}

/// Each change finds the proxy at rest.
pub fn single(session: &Session) -> Result<Samples> {
    let mut budget = Budget::new(session.options.changes, session.options.budget);
    let (mut samples, before) = (Vec::new(), session.cpu()?);
    while budget.allows_another() {
        let service = nth_service(session, samples.len() as u32);
        let target = probe::tcp(dataset::cluster_ip(service));
        let first = session.dataset.change(service, session.shape)?;
        let time =
            (session.prober()).first_answer(&session.rig.pod, target, first, Instant::now())?;
        samples.push((Figure::Change, time.as_secs_f64()));
        session.await_rest()?;
    }
    let each = (session.cpu()? - before) / samples.len() as f64;
    samples.push((Figure::ChangeCpu, each));
    Ok(samples)
}

/// Changes keep to a timetable, whether or not the proxy keeps up. They are written to etcd, and
/// timed from its reply, since the API server cannot take so many writes on a small machine.
pub fn stream(session: &Session) -> Result<Samples> {
    let (rate, length) = (session.options.rate, session.options.stream);
    let etcd = Etcd::connect()?;
    let (prober, before) = (session.prober().sparing(), session.cpu()?);
    let (next, written, start) = (AtomicU32::new(0), AtomicU32::new(0), Instant::now());
    let times = thread::scope(|scope| {
        let probes = Mutex::new(Vec::new());
        in_parallel(0..STREAM_WRITERS, |_| {
            loop {
                let n = next.fetch_add(1, Ordering::Relaxed);
                let due = Duration::from_secs(n.into()) / rate;
                if due.max(start.elapsed()) >= length {
                    return Ok(());
                }
                thread::sleep(due.saturating_sub(start.elapsed()));
                let service = nth_service(session, n);
                let endpoints = session.dataset.fresh(session.shape.endpoints)?;
                let first = endpoint_ip(endpoints.start);
                etcd.change(service, endpoints)?;
                let (replied, target) = (Instant::now(), probe::tcp(dataset::cluster_ip(service)));
                written.fetch_add(1, Ordering::Relaxed);
                if n.is_multiple_of(TIMED_EVERY) {
                    let time =
                        move || prober.first_answer(&session.rig.pod, target, first, replied);
                    lock(&probes).push(scope.spawn(time));
                }
            }
        })?;
        let probes = std::mem::take(&mut *lock(&probes));
        probes
            .into_iter()
            .map(|probe| {
                Ok(probe
                    .join()
                    .map_err(|_| anyhow!("panicked"))??
                    .as_secs_f64())
            })
            .collect::<Result<Vec<_>>>()
    })?;
    let share = (session.cpu()? - before) / start.elapsed().as_secs_f64();
    let mut samples = vec![
        (
            Figure::StreamRate,
            f64::from(written.into_inner()) / length.as_secs_f64(),
        ),
        (Figure::StreamCpu, 100.0 * share),
    ];
    samples.extend(times.into_iter().map(|time| (Figure::StreamChange, time)));
    session.await_rest()?;
    Ok(samples)
}

/// A Service with thousands of remote endpoints, and room for one more. It goes when dropped.
pub struct Wide<'a> {
    pub name: Name,
    dataset: &'a Dataset,
    remote: Range<u32>,
    slices: Range<u32>,
}

impl<'a> Wide<'a> {
    pub fn create(session: &Session<'a>) -> Result<Self> {
        let (dataset, size) = (session.dataset, session.options.wide);
        let wide = Self {
            name: Name::new("default", "wide"),
            dataset,
            remote: dataset.fresh(size - 1)?,
            slices: 0..size.div_ceil(SLICE_SIZE),
        };
        (wide.slices.clone()).try_for_each(|number| dataset.create_slice(&wide.slice(number)))?;
        let ip = SERVICE_CIDR.nth(20).v4;
        let spec = dataset::spec(Some(WIDE_NODE_PORT)) + r#","externalTrafficPolicy":"Local""#;
        dataset.create_service(&wide.name, ip, &spec)?;
        let target = probe::tcp(SocketAddr::new(ip, dataset::PORT));
        (session.prober()).first_answer(&session.rig.pod, target, ANY, Instant::now())?;
        Ok(wide)
    }

    fn slice(&self, number: u32) -> Slice<'_> {
        let first = self.remote.start + number * SLICE_SIZE;
        let endpoints = first..self.remote.end.min(first + SLICE_SIZE);
        let mut slice = Slice::new(&self.name).with(endpoints, |_| false);
        slice.number = number;
        slice
    }
}

impl Drop for Wide<'_> {
    fn drop(&mut self) {
        let _ = self.dataset.delete_service(&self.name);
        for number in self.slices.clone() {
            let _ = self.dataset.delete_slice(&self.slice(number));
        }
    }
}

/// One endpoint among thousands is replaced, again and again without a pause.
///
/// A connection to the ClusterIP would seldom meet the new one. It is therefore the Service's only
/// local endpoint, and is timed through a NodePort with the traffic policy Local.
pub fn wide(session: &Session) -> Result<Samples> {
    let (dataset, wide) = (session.dataset, Wide::create(session)?);
    let change = || {
        let local = dataset.fresh(1)?;
        let last = wide.slice(wide.slices.end - 1);
        dataset.replace_slice(&last.with(local.clone(), |_| true))?;
        let target = probe::tcp(SocketAddr::new(Node::A.ips().v4, WIDE_NODE_PORT));
        let (client, first) = (&session.rig.outside, endpoint_ip(local.start));
        (session.prober()).first_answer(client, target, first, Instant::now())
    };
    change()?;
    session.await_rest()?;
    let mut budget = Budget::new(5 * session.options.changes, session.options.budget);
    let mut samples = Vec::new();
    while budget.allows_another() {
        samples.push((Figure::WideChange, change()?.as_secs_f64()));
    }
    Ok(samples)
}
