//! Ends a run in which a scenario or the whole guest stands still.

use std::io::{BufRead, BufReader, Read};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail};

/// A line that the guest prints only to show that it runs.
const HEARTBEAT: &str = "[heartbeat]";
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(60);
/// Long enough for a boot, too.
pub const LONGEST_SILENCE: Duration = Duration::from_secs(300);

/// Does `work`, and calls `overdue` from another thread if that outlasts `limit`.
pub fn bound<T>(limit: Duration, overdue: impl FnOnce() + Send, work: impl FnOnce() -> T) -> T {
    let (working, ended) = mpsc::channel::<()>();
    thread::scope(|scope| {
        scope.spawn(move || {
            if ended.recv_timeout(limit) == Err(RecvTimeoutError::Timeout) {
                overdue();
            }
        });
        let _working = working;
        work()
    })
}

pub fn start_heartbeat() {
    thread::spawn(|| {
        loop {
            thread::sleep(HEARTBEAT_INTERVAL);
            println!("{HEARTBEAT}");
        }
    });
}

/// Passes on the guest's lines until its console closes, and fails if it falls silent.
pub fn follow(
    console: impl Read + Send + 'static,
    silence: Duration,
    mut show: impl FnMut(&str),
) -> Result<()> {
    let (sender, lines) = mpsc::channel();
    thread::spawn(move || {
        (BufReader::new(console).split(b'\n')).try_for_each(|line| sender.send(line))
    });
    loop {
        match lines.recv_timeout(silence) {
            Ok(line) => match String::from_utf8_lossy(&line?).trim_end() {
                HEARTBEAT => {}
                line => show(line),
            },
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
            Err(RecvTimeoutError::Timeout) => bail!("the guest has been silent for {silence:?}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LONG: Duration = Duration::from_secs(60);

    #[test]
    fn only_work_that_outlasts_its_limit_is_overdue() {
        let (alarm, rung) = mpsc::channel();
        let ring = || alarm.send(()).unwrap();
        bound(LONG, ring, || ());
        assert!(rung.try_recv().is_err());
        assert!(bound(Duration::ZERO, ring, || rung.recv_timeout(LONG)).is_ok());
    }

    #[test]
    fn heartbeats_are_hidden_and_silence_is_an_error() {
        let mut shown = Vec::new();
        let console = &b"one\r\n[heartbeat]\r\ntwo\r\n"[..];
        follow(console, LONG, |line| shown.push(line.to_owned())).unwrap();
        assert_eq!(shown, ["one", "two"]);

        let (console, _guest) = std::io::pipe().unwrap();
        let error = follow(console, Duration::from_millis(1), |_| ()).unwrap_err();
        assert!(error.to_string().contains("silent"), "{error}");
    }
}
