//! Stands between the log and standard error, so that a reader that stalls stops no other thread.
//!
//! tracing-appender has such a queue, but when it is full, its shutdown prints to standard output,
//! which is often the same stalled pipe.

use std::{
    cell::Cell,
    io::{self, Write},
    sync::{
        OnceLock,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
        mpsc::{self, Receiver, Sender},
    },
    time::{Duration, Instant},
};

use crate::support::supervisor;

/// Several thousand lines, so that a burst loses none while the reader keeps up.
const MAX_BYTES: usize = 1 << 20;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);
/// How often losses are reported while the reader stays behind.
const REPORT_INTERVAL: Duration = Duration::from_secs(10);

static QUEUE: OnceLock<Sender<Queued>> = OnceLock::new();
static BYTES: AtomicUsize = AtomicUsize::new(0);
static DROPPED: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static URGENT: Cell<bool> = const { Cell::new(false) };
}

enum Queued {
    Line(Vec<u8>),
    /// Dropped once all before it is written.
    Flush(Sender<()>),
}

/// Takes one whole line in each write. Until [`start`], it writes the line itself.
pub(super) struct LogWriter;

impl Write for LogWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let Some(queue) = QUEUE.get() else {
            return io::stderr().write(line);
        };
        if BYTES.load(Relaxed) >= MAX_BYTES && !URGENT.get() {
            DROPPED.fetch_add(1, Relaxed);
            return Ok(line.len());
        }
        BYTES.fetch_add(line.len(), Relaxed);
        if queue.send(Queued::Line(line.into())).is_err() {
            supervisor::ended("the thread that writes the log");
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// From now on a thread writes the lines. Call [`flush`] before the process ends.
pub(crate) fn start() -> io::Result<()> {
    let (sender, receiver) = mpsc::channel();
    let thread = std::thread::Builder::new().name("log".into());
    thread.spawn(move || write_out(&receiver))?;
    QUEUE.get_or_init(|| sender);
    Ok(())
}

/// Waits until the queued lines are written, but not for a reader that has stalled.
pub(crate) fn flush() {
    if let Some(queue) = QUEUE.get() {
        let (mark, written) = mpsc::channel();
        let _ = queue.send(Queued::Flush(mark));
        let _ = written.recv_timeout(FLUSH_TIMEOUT);
    }
}

/// What `log` writes is queued even if the queue is full.
pub(super) fn urgently(log: impl FnOnce()) {
    URGENT.set(true);
    log();
    URGENT.set(false);
}

pub(super) fn dropped_lines() -> u64 {
    DROPPED.load(Relaxed)
}

fn write_out(queue: &Receiver<Queued>) {
    let (mut reported, mut reported_at) = (0, Instant::now());
    for queued in queue {
        let line = match queued {
            Queued::Line(line) => line,
            Queued::Flush(mark) => {
                drop(mark);
                continue;
            }
        };
        let written = io::stderr().write_all(&line);
        let is_empty = BYTES.fetch_sub(line.len(), Relaxed) == line.len();
        let dropped = dropped_lines();
        if written.is_err() {
            DROPPED.fetch_add(1, Relaxed);
        } else if dropped > reported && (is_empty || reported_at.elapsed() > REPORT_INTERVAL) {
            let lines = dropped - reported;
            urgently(|| {
                tracing::warn!(lines, "dropped log lines that standard error did not take");
            });
            (reported, reported_at) = (dropped, Instant::now());
        }
    }
}
