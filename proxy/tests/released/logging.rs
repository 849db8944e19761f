//! `portway::logging` as released.

use portway::config::{LogFormat, Logging};
use portway::logging::{fatal, init};

functions! {
    fn init(logging: &Logging, quiet: bool);
    fn fatal(format: LogFormat, error: &anyhow::Error);
}
