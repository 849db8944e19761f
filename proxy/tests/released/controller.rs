//! `portway::controller` as released.

use std::fmt::Debug;

use clap::FromArgMatches;
use portway::config::Config;
use portway::controller::{Args, run};

implements! {
    Args: clap::Args, Clone, Debug, FromArgMatches, Send, Sync;
}

functions! {
    async fn run(args: Args, config: Config) -> anyhow::Result<()>;
}
