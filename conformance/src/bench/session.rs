//! One proxy at one size: cold starts, then the other parts on the last of them.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};

use super::dataset::{self, Dataset, Shape};
use super::options::{BenchOptions, Part, Plan};
use super::probe::{self, ANY, Over, Prober};
use super::results::{Figure, Key, Results, Series, title};
use super::rig::Rig;
use super::{Lab, changes, connections, loader, probing, usage};
use crate::net::Host;
use crate::support::wait::in_parallel;
use crate::traffic::Target;
use crate::world::Proxy;

/// Services that must answer before a start counts as done.
const WITNESSES: u32 = 20;
const LONGEST_REST: Duration = Duration::from_secs(10);

pub type Samples = Vec<(Figure, f64)>;

/// A running proxy that serves the whole data set.
pub struct Session<'a> {
    pub options: &'a BenchOptions,
    pub dataset: &'a Dataset,
    pub shape: Shape,
    pub rig: Rig,
    proxy: Proxy,
    emulated: bool,
}

pub fn run(
    plan: &Plan,
    options: &BenchOptions,
    lab: &Lab,
    dataset: &Dataset,
    results: &mut Results,
) -> Result<()> {
    // Returns whether the proxy kept within the cap.
    let mut record = |main: Figure, outcome: Result<Samples>| {
        let key = |figure| Key::new(lab.emulated, plan.proxy, plan.shape, figure);
        match outcome.map_err(anyhow::Error::downcast) {
            Ok(samples) => results.add(key, &samples).map(|()| true),
            Err(Ok(Over(cap))) => (results.set(key(main), Series::Over(cap))).map(|()| false),
            Err(Err(error)) => Err(error),
        }
    };

    let repeats = match plan.parts.contains(&Part::Cold) {
        true => options.repeats,
        false => 1,
    };
    let (mut budget, mut samples) = (Budget::new(repeats, options.budget), Vec::new());
    let mut last = None;
    while budget.allows_another() {
        drop(last.take());
        let session = Session::start(plan, options, lab, dataset)?;
        match session.cold_start(Instant::now()) {
            Ok(more) => samples.extend(more),
            failed => return record(Figure::ColdStart, failed).map(drop),
        }
        last = Some(session);
    }
    let session = last.context("no start was made")?;
    if plan.parts.contains(&Part::Cold) {
        record(Figure::ColdStart, Ok(samples))?;
    }

    type Measure = fn(&Session) -> Result<Samples>;
    let parts: [(Part, Figure, Measure); 5] = [
        (Part::Idle, Figure::IdleCpu, idle),
        (Part::Change, Figure::Change, changes::single),
        (Part::Stream, Figure::StreamChange, changes::stream),
        (Part::Wide, Figure::WideChange, changes::wide),
        (Part::Probes, Figure::TcpProbeCpu, probing::measure),
    ];
    for (part, main, measure) in parts {
        if plan.parts.contains(&part) && !record(main, measure(&session))? {
            break;
        }
    }
    Ok(())
}

/// Connections, through all of these proxies at one time: the machine's speed changes by more than
/// they differ.
pub fn run_together(
    plans: &[&Plan],
    options: &BenchOptions,
    lab: &Lab,
    dataset: &Dataset,
    results: &mut Results,
) -> Result<()> {
    let mut sessions = Vec::new();
    for plan in plans {
        let session = Session::start(plan, options, lab, dataset)?;
        session.first_answers(Instant::now())?;
        session.await_rest()?;
        sessions.push(session);
    }
    for (plan, samples) in plans.iter().zip(connections::measure(&sessions)?) {
        println!(" {}", title(plan.proxy));
        let key = |figure| Key::new(lab.emulated, plan.proxy, plan.shape, figure);
        results.add(key, &samples)?;
    }
    Ok(())
}

impl<'a> Session<'a> {
    fn start(
        plan: &Plan,
        options: &'a BenchOptions,
        lab: &Lab,
        dataset: &'a Dataset,
    ) -> Result<Self> {
        let Shape {
            services,
            endpoints,
        } = plan.shape;
        let name = format!("{services}x{endpoints}-{:?}", plan.proxy);
        let rig = Rig::new(lab, plan.proxy, &name)?;
        if options.routing_rule && !plan.proxy.is_portway() {
            rig.node().sh("ip rule add fwmark 1/1 lookup 1")?;
        }
        usage::await_quiet_machine()?;
        Ok(Self {
            options,
            dataset,
            shape: plan.shape,
            proxy: rig.start(&[])?,
            rig,
            emulated: lab.emulated,
        })
    }

    pub fn prober(&self) -> Prober<'_> {
        Prober::new(&self.proxy, self.options.cap, self.emulated)
    }

    pub fn await_rest(&self) -> Result<()> {
        usage::await_rest(self.proxy.pid(), LONGEST_REST)
    }

    /// The proxy's CPU time so far, in seconds.
    pub fn cpu(&self) -> Result<f64> {
        Ok(usage::cpu(self.proxy.pid())?.as_secs_f64())
    }

    fn cold_start(&self, start: Instant) -> Result<Samples> {
        let (pid, done) = (self.proxy.pid(), AtomicBool::new(false));
        let (samples, with_children) = thread::scope(|scope| {
            let sampler = scope.spawn(|| {
                let mut most = 0.0;
                while !done.load(Ordering::Relaxed) {
                    most = usage::resident_with_children(pid).map_or(most, |now| now.max(most));
                    thread::sleep(Duration::from_millis(if self.emulated { 200 } else { 20 }));
                }
                most
            });
            let samples = self.first_answers(start);
            let samples = samples.and_then(|samples| self.await_rest().map(|()| samples));
            done.store(true, Ordering::Relaxed);
            (samples, sampler.join().map_err(|_| anyhow!("panicked")))
        });
        let (mut samples, peak) = (samples?, usage::peak(pid)?);
        samples.extend([
            (Figure::ColdCpu, self.cpu()?),
            (Figure::Resident, usage::resident(pid)?),
            (Figure::Peak, peak),
            (Figure::PeakWithChildren, with_children?.max(peak)),
        ]);
        Ok(samples)
    }

    fn first_answers(&self, start: Instant) -> Result<Samples> {
        let (pod, node) = (&self.rig.pod, self.rig.node());
        let witnesses: Vec<_> = (self.shape.spread(WITNESSES))
            .map(|service| probe::tcp(dataset::cluster_ip(service)))
            .collect();
        let groups: [(&Host, &[Target]); 4] = [
            (pod, &witnesses),
            (node, &witnesses),
            (pod, &[loader::kubernetes()]),
            (pod, &[loader::dns()]),
        ];
        let prober = self.prober().sparing();
        let times = in_parallel(groups, |(client, targets)| {
            targets.iter().try_fold(0.0, |_, &target| {
                Ok((prober.first_answer(client, target, ANY, start)?).as_secs_f64())
            })
        })?;
        Ok(vec![
            (Figure::ColdStart, times[0].max(times[1])),
            (Figure::FirstKubernetes, times[2]),
            (Figure::FirstDns, times[3]),
        ])
    }
}

fn idle(session: &Session) -> Result<Samples> {
    usage::await_long_rest(session.proxy.pid(), session.options.cap)?;
    let (before, start) = (session.cpu()?, Instant::now());
    thread::sleep(session.options.idle);
    let share = (session.cpu()? - before) / start.elapsed().as_secs_f64();
    Ok(vec![(Figure::IdleCpu, 100.0 * share)])
}

/// Bounds repeats by number and by time, so that a slow proxy is measured less often.
pub struct Budget {
    most: u32,
    done: u32,
    time: Duration,
    start: Instant,
}

impl Budget {
    pub fn new(most: u32, time: Duration) -> Self {
        Self {
            most,
            done: 0,
            time,
            start: Instant::now(),
        }
    }

    pub fn allows_another(&mut self) -> bool {
        let fits =
            self.done == 0 || self.start.elapsed() / self.done * (self.done + 1) <= self.time;
        self.done += 1;
        fits && self.done <= self.most
    }
}
