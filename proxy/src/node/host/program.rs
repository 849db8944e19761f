//! Asks the node's own programs, such as `nft` and `iptables`.

use std::{io, time::Duration};

use portway_nft::process;

const TIMEOUT: Duration = Duration::from_secs(30);

/// A program's standard output, or the first line of its complaint.
pub(crate) async fn output_of(program: &str, arguments: &[&str]) -> io::Result<String> {
    feed(program, arguments, &[]).await
}

/// As [`output_of`], with something on its standard input.
pub(super) async fn feed(program: &str, arguments: &[&str], input: &[u8]) -> io::Result<String> {
    let output = process::run(program, arguments, input, TIMEOUT).await?;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).into());
    }
    let complaint = String::from_utf8_lossy(&output.stderr);
    let first = complaint.lines().next().map(str::to_owned);
    Err(io::Error::other(first.unwrap_or(output.status.to_string())))
}
