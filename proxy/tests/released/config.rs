//! `portway::config` as released.

use std::fmt::{Debug, Display};
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Args, FromArgMatches};
use ipnet::IpNet;
use portway::config::{
    Config, Error, Flags, Host, LogFormat, Logging, Mode, Servers, write_defaults,
};
use portway::model::Policy;
use portway_ipvs::Timeouts;
use serde_json::Value;
use tracing_subscriber::Registry;
use tracing_subscriber::fmt::format::{DefaultFields, FormatEvent};

structs! {
    Servers { healthz: Option<SocketAddr>, metrics: Option<SocketAddr>, hard_fail: bool }
    Logging { verbosity: u32, format: LogFormat }
    Host { oom_score_adj: i32, conntrack_max_per_core: u32, conntrack_min: u32,
        conntrack_tcp_established: u32, conntrack_tcp_close_wait: u32,
        conntrack_tcp_be_liberal: bool, conntrack_udp: u32, conntrack_udp_stream: u32,
        strict_arp: bool, ipvs_timeouts: Timeouts, conn_reuse_mode: Option<u8> }
}

public_fields! {
    Config { policy: Policy, mode: Mode, file: Option<PathBuf>, kubeconfig: Option<PathBuf>,
        master: Option<String>, manifests: Vec<PathBuf>, sync_period: Duration,
        drain_timeout: Duration, excluded_cidrs: Vec<IpNet>, node_port_range: RangeInclusive<u16>,
        steering_mark_bit: u8, service_metrics: Option<usize>, servers: Servers, logging: Logging,
        host: Host, notices: Vec<String>, document: Value }
}

enums! {
    Mode { Auto, Ipvs, Nftables }
    LogFormat { Text, Json }
    Error { File { path: PathBuf, cause: String },
        Value { setting: String, value: String, expected: String } }
}

implements! {
    Flags: Args, Clone, Debug, Default, Eq, FromArgMatches, Send, Sync;
    Config: Clone, Debug, PartialEq, Send, Sync;
    Mode: Copy, Debug, Eq, Send, Sync;
    Servers: Copy, Debug, Eq, Send, Sync;
    Logging: Copy, Debug, Default, Eq, Send, Sync;
    LogFormat: Copy, Debug, Default, Eq, FormatEvent<Registry, DefaultFields>, Send, Sync;
    Host: Copy, Debug, Default, Eq, Send, Sync;
    Error: Debug, Display, std::error::Error, Send, Sync;
}

functions! {
    fn write_defaults(path: &Path) -> Result<(), Error>;
    fn Flags::over(this: &Flags, base: Flags) -> Flags;
    fn Flags::without_file(this: Flags) -> Flags;
    fn Flags::log_format(this: &Flags) -> LogFormat;
    fn Config::load(flags: &Flags) -> Result<Config, Error>;
    fn Config::uses_api(this: &Config) -> bool;
    fn Config::takes_over(this: &Config) -> bool;
    fn Config::has_credentials(this: &Config) -> bool;
    fn Config::steering_mark(this: &Config) -> u32;
    async fn Config::replaced(this: &Config);
    fn Config::log_notices(this: &Config);
}
