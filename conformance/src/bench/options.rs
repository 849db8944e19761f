//! The benchmark's flags, and the sessions that they ask for.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use clap::{ValueEnum, value_parser};

use super::dataset::Shape;
use crate::world::Kind;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Part {
    /// Cold start, with its CPU time and memory
    Cold,
    /// One change at a time
    Change,
    /// CPU while nothing changes
    Idle,
    /// portway's cold start and one change, at each size of --scale
    Scale,
    /// One endpoint changes in a very large Service (portway)
    Wide,
    /// A steady stream of changes (portway, not under emulation)
    Stream,
    /// CPU for probing every endpoint of the large Service (portway, not under emulation)
    Probes,
    /// Connection set-up time and throughput, at each size of --connect-at
    Connect,
}

/// A size is a number of Services with five endpoints each, or SERVICESxENDPOINTS.
#[derive(clap::Args)]
pub struct BenchOptions {
    /// What to measure [default: everything]
    #[arg(value_enum)]
    parts: Vec<Part>,
    /// Whom to measure [default: all]. The guest takes those on IPVS, and this machine the others
    #[arg(long, value_enum, value_delimiter = ',')]
    proxies: Vec<Kind>,
    /// Where the proxies are compared; kube-proxy runs at no larger size [default: 10000, emulated 1000]
    #[arg(long)]
    size: Option<Shape>,
    /// [default: 1000,5000x50,10000,50000, emulated 1000,10000]
    #[arg(long, value_name = "SIZES", value_delimiter = ',')]
    scale: Vec<Shape>,
    /// Beside --size [default: 10,10000]
    #[arg(long, value_name = "SIZES", value_delimiter = ',')]
    connect_at: Vec<Shape>,
    /// Run kube-proxy in every part and at every size, which takes hours
    #[arg(long)]
    peers_everywhere: bool,
    /// Give one Service an external IP, for which portway's IPVS path must look at every packet
    #[arg(long)]
    pub external_ip: bool,
    /// Give kube-proxy's node a routing rule that matches nothing, which shows what having one costs
    #[arg(long)]
    pub routing_rule: bool,
    /// Cold starts for each size and proxy
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u32).range(1..))]
    pub repeats: u32,
    /// Single changes for each size and proxy; five times as many in the large Service
    #[arg(long, default_value_t = 21, value_parser = value_parser!(u32).range(1..))]
    pub changes: u32,
    /// Repeat a measurement only while it fits in this time
    #[arg(long, value_name = "SECONDS", default_value = "25", value_parser = seconds)]
    pub budget: Duration,
    /// Give up on a proxy whose start, or one change, takes longer
    #[arg(long, value_name = "SECONDS", default_value = "300", value_parser = seconds)]
    pub cap: Duration,
    /// How long to watch an idle proxy: two of the 30 s periods at which proxies check for drift
    #[arg(long, value_name = "SECONDS", default_value = "70", value_parser = seconds)]
    pub idle: Duration,
    /// Endpoints of the large Service
    #[arg(long, default_value_t = 5000, value_parser = value_parser!(u32).range(1..=50_000))]
    pub wide: u32,
    /// Changes a second in the stream
    #[arg(long, default_value_t = 500, value_parser = value_parser!(u32).range(1..))]
    pub rate: u32,
    /// How long the stream lasts
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = seconds)]
    pub stream: Duration,
    /// Where results.json, report.md and chart.svg go. A figure stays until it is measured again
    #[arg(long, value_name = "FOLDER", default_value = "target/lab/bench")]
    pub results: PathBuf,
    /// Write the report from the saved results, and measure nothing
    #[arg(long)]
    pub report: bool,
}

pub fn seconds(text: &str) -> Result<Duration, String> {
    let seconds = text
        .parse()
        .ok()
        .filter(|seconds| (0.1..1e6).contains(seconds));
    seconds
        .map(Duration::from_secs_f64)
        .ok_or_else(|| "expected a number of seconds, such as 30 or 0.5".to_owned())
}

/// What to measure of one proxy at one size.
pub struct Plan {
    pub shape: Shape,
    pub proxy: Kind,
    pub parts: BTreeSet<Part>,
}

impl BenchOptions {
    /// In order of size, so that the data set only grows.
    pub fn sessions(&self, emulated: bool, has_ipvs: bool) -> Vec<Plan> {
        let runs_here = |proxy: &Kind| match proxy.uses_ipvs() {
            true => has_ipvs,
            false => !emulated,
        };
        let proxies = Kind::value_variants().iter().copied().filter(runs_here);
        let mut sessions: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
        for proxy in proxies.filter(|proxy| wanted(&self.proxies, proxy)) {
            for (shape, part) in self.measurements(proxy, emulated) {
                sessions.entry((shape, proxy)).or_default().insert(part);
            }
        }
        let plan = |((shape, proxy), parts)| Plan {
            shape,
            proxy,
            parts,
        };
        sessions.into_iter().map(plan).collect()
    }

    fn measurements(&self, proxy: Kind, emulated: bool) -> Vec<(Shape, Part)> {
        let (size, scale) = if emulated {
            (Shape::of(1000), vec![Shape::of(1000), Shape::of(10_000)])
        } else {
            let scale = [1000, 10_000, 50_000].map(Shape::of).into_iter();
            (Shape::of(10_000), scale.chain([Shape::DENSE]).collect())
        };
        let size = self.size.unwrap_or(size);
        let scale = or(&self.scale, scale);
        let connect_at = or(&self.connect_at, [10, 10_000].map(Shape::of).into());
        let everywhere = proxy.is_portway() || self.peers_everywhere;

        let mut found = Vec::new();
        for &part in Part::value_variants() {
            match part {
                _ if !wanted(&self.parts, &part) => {}
                Part::Scale | Part::Wide | Part::Stream if !everywhere => {}
                Part::Probes if !proxy.is_portway() => {}
                Part::Stream | Part::Probes if emulated => {}
                Part::Scale => found.extend(
                    scale
                        .iter()
                        .flat_map(|&shape| [(shape, Part::Cold), (shape, Part::Change)]),
                ),
                Part::Connect => found.extend(
                    (connect_at.iter().chain([&size]))
                        .filter(|&&shape| everywhere || shape <= size)
                        .map(|&shape| (shape, part)),
                ),
                _ => found.push((size, part)),
            }
        }
        found
    }
}

fn wanted<T: PartialEq>(list: &[T], item: &T) -> bool {
    list.is_empty() || list.contains(item)
}

fn or(given: &[Shape], default: Vec<Shape>) -> Vec<Shape> {
    if given.is_empty() {
        default
    } else {
        given.to_vec()
    }
}
