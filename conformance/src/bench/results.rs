//! The samples, saved as they come.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::dataset::Shape;
use crate::world::Kind;

/// In the order of the report.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Figure {
    ColdStart,
    FirstKubernetes,
    FirstDns,
    ColdCpu,
    Change,
    ChangeCpu,
    Resident,
    Peak,
    PeakWithChildren,
    IdleCpu,
    WideChange,
    StreamChange,
    StreamRate,
    StreamCpu,
    TcpProbeCpu,
    HttpProbeCpu,
    ConnectControl,
    ConnectDirect,
    ConnectClusterIp,
    ConnectNodePort,
    ThroughputControl,
    ThroughputDirect,
    ThroughputClusterIp,
    ThroughputNodePort,
}

impl Figure {
    fn title_and_unit(self) -> (&'static str, &'static str) {
        match self {
            Self::ColdStart => ("Cold start", "s"),
            Self::FirstKubernetes => ("`kubernetes` answers after", "s"),
            Self::FirstDns => ("DNS answers after", "s"),
            Self::ColdCpu => ("CPU for the start", "s"),
            Self::Change => ("One change", "s"),
            Self::ChangeCpu => ("CPU for one change", "s"),
            Self::Resident => ("Resident memory", "MiB"),
            Self::Peak => ("Peak memory", "MiB"),
            Self::PeakWithChildren => ("Peak memory with children", "MiB"),
            Self::IdleCpu => ("Idle CPU", "%"),
            Self::WideChange => ("One change in the large Service", "s"),
            Self::StreamChange => ("One change in the stream", "s"),
            Self::StreamRate => ("Rate of the stream", "a second"),
            Self::StreamCpu => ("CPU during the stream", "%"),
            Self::TcpProbeCpu => ("CPU for tcp probes", "%"),
            Self::HttpProbeCpu => ("CPU for http probes", "%"),
            Self::ConnectControl => ("Connection set-up, avoiding the node", "s"),
            Self::ConnectDirect => ("Connection set-up, direct", "s"),
            Self::ConnectClusterIp => ("Connection set-up, ClusterIP", "s"),
            Self::ConnectNodePort => ("Connection set-up, NodePort", "s"),
            Self::ThroughputControl => ("Throughput, avoiding the node", "Gbit/s"),
            Self::ThroughputDirect => ("Throughput, direct", "Gbit/s"),
            Self::ThroughputClusterIp => ("Throughput, ClusterIP", "Gbit/s"),
            Self::ThroughputNodePort => ("Throughput, NodePort", "Gbit/s"),
        }
    }

    pub fn title(self) -> &'static str {
        self.title_and_unit().0
    }

    /// A value with its unit.
    pub fn show(self, value: f64) -> String {
        let (factor, unit) = self.scale(value);
        let space = if unit == "%" { "" } else { " " };
        format!("{}{space}{unit}", rounded(value * factor))
    }

    fn scale(self, value: f64) -> (f64, &'static str) {
        match self.title_and_unit().1 {
            "s" if value > 0.0 && value < 1e-3 => (1e6, "µs"),
            "s" if value < 1.0 => (1e3, "ms"),
            unit => (1.0, unit),
        }
    }
}

/// To three significant digits, or a whole number.
pub fn rounded(value: f64) -> String {
    let decimals = usize::from(value < 100.0) + usize::from(value < 10.0);
    format!("{value:.decimals$}")
}

pub fn title(proxy: Kind) -> &'static str {
    match proxy {
        Kind::Portway => "portway IPVS",
        Kind::PortwayNftables => "portway nftables",
        Kind::KubeProxyNftables => "kube-proxy nftables",
        Kind::KubeProxyIpvs => "kube-proxy IPVS",
        Kind::KubeProxyIptables => "kube-proxy iptables",
    }
}

/// By nearest rank, so that it is a value that was seen.
pub fn quantile(samples: &[f64], share: f64) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    let rank = (share * sorted.len() as f64).ceil() as usize;
    sorted
        .get(rank.saturating_sub(1))
        .copied()
        .unwrap_or(f64::NAN)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Key {
    pub emulated: bool,
    pub shape: Shape,
    pub proxy: Kind,
    pub figure: Figure,
}

impl Key {
    pub fn new(emulated: bool, proxy: Kind, shape: Shape, figure: Figure) -> Self {
        Self {
            emulated,
            shape,
            proxy,
            figure,
        }
    }

    pub fn place(&self) -> &'static str {
        if self.emulated { "emulated" } else { "native" }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Series {
    /// In the order in which they were taken.
    Samples(Vec<f64>),
    /// The proxy passed this cap.
    Over(Duration),
}

impl Series {
    /// For a proxy that passed the cap, the cap: a lower bound.
    pub fn median(&self) -> f64 {
        match self {
            Self::Samples(samples) => quantile(samples, 0.5),
            Self::Over(cap) => cap.as_secs_f64(),
        }
    }

    pub fn is_over(&self) -> bool {
        matches!(self, Self::Over(_))
    }

    pub fn headline(&self, figure: Figure) -> String {
        match self {
            Self::Samples(_) => figure.show(self.median()),
            Self::Over(cap) => format!("over {} s", cap.as_secs_f64()),
        }
    }

    /// The median with the least and greatest sample and their number, and p99 if there are enough.
    pub fn summary(&self, figure: Figure) -> String {
        let mut text = self.headline(figure);
        if let Self::Samples(samples) = self
            && samples.len() > 1
        {
            let factor = figure.scale(self.median()).0;
            let [least, most] = [0.0, 1.0].map(|share| rounded(factor * quantile(samples, share)));
            text += &format!(" ({least}–{most}, n={})", samples.len());
            if samples.len() >= 100 {
                text += &format!(", p99 {}", figure.show(quantile(samples, 0.99)));
            }
        }
        text
    }
}

#[derive(Default)]
pub struct Results {
    path: PathBuf,
    /// A line about where the native figures were taken, and one for the emulated.
    pub machines: BTreeMap<String, String>,
    pub series: BTreeMap<Key, Series>,
}

#[derive(Default, Serialize, Deserialize)]
struct Saved {
    machines: BTreeMap<String, String>,
    series: Vec<(Key, Series)>,
}

impl Results {
    pub fn open(directory: &Path) -> Result<Self> {
        fs::create_dir_all(directory)?;
        let path = directory.join("results.json");
        let saved = match path.exists() {
            true => serde_json::from_slice(&fs::read(&path)?)
                .with_context(|| format!("reading {}", path.display()))?,
            false => Saved::default(),
        };
        Ok(Self {
            path,
            machines: saved.machines,
            series: saved.series.into_iter().collect(),
        })
    }

    pub fn describe_machine(&mut self, emulated: bool, portway: Option<&Path>) -> Result<()> {
        let version = |program| {
            let output = Command::new(program).arg("--version").output()?;
            anyhow::Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
        };
        let processors = fs::read_to_string("/proc/cpuinfo")?;
        let mut models = processors
            .lines()
            .filter(|line| line.starts_with("model name"));
        let model = models.next().and_then(|line| line.split(": ").nth(1));
        // Such as `release` or `debug`.
        let build = portway.and_then(|path| path.parent()?.file_name()?.to_str());
        let line = format!(
            "{} × {}, Linux {}, {}, {} ({}), kube-proxy of {}",
            std::thread::available_parallelism()?,
            model.unwrap_or("CPU"),
            fs::read_to_string("/proc/sys/kernel/osrelease")?.trim(),
            version("nft")?,
            version("portway")?,
            build.unwrap_or("debug"),
            version("kube-proxy")?,
        );
        let place = if emulated { "Emulated" } else { "Native" };
        self.machines.insert(place.to_owned(), line);
        Ok(())
    }

    /// Replaces the series of each figure that has samples.
    pub fn add(&mut self, key: impl Fn(Figure) -> Key, samples: &[(Figure, f64)]) -> Result<()> {
        let figures: BTreeSet<_> = samples.iter().map(|(figure, _)| *figure).collect();
        figures.into_iter().try_for_each(|figure| {
            let own = samples.iter().filter(|(other, _)| *other == figure);
            self.set(
                key(figure),
                Series::Samples(own.map(|sample| sample.1).collect()),
            )
        })
    }

    pub fn set(&mut self, key: Key, series: Series) -> Result<()> {
        println!("  {}: {}", key.figure.title(), series.summary(key.figure));
        self.series.insert(key, series);
        let saved = Saved {
            machines: self.machines.clone(),
            series: self.series.clone().into_iter().collect(),
        };
        // An interrupted run must not cost the figures that it has already taken.
        let draft = self.path.with_extension("new");
        fs::write(&draft, serde_json::to_vec(&saved)?)?;
        Ok(fs::rename(draft, &self.path)?)
    }

    /// The distinct values that the keys have for something.
    pub fn distinct<T: Ord>(&self, part: impl Fn(&Key) -> Option<T>) -> BTreeSet<T> {
        self.series.keys().filter_map(part).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_summary_gives_the_median_and_the_spread_in_one_unit() {
        let summary = |samples| Series::Samples(samples).summary(Figure::Change);
        assert_eq!(summary(vec![1.5, 0.002, 0.03]), "30.0 ms (2.00–1500, n=3)");
        let many = (1..=200).map(f64::from).collect();
        assert_eq!(summary(many), "100 s (1.00–200, n=200), p99 198 s");
    }
}
