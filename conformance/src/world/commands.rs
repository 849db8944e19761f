//! Running portway's commands on a host, as an operator would.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::net::Host;

impl Host {
    /// Runs `portway` with these words as arguments, requires the exit code, and returns all that
    /// it printed.
    pub fn portway(&self, arguments: &str, code: i32) -> Result<String> {
        self.exits_with(&format!("portway {arguments}"), code)
            .map(|(stdout, stderr)| stdout + &stderr)
    }

    /// As [`Self::portway`], with `-o json`.
    pub fn portway_json(&self, arguments: &str, code: i32) -> Result<Value> {
        let (stdout, _) = self.exits_with(&format!("portway {arguments} -o json"), code)?;
        serde_json::from_str(&stdout).with_context(|| format!("not JSON: {stdout}"))
    }

    /// Runs a line of plain words, and returns its standard output and error.
    pub fn exits_with(&self, line: &str, code: i32) -> Result<(String, String)> {
        let output = self.output(&line.split_whitespace().collect::<Vec<_>>())?;
        ensure!(
            output.code == Some(code),
            "`{line}` exited with {:?}, not {code}:\n{}{}",
            output.code,
            output.stdout,
            output.stderr
        );
        Ok((output.stdout, output.stderr))
    }
}

/// Requires a line of `text` that has all of `words`.
pub fn has_line(text: &str, words: &[&str]) -> Result<()> {
    let has_all = |line: &str| words.iter().all(|word| line.contains(word));
    ensure!(text.lines().any(has_all), "no line has {words:?}:\n{text}");
    Ok(())
}

/// The items of a JSON list; none of anything else.
pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}
