//! `portway::daemon` as released.

use portway::config::Config;
use portway::daemon::{init_only, run};

functions! {
    async fn run(config: Config) -> anyhow::Result<()>;
    async fn init_only(config: &Config) -> anyhow::Result<()>;
}
