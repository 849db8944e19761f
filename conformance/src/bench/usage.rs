//! What a process and its children cost, from `/proc`.

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::support::process::Process;

/// `/proc` counts in hundredths of a second on every architecture that we run on.
const TICK: Duration = Duration::from_millis(10);
const LONGEST_WAIT_FOR_QUIET: Duration = Duration::from_secs(5);

fn read(pid: u32, file: &str) -> Result<String> {
    fs::read_to_string(format!("/proc/{pid}/{file}")).context("the proxy has exited")
}

fn children(pid: u32) -> Vec<u32> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter();
    let lists = threads
        .flatten()
        .flatten()
        .filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok());
    let lists: String = lists.collect();
    lists.split_whitespace().flat_map(str::parse).collect()
}

/// User and system time, with that of finished and running children.
pub fn cpu(pid: u32) -> Result<Duration> {
    let stat = read(pid, "stat")?;
    let fields = stat.rsplit(')').next().unwrap_or_default();
    let times = fields.split_whitespace().skip(11).take(4);
    let own = TICK * times.flat_map(str::parse::<u32>).sum();
    Ok(own + children(pid).into_iter().flat_map(cpu).sum::<Duration>())
}

fn mebibytes(pid: u32, field: &str) -> Result<f64> {
    let status = read(pid, "status")?;
    let value = status.lines().find_map(|line| line.strip_prefix(field));
    let value = value.context("the proxy has exited")?;
    Ok(value.trim_end_matches("kB").trim().parse::<f64>()? / 1024.0)
}

pub fn resident(pid: u32) -> Result<f64> {
    mebibytes(pid, "VmRSS:")
}

pub fn peak(pid: u32) -> Result<f64> {
    mebibytes(pid, "VmHWM:")
}

/// The process now, and its running children at their peaks.
pub fn resident_with_children(pid: u32) -> Result<f64> {
    // Until it executes its program, a child shows its parent's memory.
    let program = |pid| fs::read_link(format!("/proc/{pid}/exe")).ok();
    let others = children(pid)
        .into_iter()
        .filter(|&child| program(child) != program(pid));
    Ok(resident(pid)? + others.flat_map(peak).sum::<f64>())
}

pub fn descriptors(pid: u32) -> Result<usize> {
    Ok(fs::read_dir(format!("/proc/{pid}/fd"))?.count())
}

pub fn kill_with_children(process: &Process) {
    if process.signal(Signal::SIGSTOP).is_ok() {
        for child in children(process.pid()) {
            let _ = kill(Pid::from_raw(child.cast_signed()), Signal::SIGKILL);
        }
    }
    process.kill();
}

/// Waits until a process has next to nothing left to do, or for `limit`.
pub fn await_rest(pid: u32, limit: Duration) -> Result<()> {
    await_calm(TICK * 8, TICK, limit, || cpu(pid))
}

/// As [`await_rest`], for long enough to tell the end of a start from a pause in it.
pub fn await_long_rest(pid: u32, limit: Duration) -> Result<()> {
    await_calm(TICK * 300, TICK * 6, limit, || cpu(pid))
}

/// Gives the API server, and the kernel's removal of old namespaces, time to finish.
pub fn await_quiet_machine() -> Result<()> {
    await_calm(TICK * 20, TICK * 4, LONGEST_WAIT_FOR_QUIET, || {
        let stat = fs::read_to_string("/proc/stat")?;
        let user_nice_system = stat.split_whitespace().skip(1).take(3);
        let ticks: u64 = user_nice_system.flat_map(str::parse::<u64>).sum();
        Ok(Duration::from_millis(10 * ticks))
    })
}

fn await_calm(
    window: Duration,
    allowed: Duration,
    limit: Duration,
    busy: impl Fn() -> Result<Duration>,
) -> Result<()> {
    let (start, mut before) = (Instant::now(), busy()?);
    loop {
        sleep(window);
        let now = busy()?;
        if now.saturating_sub(before) <= allowed || start.elapsed() > limit {
            return Ok(());
        }
        before = now;
    }
}
