//! `portway::doctor` as released.

use std::fmt::Debug;

use portway::config::Config;
use portway::doctor::{Finding, Level, examine};
use portway::inspect::ProxyView;
use serde::Serialize;

structs! {
    Finding { check: &'static str, level: Level, message: String, remedy: Option<String>,
        commands: Vec<String> }
}

enums! {
    Level { Ok, Skip, Warn, Fail }
}

implements! {
    Level: Copy, Debug, Eq, Serialize, Send, Sync;
    Finding: Clone, Debug, Serialize, Send, Sync;
}

functions! {
    async fn examine(config: &Config, proxy: &Result<ProxyView, portway::control::Error>)
        -> Vec<Finding>;
}
