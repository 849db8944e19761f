//! Scripts that run beside the control plane.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

/// Runs a script in the lab's own namespace, with `paths` as `$1` and so on.
pub fn shell(script: &str, paths: &[&Path]) -> Result<String> {
    let mut sh = Command::new("sh");
    let output = sh.args(["-ec", script, "sh"]).args(paths).output()?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "`{script}` failed: {complaint}");
    Ok(String::from_utf8(output.stdout)?)
}
