//! Boots a kernel under QEMU, on this machine's own file tree, and runs the lab in it.

use std::fmt::Write;
use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use super::watchdog;
use crate::guest_cluster::emulator::{self, MEMORY};
use crate::support::process::Process;
use crate::support::wait::eventually;

/// The loopback address of the sealed namespace, as QEMU shows it to the guest.
pub const HOST: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 0, 2, 2));

const SOCKET: &str = "/run/virtiofs.sock";
const VERDICT: &str = "verdict";

/// Leaves the result where the stage outside the guest finds it.
pub fn record(directory: &Path, passed: bool) -> Result<()> {
    Ok(fs::write(directory.join(VERDICT), passed.to_string())?)
}

pub fn boot(kernel: &Path, firmware: &[PathBuf], directory: &Path) -> Result<bool> {
    println!("Booting a kernel with IPVS under emulation");
    let script = directory.join("guest.sh");
    fs::write(&script, start_script(kernel)?)?;
    let _files = share_files(directory)?;

    let mut qemu = emulator::qemu(kernel, firmware, &format!("lab=\"{}\"", script.display()));
    let devices = format!(
        "-object memory-backend-memfd,id=memory,size={MEMORY},share=on -numa node,memdev=memory \
         -chardev socket,id=files,path={SOCKET} -device vhost-user-fs-pci,chardev=files,tag=root \
         -netdev user,id=host,ipv6=off -device virtio-net-pci,netdev=host,romfile="
    );
    qemu.args(devices.split_whitespace());
    qemu.arg("-initrd").arg(kernel.join("initrd"));
    let mut qemu = qemu
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .spawn()
        .context("starting QEMU")?;
    let console = qemu.stdout.take().context("no console")?;
    let followed = watchdog::follow(console, watchdog::LONGEST_SILENCE, |line| {
        if !line.contains("] reboot: ") {
            println!("{line}");
        }
    });
    if followed.is_err() {
        qemu.kill()?;
    }
    qemu.wait()?;
    followed?;
    Ok(
        fs::read_to_string(directory.join(VERDICT))
            .context("the guest ended before the lab did")?
            == "true",
    )
}

fn share_files(directory: &Path) -> Result<Process> {
    let mut command = Command::new("virtiofsd");
    command.arg(format!("--socket-path={SOCKET}"));
    // The daemon that came with QEMU and its successor take different options.
    let help = Command::new("virtiofsd")
        .arg("--help")
        .output()
        .context("starting virtiofsd")?;
    if String::from_utf8_lossy(&help.stdout).contains("--shared-dir") {
        command.args(["--shared-dir=/", "--cache=always", "--sandbox=none"]);
    } else {
        command.args([
            "-o",
            "source=/",
            "-o",
            "cache=always",
            "-o",
            "sandbox=chroot",
        ]);
    }
    let daemon = Process::spawn(&mut command, &directory.join("virtiofsd.log"))?;
    eventually(|| {
        ensure!(
            Path::new(SOCKET).exists(),
            "virtiofsd did not start: {}",
            daemon.log()
        );
        Ok(())
    })?;
    Ok(daemon)
}

/// What the guest runs once it stands on our file tree: this program, with the same arguments.
fn start_script(kernel: &Path) -> Result<String> {
    let mut script = String::new();
    for (name, value) in env::vars() {
        writeln!(script, "export {name}={}", quoted(&value))?;
    }
    let command: Vec<_> = env::args().map(|argument| quoted(&argument)).collect();
    let directory = quoted(&env::current_dir()?.display().to_string());
    let kernel = quoted(&kernel.display().to_string());
    // The kernel calls the helper with an empty environment.
    writeln!(
        script,
        r#"export {stage}=guest
        printf '#!/bin/sh\nLD_LIBRARY_PATH="%s" exec "%s" -d "%s" "$@"\n' "$LD_LIBRARY_PATH" "$(IFS=:; for d in $PATH; do [ -x "$d/modprobe" ] && echo "$d/modprobe" && break; done)" {kernel} >/run/modprobe
        chmod +x /run/modprobe
        echo /run/modprobe >/proc/sys/kernel/modprobe
        PATH=/run:$PATH
        /run/modprobe -a virtio_net veth bridge br_netfilter nf_conntrack ip_vs sctp dummy ip_vs_rr nf_conntrack_netlink nfnetlink_log \
            nft_ct nft_nat nft_masq nft_chain_nat nft_fib_inet nft_reject_inet nft_numgen nft_hash nft_connlimit
        /run/busybox mount -t cgroup2 cgroup /sys/fs/cgroup
        ip link set lo up
        ip link set eth0 up
        ip address add 10.0.2.15/24 dev eth0
        cd {directory} && {command}
        stty -echo # returns once the console has drained
        /run/busybox reboot -f"#,
        stage = super::STAGE,
        command = command.join(" "),
    )?;
    Ok(script)
}

fn quoted(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}
