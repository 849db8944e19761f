//! Cuts the lab off from the machine: no packet leaves it and no process outlives it.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::{prctl, signal::Signal};

use crate::traffic::Protocol;
use crate::world::{Kind, RELEASED_PORTWAY};

/// Runs this program again as the first process of new network, mount and PID namespaces.
pub fn enter(directory: &Path, portway: Option<&Path>, released: Option<&Path>) -> Result<bool> {
    // Copies, so that a build during the run changes nothing.
    let programs = directory.join("bin");
    fs::create_dir(&programs)?;
    for name in ["conformance", "portway", "relay"] {
        let built = env::current_exe()?.with_file_name(name);
        if built.exists() {
            fs::copy(built, programs.join(name))?;
        }
    }
    for (name, given) in [("portway", portway), (RELEASED_PORTWAY, released)] {
        if let Some(path) = given {
            fs::copy(path, programs.join(name))
                .with_context(|| format!("copying {}", path.display()))?;
        }
    }
    let inherited = env::var_os("PATH").unwrap_or_default();
    let path = env::join_paths(
        [programs.clone()]
            .into_iter()
            .chain(env::split_paths(&inherited)),
    )?;

    unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWPID)
        .context("creating the lab's namespaces, which needs root")?;
    let mut command = Command::new(programs.join("conformance"));
    command
        .args(env::args_os().skip(1))
        .env_clear()
        .env("PATH", path)
        .env("TMPDIR", "/run")
        .env("HOME", "/run");
    for name in ["LD_LIBRARY_PATH", "XTABLES_LIBDIR", "QEMU_MODULE_DIR"] {
        command.envs(env::var_os(name).map(|value| (name, value)));
    }
    Ok(command.env(super::STAGE, "sealed").status()?.success())
}

/// Completes the namespaces from inside.
pub fn furnish() -> Result<()> {
    ensure!(
        std::process::id() == 1,
        "{} is for the lab's own use",
        super::STAGE
    );
    // When this process ends, the kernel ends all others in its namespace.
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    let none = None::<&str>;
    mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_PRIVATE, none)?;
    mount(Some("proc"), "/proc", Some("proc"), MsFlags::empty(), none)?;
    mount(Some("run"), "/run", Some("tmpfs"), MsFlags::empty(), none)?;
    ensure!(
        Command::new("ip")
            .args(["link", "set", "lo", "up"])
            .status()?
            .success(),
        "raising the loopback link"
    );
    Ok(())
}

/// Loads the modules that do not load on demand, and says what the kernel lacks.
pub fn prepare_kernel(proxy: Kind) -> Result<()> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;

    let modprobe = fs::read_to_string("/proc/sys/kernel/modprobe").unwrap_or_default();
    let provide = |module: &str, evidence: &str| {
        if !Path::new(evidence).exists() {
            let _ = Command::new(modprobe.trim()).args(["-q", module]).status();
        }
        Path::new(evidence).exists()
    };
    ensure!(
        provide("br_netfilter", "/proc/sys/net/bridge"),
        "this kernel lacks br_netfilter; pass --kernel 6.12"
    );
    let ipvs = provide("ip_vs", "/proc/net/ip_vs");
    ensure!(
        ipvs || !proxy.uses_ipvs(),
        "this kernel lacks IPVS; pass --kernel 6.12"
    );

    println!(
        "Linux {}",
        fs::read_to_string("/proc/sys/kernel/osrelease")?.trim()
    );
    if !Protocol::available().contains(&Protocol::Sctp) {
        println!(
            "warning: this kernel lacks SCTP, so only TCP and UDP are checked; --kernel 6.12 checks all three"
        );
    }
    Ok(())
}
