//! The node's disk, with its programs and with every image but portway's already imported.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::json;
use tempfile::TempDir;

use super::Materials;
use super::file_tree::{FileTree, on_path};
use super::guest::{DiskWrites, Guest, RELAY_IMAGE};
use super::kubeadm::{COREDNS_IMAGE, KUBE_PROXY_IMAGE};
use super::shell::shell;

#[derive(Hash)]
struct Image {
    name: &'static str,
    entrypoint: &'static str,
    files: FileTree,
}

/// Returns the cached disk, and makes it first if any of its files has changed.
pub fn prepare(materials: &Materials, logs: &Path) -> Result<PathBuf> {
    let (files, images) = (node_files(materials)?, images()?);
    let mut hasher = DefaultHasher::new();
    (&files, &images).hash(&mut hasher);
    let disk = (materials.cache).join(format!("{:016x}.img", hasher.finish()));
    if disk.exists() {
        return Ok(disk);
    }

    println!("Making the node's disk, which later runs use again");
    if materials.cache.exists() {
        fs::remove_dir_all(&materials.cache)?;
    }
    fs::create_dir_all(&materials.cache)?;
    let (top, unfinished) = (files.build()?, disk.with_extension("new"));
    for (index, image) in images.iter().enumerate() {
        image.pack(&top.path().join(format!("images/{index}.tar")))?;
    }
    shell(
        r#"mke2fs -q -t ext4 -E lazy_itable_init=0 -d "$1" "$2" 3G"#,
        &[top.path(), &unfinished],
    )?;
    let (drive, console) = ((&*unfinished, DiskWrites::Kept), logs.join("disk.log"));
    Guest::boot(materials, drive, FileTree::default(), &console)?.sh("sync")?;
    fs::rename(unfinished, &disk)?;
    Ok(disk)
}

fn node_files(materials: &Materials) -> Result<FileTree> {
    let mut tree = FileTree::default();
    let packaged = |folder: &str, names: &[&str]| -> Vec<_> {
        let folder = materials.packages.join(folder);
        names.iter().map(|name| folder.join(name)).collect()
    };
    tree.folders(&["dev", "images", "proc", "run", "sys", "tmp", "var/log"]);
    tree.link("var/run", "/run");
    tree.copy(&materials.kernel.join("lib/modules"), "lib/modules")?;
    tree.copy(&materials.busybox(), "bin/busybox")?;
    // busybox's own shell would prefer its applets to the real programs.
    tree.link("bin/sh", "/usr/bin/dash");
    tree.link("sbin/modprobe", "/usr/bin/modprobe");
    let tools = [
        "dash", "ip", "ipvsadm", "kubelet", "modprobe", "mount", "nft", "umount",
    ];
    tree.programs("usr/bin", &on_path(&tools)?)?;
    tree.iptables()?;

    let runtime = ["containerd", "containerd-shim-runc-v2", "ctr"];
    tree.programs("usr/bin", &packaged("usr/bin", &runtime))?;
    tree.programs("usr/bin", &packaged("usr/sbin", &["runc"]))?;
    let plugins = ["bridge", "host-local", "loopback", "portmap"];
    tree.programs("opt/cni/bin", &packaged("usr/lib/cni", &plugins))?;
    let parser = ["sbin", "usr/sbin"].map(|folder| packaged(folder, &["apparmor_parser"]));
    let parser = parser.iter().find(|paths| paths[0].exists());
    tree.programs("sbin", parser.context("no apparmor_parser")?)?;
    // Without the file the parser warns, and containerd cannot read its version.
    tree.write("etc/apparmor/parser.conf", "");
    Ok(tree)
}

/// No registry can be reached, so they are made of this machine's programs.
fn images() -> Result<Vec<Image>> {
    let [mut relay, mut kube_proxy, mut coredns] = <[FileTree; 3]>::default();
    let program = on_path(&["relay"])?;
    // By its contents, since every run has a new copy.
    relay.write("relay", fs::read(&program[0])?);
    relay.libraries(&program)?;
    kube_proxy.programs("usr/local/bin", &on_path(&["kube-proxy"])?)?;
    kube_proxy.iptables()?;
    coredns.programs("", &on_path(&["coredns"])?)?;
    let images = [
        (RELAY_IMAGE, "/relay", relay),
        (KUBE_PROXY_IMAGE, "/usr/local/bin/kube-proxy", kube_proxy),
        (COREDNS_IMAGE, "/coredns", coredns),
    ];
    let image = |(name, entrypoint, files)| Image {
        name,
        entrypoint,
        files,
    };
    Ok(images.map(image).into())
}

impl Image {
    /// Writes an archive as `docker save` does, with one layer.
    fn pack(&self, archive: &Path) -> Result<()> {
        let (files, parts) = (self.files.build()?, TempDir::new()?);
        let sum = shell(
            r#"tar -C "$1" -c . | tee "$2/layer.tar" | sha256sum | cut -d' ' -f1"#,
            &[files.path(), parts.path()],
        )?;
        let config = json!({
            "architecture": "amd64", "os": "linux",
            "config": { "Entrypoint": [self.entrypoint], "Env": ["PATH=/usr/bin"] },
            "rootfs": { "type": "layers", "diff_ids": [format!("sha256:{}", sum.trim())] },
        });
        let manifest =
            json!([{ "Config": "config.json", "RepoTags": [self.name], "Layers": ["layer.tar"] }]);
        fs::write(parts.path().join("config.json"), config.to_string())?;
        fs::write(parts.path().join("manifest.json"), manifest.to_string())?;
        shell(r#"cd "$1"; tar -cf "$2" *"#, &[parts.path(), archive]).map(drop)
    }
}
