//! The benchmark and the soak: proxies under many Services, timed by packets.
//!
//! The [`loader`] grows one [`dataset`] in the API server. For each size and proxy, a [`session`]
//! starts the proxy on an empty [`rig`] and measures it. [`results`] keeps the samples, from which
//! [`report`], [`ratios`] and [`chart`] are written.

mod backend;
mod changes;
mod chart;
mod connections;
mod dataset;
mod loader;
mod options;
mod probe;
mod probing;
mod ratios;
mod report;
mod results;
mod rig;
mod session;
mod soak;
mod storage;
mod usage;

use std::fs;
use std::net::IpAddr;
use std::path::Path;

use anyhow::Result;
use serde_json::json;

pub use loader::serve as start_loader;

use crate::cluster::Api;
use crate::world::Kind;
use dataset::{Dataset, Name};
use options::Part;
use results::Results;

/// What the lab can do in place of scenarios.
#[derive(clap::Subcommand)]
pub enum Job {
    /// Measure portway beside kube-proxy. Start it through hack/bench
    #[command(hide = true)]
    Bench(options::BenchOptions),
    /// Change Services without pause, and fail on a leak. Start it through hack/soak
    #[command(hide = true)]
    Soak(soak::SoakOptions),
}

/// Where a job runs.
pub struct Lab<'a> {
    pub api: &'a Api,
    /// The host of the API server and the loader.
    pub control_plane: IpAddr,
    pub logs: &'a Path,
    /// The binary under test, unless it was built with the lab.
    pub portway: Option<&'a Path>,
    pub emulated: bool,
}

impl Job {
    /// Does the job at once if it needs no lab, and returns whether that was so.
    pub fn shortcut(&self, emulated: bool) -> Result<bool> {
        let Self::Bench(options) = self else {
            return Ok(false);
        };
        if options.report {
            let results = Results::open(&options.results)?;
            print!("{}", publish(&results, &options.results)?);
        }
        Ok(options.report || options.sessions(emulated, true).is_empty())
    }

    /// Returns whether everything could be measured, or the soak passed.
    pub fn run(&self, lab: &Lab) -> Result<bool> {
        match self {
            Self::Bench(options) => benchmark(options, lab),
            Self::Soak(options) => soak::run(options, lab),
        }
    }
}

fn benchmark(options: &options::BenchOptions, lab: &Lab) -> Result<bool> {
    let mut results = Results::open(&options.results)?;
    results.describe_machine(lab.emulated, lab.portway)?;
    let dataset = Dataset::new(lab.api);
    let mut complete = true;
    let mut check = |outcome: Result<()>, results: &Results| {
        if let Err(error) = outcome {
            println!("error: {error:#}");
            complete = false;
        }
        publish(results, &options.results)
    };
    let plans = options.sessions(lab.emulated, has_ipvs());
    for plans in plans.chunk_by(|a, b| a.shape == b.shape) {
        let shape = plans[0].shape;
        loader::load(lab.control_plane, shape)?;
        if options.external_ip {
            let patch = json!({ "spec": { "externalIPs": ["198.18.0.1"] } });
            dataset.patch_service(&Name::of(0), patch)?;
        }
        let together = Vec::from_iter(
            plans
                .iter()
                .filter(|plan| plan.parts.contains(&Part::Connect)),
        );
        if !together.is_empty() {
            println!("{shape}, connections");
            let outcome = session::run_together(&together, options, lab, &dataset, &mut results);
            check(outcome, &results)?;
        }
        for plan in plans
            .iter()
            .filter(|plan| plan.parts != [Part::Connect].into())
        {
            println!("{shape}, {}", results::title(plan.proxy));
            let outcome = session::run(plan, options, lab, &dataset, &mut results);
            check(outcome, &results)?;
        }
    }
    Ok(complete)
}

/// Writes the tables and the chart, and returns the tables.
fn publish(results: &Results, directory: &Path) -> Result<String> {
    let text = report::markdown(results);
    fs::write(directory.join("report.md"), &text)?;
    fs::write(directory.join("chart.svg"), chart::svg(results))?;
    Ok(text)
}

fn has_ipvs() -> bool {
    Path::new("/proc/net/ip_vs").exists()
}

/// portway on the path that it would choose here.
fn default_portway() -> Kind {
    if has_ipvs() {
        Kind::Portway
    } else {
        Kind::PortwayNftables
    }
}
