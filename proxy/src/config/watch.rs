//! Notices that the configuration file has changed.

use std::{path::Path, time::Duration};

use super::file::read_bytes;

const INTERVAL: Duration = Duration::from_secs(1);

/// Resolves once the file's content differs from what it is at this call.
///
/// Comparing content sees through every way to replace a file, such as the kubelet's swap of a
/// symbolic link higher up. A missing, empty or half-written file does not count, since a restart
/// could only fail on it.
pub fn changed(path: &Path) -> impl Future<Output = ()> + Send + use<> {
    changed_within(path, INTERVAL)
}

fn changed_within(path: &Path, interval: Duration) -> impl Future<Output = ()> + Send + use<> {
    let path = path.to_owned();
    let read = move || read_bytes(&path).ok().filter(|bytes| !bytes.is_empty());
    let original = read();
    async move {
        let mut previous = None;
        loop {
            tokio::time::sleep(interval).await;
            let current = read();
            if current.is_some() && current != original && current == previous {
                return;
            }
            previous = current;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::symlink};

    use tokio::time::timeout;

    use super::*;

    #[tokio::test]
    async fn only_new_content_behind_a_swapped_link_is_a_change() {
        let volume = tempfile::tempdir().unwrap();
        let at = |name: &str| volume.path().join(name);
        let publish = |version: &str, content: &str| {
            fs::create_dir(at(version)).unwrap();
            fs::write(at(version).join("config.conf"), content).unwrap();
            symlink(version, at("..data_tmp")).unwrap();
            fs::rename(at("..data_tmp"), at("..data")).unwrap();
        };
        publish("..1", "mode: ipvs");
        symlink("..data/config.conf", at("config.conf")).unwrap();
        let mut change = Box::pin(changed_within(&at("config.conf"), Duration::from_millis(1)));

        for (version, content) in [("..2", "mode: ipvs"), ("..3", "")] {
            publish(version, content);
            assert!(
                timeout(Duration::from_millis(50), &mut change)
                    .await
                    .is_err()
            );
        }
        publish("..4", "mode: nftables");
        timeout(Duration::from_secs(30), change).await.unwrap();
    }
}
