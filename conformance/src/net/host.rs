//! A network namespace, and running code or programs inside it.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};

use super::Pair;
use crate::support::process::Process;
use crate::support::wait::{block_on, eventually, timeout};

const OWN_NAMESPACE: &str = "/proc/thread-self/ns/net";

/// A node, a pod or a machine outside the cluster. It lasts until its last clone is dropped.
#[derive(Clone)]
pub struct Host {
    pub name: String,
    /// Its main addresses.
    pub ips: Pair,
    /// The Kubernetes node that it is, or runs on.
    pub node: Option<&'static str>,
    namespace: Arc<File>,
}

/// What a finished program wrote.
#[derive(Debug)]
pub struct Output {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Host {
    /// A namespace with only a loopback link; `ips` are assigned when it is plugged in.
    pub fn new(name: &str, ips: Pair) -> Result<Self> {
        let home = File::open(OWN_NAMESPACE)?;
        unshare(CloneFlags::CLONE_NEWNET).context("creating a network namespace")?;
        let namespace = File::open(OWN_NAMESPACE);
        setns(home, CloneFlags::CLONE_NEWNET)?;
        let host = Self {
            name: name.to_owned(),
            ips,
            node: None,
            namespace: Arc::new(namespace?),
        };
        host.sysctls(&[
            // Addresses work at once, and links stay quiet.
            ("net.ipv6.conf.all.accept_dad", "0"),
            ("net.ipv6.conf.default.accept_dad", "0"),
            ("net.ipv6.conf.default.router_solicitations", "0"),
            // A packet sent before its frontend is programmed would draw a redirect around the node.
            ("net.ipv4.conf.all.accept_redirects", "0"),
            ("net.ipv4.conf.default.accept_redirects", "0"),
            ("net.ipv6.conf.default.accept_redirects", "0"),
            // A suppressed ICMP error would make a refusal look like a drop.
            ("net.ipv4.icmp_ratemask", "0"),
            ("net.ipv6.icmp.ratemask", "\n"),
        ])?;
        host.link_up("lo")?;
        Ok(host)
    }

    /// Runs `job` on this thread inside the namespace. Sockets, threads and processes that it
    /// creates stay there.
    pub fn enter<T, E: Into<anyhow::Error>>(
        &self,
        job: impl FnOnce() -> Result<T, E>,
    ) -> Result<T> {
        let home = File::open(OWN_NAMESPACE)?;
        setns(&self.namespace, CloneFlags::CLONE_NEWNET)?;
        let result = job();
        setns(home, CloneFlags::CLONE_NEWNET)?;
        result.map_err(Into::into)
    }

    /// Opens a server's socket here, waiting while its address is in use. A socket that was just
    /// closed lives on in any child that another thread is starting, until that child execs.
    pub fn bind<T>(&self, open: impl Fn() -> io::Result<T>) -> Result<T> {
        Ok(eventually(|| {
            self.enter(|| match open() {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => Err(error),
                settled => Ok(settled),
            })
        })??)
    }

    pub(super) fn descriptor(&self) -> RawFd {
        self.namespace.as_raw_fd()
    }

    /// Makes `ip netns exec NAME` work.
    pub fn publish(&self, name: &str) -> Result<()> {
        let path = Path::new("/run/netns").join(name);
        fs::create_dir_all("/run/netns")?;
        File::create(&path)?;
        self.enter(|| {
            mount(
                Some(OWN_NAMESPACE),
                &path,
                None::<&str>,
                MsFlags::MS_BIND,
                None::<&str>,
            )
        })
    }

    pub fn sysctl(&self, name: &str) -> Result<String> {
        let value = self.enter(|| fs::read_to_string(sysctl_path(name)));
        Ok(value
            .with_context(|| format!("reading {name}"))?
            .trim()
            .to_owned())
    }

    /// Sets sysctls of this namespace. Pass none that the whole machine shares.
    pub fn sysctls(&self, settings: &[(&str, &str)]) -> Result<()> {
        self.enter(|| {
            settings.iter().try_for_each(|(name, value)| {
                ensure!(
                    name.starts_with("net."),
                    "{name} would change the whole machine"
                );
                fs::write(sysctl_path(name), value).with_context(|| format!("setting {name}"))
            })
        })
    }

    /// Runs a program to its end, whatever its exit code.
    pub fn output(&self, argv: &[&str]) -> Result<Output> {
        let (program, arguments) = argv.split_first().context("no program")?;
        let mut command = tokio::process::Command::new(program);
        command
            .args(arguments)
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let output = block_on(async {
            let child = self.enter(|| command.kill_on_drop(true).spawn())?;
            anyhow::Ok(tokio::time::timeout(timeout(), child.wait_with_output()).await??)
        });
        let output = output.with_context(|| format!("running {argv:?} on {}", self.name))?;
        Ok(Output {
            code: output.status.code(),
            stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
            stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
        })
    }

    /// Runs a program that must succeed, and returns its standard output.
    pub fn run(&self, argv: &[&str]) -> Result<String> {
        let Output {
            code,
            stdout,
            stderr,
        } = self.output(argv)?;
        ensure!(
            code == Some(0),
            "{argv:?} on {} exited with {code:?}: {stdout}{stderr}",
            self.name
        );
        Ok(stdout)
    }

    /// Runs a shell script that stops at its first failure.
    pub fn sh(&self, script: &str) -> Result<String> {
        self.run(&["sh", "-ec", script])
    }

    pub fn spawn(&self, command: &mut Command, log: &Path) -> Result<Process> {
        self.enter(|| Process::spawn(command, log))
    }
}

fn sysctl_path(name: &str) -> String {
    format!("/proc/sys/{}", name.replace('.', "/"))
}
