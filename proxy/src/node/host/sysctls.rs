//! Reads and writes kernel settings, and explains a refusal.

use std::{
    fmt::Display,
    fs::{self, OpenOptions},
    io::{self, ErrorKind, Write},
    path::{Path, PathBuf},
};

use tracing::{info, warn};

pub(crate) struct Sysctls {
    root: PathBuf,
    all_set: bool,
}

impl Sysctls {
    /// `root` holds `proc` and `sys`.
    pub fn under(root: impl Into<PathBuf>) -> Self {
        Self {
            root: root.into(),
            all_set: true,
        }
    }

    pub fn all_set(&self) -> bool {
        self.all_set
    }

    pub fn text(&self, name: &str) -> Option<String> {
        read(&self.path(name))
    }

    pub fn number(&self, name: &str) -> Option<u64> {
        self.text(name)?.parse().ok()
    }

    pub fn is_writable(&self, name: &str) -> bool {
        OpenOptions::new().write(true).open(self.path(name)).is_ok()
    }

    /// `effect` says what happens if the value cannot be set.
    pub fn set(&mut self, name: &str, value: u64, effect: &str) -> bool {
        let set = ensure(&self.path(name), name, value, effect);
        self.all_set &= set;
        set
    }

    pub fn raise_conntrack_buckets(&mut self, buckets: u64) {
        let path = self
            .root
            .join("sys/module/nf_conntrack/parameters/hashsize");
        if read(&path).and_then(|text| text.parse().ok()) < Some(buckets) {
            let effect = "lookups in a full table will be slower";
            self.all_set &= ensure(&path, "nf_conntrack hashsize", buckets, effect);
        }
    }

    /// It ends with the process, so a failure does not count against `--init-only`.
    pub fn set_oom_score(&self, score: i32) {
        let effect = "the proxy may be killed early when memory runs out";
        ensure(
            &self.root.join("proc/self/oom_score_adj"),
            "oom_score_adj",
            score,
            effect,
        );
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.join("proc/sys").join(name.replace('.', "/"))
    }
}

fn read(path: &Path) -> Option<String> {
    fs::read_to_string(path).ok().map(|text| text.trim().into())
}

/// Writes only a value that differs, so a read-only `/proc/sys` that is already right is fine.
fn ensure(path: &Path, name: &str, value: impl Display, effect: &str) -> bool {
    let (value, current) = (value.to_string(), read(path));
    if current.as_ref() == Some(&value) {
        return true;
    }
    let file = OpenOptions::new().write(true).truncate(true).open(path);
    let result = file.and_then(|mut file| file.write_all(value.as_bytes()));
    match &result {
        Ok(()) => info!(was = current, "set {name} to {value}"),
        Err(error) => warn!(
            current,
            "cannot set {name} to {value}: {}. Until then {effect}",
            remedy(error)
        ),
    }
    result.is_ok()
}

fn remedy(error: &io::Error) -> String {
    match error.kind() {
        ErrorKind::ReadOnlyFilesystem | ErrorKind::PermissionDenied => {
            "it is read-only here; set it on the node, or run portway privileged (for a sysctl, --init-only is enough)".into()
        }
        ErrorKind::NotFound => "this kernel or namespace does not have it".into(),
        _ => error.to_string(),
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub fn fake_kernel(values: &[(&str, &str)]) -> (tempfile::TempDir, Sysctls) {
        let root = tempfile::tempdir().unwrap();
        let sysctls = Sysctls::under(root.path());
        for (name, value) in values {
            let path = sysctls.path(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{value}\n")).unwrap();
        }
        (root, sysctls)
    }

    #[test]
    fn a_missing_setting_fails_without_stopping_the_next() {
        let (_root, mut sysctls) = fake_kernel(&[("net.b", "100")]);
        assert!(!sysctls.set("net.a", 1, ""));
        assert!(sysctls.set("net.b", 1, ""));
        assert_eq!(
            (sysctls.number("net.b"), sysctls.all_set()),
            (Some(1), false)
        );
    }
}
