//! What every part of the lab needs: child processes, waiting and the checkout's files.

pub mod process;
pub mod wait;

use std::path::{Path, PathBuf};

/// A file of the checkout, such as `examples/demo.yaml`.
pub fn checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}
