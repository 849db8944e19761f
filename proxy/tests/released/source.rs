//! `portway::source` as released.

use std::fmt::{Debug, Display};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Instant;

use kube::Client;
use portway::model::{Annotations, Kind, Object, Probe, ServicePort, Update, Warning};
use portway::source::annotations::{MAX_ITEMS, MAX_VALUE_BYTES, is_meant_for_us};
use portway::source::api::Api;
use portway::source::manifests::{Error, read, watch};
use portway::telemetry::Metrics;
use tokio::sync::mpsc::Sender;

constants! {
    MAX_VALUE_BYTES: usize;
    MAX_ITEMS: usize;
}

structs! {
    Error { path: PathBuf, line: Option<u64>, cause: String }
}

implements! {
    Api: Clone, Send, Sync;
    Error: Clone, Debug, Display, Eq, std::error::Error, Send, Sync;
}

functions! {
    fn portway::source::annotations::probe::parse(text: &str) -> (Option<Probe>, Vec<String>);
    fn is_meant_for_us(key: &str) -> bool;
    fn portway::source::annotations::parse['a](annotations: impl IntoIterator<Item = (&'a str, Option<&'a str>)>,
        ports: &[ServicePort]) -> (Option<Annotations>, Vec<Warning>);
    async fn Api::check(this: &Api) -> anyhow::Result<()>;
    async fn Api::configure(kubeconfig: Option<&Path>, master: Option<&str>) -> anyhow::Result<Api>;
    fn Api::measured(this: Api, metrics: &Metrics) -> Api;
    fn Api::client(this: &Api) -> Client;
    fn Api::server(this: &Api) -> (String, u16);
    async fn Api::addresses(this: &Api) -> std::io::Result<Vec<SocketAddr>>;
    fn Api::last_contact(this: &Api) -> Option<Instant>;
    async fn Api::watch(this: &Api, kinds: &[Kind], updates: Sender<Update>);
    async fn watch(paths: Vec<PathBuf>, updates: Sender<Update>);
    fn read(paths: &[PathBuf]) -> Result<Vec<Object>, Error>;
}
