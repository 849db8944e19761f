//! Programs that run in the background, with their output in a log file.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::support::wait::{eventually, lock};

/// A running program, killed when dropped.
pub struct Process {
    child: Mutex<Child>,
    log: PathBuf,
}

impl Process {
    pub fn spawn(command: &mut Command, log: &Path) -> Result<Self> {
        let file = File::create(log).with_context(|| format!("creating {}", log.display()))?;
        let child = command
            .stdin(Stdio::null())
            .stdout(file.try_clone()?)
            .stderr(file)
            .spawn();
        let child =
            child.with_context(|| format!("starting {}", command.get_program().display()))?;
        Ok(Self {
            child: Mutex::new(child),
            log: log.to_owned(),
        })
    }

    pub fn pid(&self) -> u32 {
        lock(&self.child).id()
    }

    pub fn exit_status(&self) -> Option<ExitStatus> {
        lock(&self.child).try_wait().ok().flatten()
    }

    pub fn is_running(&self) -> bool {
        self.exit_status().is_none()
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        ensure!(
            self.is_running(),
            "already exited; see {}",
            self.log.display()
        );
        Ok(kill(Pid::from_raw(self.pid().try_into()?), signal)?)
    }

    /// Waits for the program to end by itself.
    pub fn exits(&self) -> Result<ExitStatus> {
        eventually(|| {
            self.exit_status()
                .with_context(|| format!("still running; see {}", self.log.display()))
        })
    }

    /// Sends SIGTERM and waits.
    pub fn stop(&self) -> Result<ExitStatus> {
        self.signal(Signal::SIGTERM)?;
        self.exits()
    }

    /// Sends SIGKILL and waits.
    pub fn kill(&self) {
        let mut child = lock(&self.child);
        let _ = child.kill();
        let _ = child.wait();
    }

    /// Everything written so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    /// Waits for a line that contains all of `words`, and returns it.
    pub fn logs(&self, words: &[&str]) -> Result<String> {
        eventually(|| {
            let log = self.log();
            let line = log
                .lines()
                .find(|line| words.iter().all(|word| line.contains(word)));
            line.map(str::to_owned)
                .with_context(|| format!("no line of {} has {words:?}", self.log.display()))
        })
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}
