//! The `process_*` metrics of Prometheus' own clients, and the log's losses, read at each scrape.

use std::{fmt, fs, time::SystemTime};

use nix::sys::{
    resource::{Resource, UsageWho, getrlimit, getrusage},
    time::TimeValLike,
};
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric},
    metrics::{MetricType, counter::ConstCounter, gauge::ConstGauge},
};

use super::{log_queue, metrics::unix_seconds};

#[derive(Debug)]
pub(super) struct Process {
    pub started: SystemTime,
}

impl Collector for Process {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        if let Ok(usage) = getrusage(UsageWho::RUSAGE_SELF) {
            let seconds = (usage.user_time() + usage.system_time()).num_microseconds() as f64 / 1e6;
            let help = "User and system CPU time.";
            let metric = encoder.encode_descriptor(
                "process_cpu_seconds",
                help,
                None,
                MetricType::Counter,
            )?;
            ConstCounter::new(seconds).encode(metric)?;
        }
        let (name, help) = (
            "portway_log_lines_dropped",
            "Log lines that standard error did not take.",
        );
        let metric = encoder.encode_descriptor(name, help, None, MetricType::Counter)?;
        ConstCounter::new(log_queue::dropped_lines()).encode(metric)?;
        let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
        let number = |key: &str| {
            let line = status.lines().find_map(|line| line.strip_prefix(key))?;
            line.split_whitespace().next()?.parse::<f64>().ok()
        };
        let bytes = |key| number(key).map(|kibibytes| kibibytes * 1024.0);
        let limit = |resource| getrlimit(resource).ok().map(|(soft, _)| soft as f64);
        let open_files = fs::read_dir("/proc/self/fd")
            .ok()
            .map(|files| files.count() as f64);
        for (name, help, value) in [
            (
                "process_resident_memory_bytes",
                "Resident memory.",
                bytes("VmRSS:"),
            ),
            (
                "process_virtual_memory_bytes",
                "Virtual memory.",
                bytes("VmSize:"),
            ),
            (
                "process_virtual_memory_max_bytes",
                "Limit on virtual memory.",
                limit(Resource::RLIMIT_AS),
            ),
            ("process_threads", "Threads.", number("Threads:")),
            ("process_open_fds", "Open file descriptors.", open_files),
            (
                "process_max_fds",
                "Limit on open file descriptors.",
                limit(Resource::RLIMIT_NOFILE),
            ),
            (
                "process_start_time_seconds",
                "When the process started.",
                Some(unix_seconds(self.started)),
            ),
        ] {
            if let Some(value) = value {
                let metric = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
                ConstGauge::new(value).encode(metric)?;
            }
        }
        Ok(())
    }
}
