//! Runs the programs that checks ask.

use std::{io, process::Stdio, time::Duration};

use tokio::process::Command;

const PATIENCE: Duration = Duration::from_secs(30);

/// Its standard output, or the first line of its complaint.
pub(super) async fn run(program: &str, arguments: &[&str]) -> io::Result<String> {
    let mut command = Command::new(program);
    command.args(arguments).stdin(Stdio::null());
    let output = tokio::time::timeout(PATIENCE, command.kill_on_drop(true).output()).await??;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).into());
    }
    let complaint = String::from_utf8_lossy(&output.stderr);
    let first = complaint.lines().next().map(str::to_owned);
    Err(io::Error::other(first.unwrap_or(output.status.to_string())))
}
