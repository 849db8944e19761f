//! `portway::host` as released.

use portway::config::Config;
use portway::host::{
    connect_ipvs, ipvs_can_masquerade, preload_schedulers, prepare_scheduler, tune, tune_allocator,
};
use portway_ipvs::{Client, Scheduler};

functions! {
    fn tune_allocator();
    async fn connect_ipvs() -> Result<Client, portway_ipvs::Error>;
    fn ipvs_can_masquerade() -> bool;
    async fn preload_schedulers();
    async fn prepare_scheduler(scheduler: Scheduler) -> bool;
    async fn tune(config: &Config, ipvs: Option<&mut Client>) -> bool;
}
