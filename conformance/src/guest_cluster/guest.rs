//! A guest that runs from a disk, and a root shell on it.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

use super::file_tree::FileTree;
use super::network::{TAP, node_ips};
use super::shell::shell;
use super::{Materials, emulator};
use crate::net::LAN;
use crate::support::checkout;
use crate::support::process::Process;
use crate::support::wait::{eventually, timeout};

/// The shell asks for no password, since only the sealed namespace can reach it.
const SHELL_PORT: u16 = 23;
/// The image of the workload, which also serves for sandboxes.
pub const RELAY_IMAGE: &str = "localhost/relay:lab";

pub struct Guest {
    _qemu: Process,
}

/// What becomes of the guest's writes.
pub enum DiskWrites {
    Kept,
    Discarded,
}

impl Guest {
    /// Boots with `files` laid over the disk, starts containerd, and imports what `/images` holds.
    pub fn boot(
        materials: &Materials,
        (disk, writes): (&Path, DiskWrites),
        files: FileTree,
        console: &Path,
    ) -> Result<Self> {
        let initramfs = initramfs(materials, files)?;
        let address = format!("address={}/{}", node_ips().v4, LAN.v4.prefix_len());
        let mut qemu = emulator::qemu(&materials.kernel, &materials.firmware, &address);
        qemu.arg("-initrd").arg(initramfs.path());
        let snapshot = match writes {
            DiskWrites::Kept => "off",
            DiskWrites::Discarded => "on",
        };
        // QEMU's options take a comma doubled.
        let disk = disk.display().to_string().replace(',', ",,");
        qemu.arg("-drive").arg(format!(
            "file={disk},format=raw,if=virtio,cache=unsafe,snapshot={snapshot}"
        ));
        let link = format!(
            "-netdev tap,id=lan,ifname={TAP},script=no,downscript=no -device virtio-net-pci,netdev=lan,romfile="
        );
        let qemu = Process::spawn(qemu.args(link.split(' ')), console)?;
        eventually(|| match qemu.is_running() {
            true => connect().map(drop),
            false => Ok(()),
        })?;
        ensure!(qemu.is_running(), "the guest ended: {}", qemu.log());

        let guest = Self { _qemu: qemu };
        guest.sh("mount --make-rshared /; echo +cpu >/sys/fs/cgroup/cgroup.subtree_control")?;
        // Ahead of the kubelet and the pods, since it allows a container's exit a fixed 10 s.
        guest.start_daemon("containerd", "", 300)?;
        eventually(|| guest.sh("test -S /run/containerd/containerd.sock"))?;
        guest
            .sh("for image in /images/*; do ctr -n k8s.io images import $image; rm $image; done")?;
        Ok(guest)
    }

    /// Runs a script that stops at its first failure, and returns all that it printed.
    pub fn sh(&self, script: &str) -> Result<String> {
        let converse = || {
            let mut stream = connect()?;
            stream.set_read_timeout(Some(timeout()))?;
            let request = format!(
                "export PATH=/usr/bin:/bin:/sbin; (set -e\n{script}\n) </dev/null 2>&1; printf '\\n%d' $?; exit\n"
            );
            stream.write_all(request.as_bytes())?;
            let mut answer = Vec::new();
            stream.read_to_end(&mut answer)?;
            anyhow::Ok(String::from_utf8_lossy(&answer).into_owned())
        };
        let answer = converse().with_context(|| format!("running `{script}` on the node"))?;
        let (output, status) = answer.rsplit_once('\n').unwrap_or((&answer, "nothing"));
        ensure!(
            status == "0",
            "`{script}` on the node exited with {status}: {output}"
        );
        Ok(output.to_owned())
    }

    /// Writes a text file under a hidden name first, so that nothing reads half of it.
    pub fn write(&self, folder: &str, name: &str, text: &str) -> Result<()> {
        self.sh(&format!(
            "mkdir -p {folder}; cd {folder}; cat >.new <<'END'\n{text}\nEND\nmv .new {name}"
        ))
        .map(drop)
    }

    /// Starts a program in a cgroup of its own, as systemd would, with this share of the processors.
    pub fn start_daemon(&self, program: &str, arguments: &str, weight: u16) -> Result<()> {
        self.sh(&format!(
            "cgroup=/sys/fs/cgroup/{program}; mkdir $cgroup; echo {weight} >$cgroup/cpu.weight; echo 0 >$cgroup/cgroup.procs
            setsid {program} {arguments} >/var/log/{program}.log 2>&1 &"
        ))
        .map(drop)
    }
}

fn connect() -> Result<TcpStream> {
    let address = SocketAddr::new(node_ips().v4, SHELL_PORT);
    Ok(TcpStream::connect_timeout(
        &address,
        Duration::from_secs(20),
    )?)
}

fn initramfs(materials: &Materials, mut files: FileTree) -> Result<NamedTempFile> {
    let inittab = format!("::respawn:/bin/nc -ll -p {SHELL_PORT} -e /bin/sh\n");
    files.write("etc/inittab", inittab);
    files.write("etc/containerd/config.toml", containerd_configuration());
    let files = files.build()?;

    let mut tree = FileTree::default();
    tree.copy(&materials.busybox(), "bin/busybox")?;
    tree.copy(&checkout("hack/lib/node-init"), "init")?;
    tree.folders(&["dev", "disk"]);
    let (tree, archive) = (tree.build()?, NamedTempFile::new()?);
    shell(
        r#"cd "$1"; cp -a "$2" files; cp "$3"/lib/modules/*/kernel/drivers/block/virtio_blk.ko .
        find . | bin/busybox cpio -o -H newc >"$4""#,
        &[tree.path(), files.path(), &materials.kernel, archive.path()],
    )?;
    Ok(archive)
}

fn containerd_configuration() -> String {
    let timeouts = ["shim.cleanup", "shim.load", "shim.shutdown", "task.state"]
        .map(|name| format!("'io.containerd.timeout.{name}' = '60s'\n"))
        .concat();
    format!(
        "version = 2
        [plugins.'io.containerd.grpc.v1.cri']
        sandbox_image = '{RELAY_IMAGE}'
        stats_collect_period = 600
        [timeouts]
        {timeouts}"
    )
}
