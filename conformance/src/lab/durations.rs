//! How long each scenario took when it last passed, so that the longest can start first and no
//! run ends with one worker busy and the others idle.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;

/// Milliseconds by scenario name.
#[derive(Default)]
pub struct Durations(BTreeMap<String, u128>);

impl Durations {
    /// They only set an order, so a missing or damaged file counts as an empty one.
    pub fn load(path: &Path) -> Self {
        Self(serde_json::from_slice(&fs::read(path).unwrap_or_default()).unwrap_or_default())
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        Ok(fs::write(path, serde_json::to_string_pretty(&self.0)?)?)
    }

    pub fn record(&mut self, name: &str, duration: Duration) {
        self.0.insert(name.to_owned(), duration.as_millis());
    }

    /// Sorts the longest first, and before them those that have yet to pass.
    pub fn rank(&self, name: &str) -> Reverse<u128> {
        Reverse(self.0.get(name).copied().unwrap_or(u128::MAX))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_run_starts_with_the_unknown_and_the_longest() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("durations.json");
        let mut durations = Durations::load(&path);
        durations.record("short", Duration::from_millis(900));
        durations.record("long", Duration::from_secs(10));
        durations.save(&path).unwrap();

        let mut names = ["short", "long", "new"];
        names.sort_by_key(|name| Durations::load(&path).rank(name));
        assert_eq!(names, ["new", "long", "short"]);
    }
}
