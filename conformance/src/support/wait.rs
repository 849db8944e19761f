//! Waiting, and the runtime behind the lab's blocking interface.

use std::sync::{LazyLock, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use tokio::runtime::{Builder, Runtime};

static TIMEOUT: OnceLock<Duration> = OnceLock::new();

#[expect(clippy::expect_used, reason = "nothing can run without it")]
pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    let runtime = Builder::new_multi_thread()
        .worker_threads(2)
        .enable_all()
        .build();
    runtime.expect("starting the async runtime")
});

pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    RUNTIME.block_on(future)
}

/// Waits for a server's answer, but no longer than [`timeout`].
pub fn answer<T, E: Into<anyhow::Error>>(request: impl Future<Output = Result<T, E>>) -> Result<T> {
    let answer = block_on(async { tokio::time::timeout(timeout(), request).await });
    (answer.map_err(|_| anyhow!("no answer within {:?}", timeout()))?).map_err(Into::into)
}

pub fn set_timeout(timeout: Duration) {
    let _ = TIMEOUT.set(timeout);
}

/// How long something that should happen may take. Generous, since only failures spend it.
pub fn timeout() -> Duration {
    *TIMEOUT.get().unwrap_or(&Duration::from_secs(45))
}

/// Repeats `check` until it passes, and gives its last error once [`timeout`] has passed.
pub fn eventually<T>(check: impl FnMut() -> Result<T>) -> Result<T> {
    within(timeout(), check)
}

/// As [`eventually`], for what kube-proxy must do. Under emulation a sync of its IPVS mode takes up
/// to minutes, since it starts a program for every entry.
pub fn at_length<T>(check: impl FnMut() -> Result<T>) -> Result<T> {
    within(timeout() * 5, check)
}

pub fn within<T>(limit: Duration, mut check: impl FnMut() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    // Hundreds of eager checks would starve a proxy that is slow enough to need a long timeout.
    let longest = (timeout() / 50)
        .saturating_sub(Duration::from_millis(1500))
        .max(Duration::from_millis(500));
    loop {
        match check() {
            Err(_) if start.elapsed() < limit => {
                thread::sleep((start.elapsed() / 4).clamp(Duration::from_millis(30), longest));
            }
            Err(error) => return Err(error.context(format!("still so after {limit:?}"))),
            passed => return passed,
        }
    }
}

/// Requires `check` to pass again and again for the whole period.
pub fn throughout<T>(period: Duration, mut check: impl FnMut() -> Result<T>) -> Result<()> {
    let start = Instant::now();
    while check().map(|_| start.elapsed() < period)? {
        thread::sleep(Duration::from_millis(200));
    }
    Ok(())
}

/// Runs `job` on all items at once. Results keep the items' order.
pub fn in_parallel<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    job: impl Fn(I) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let job = &job;
    thread::scope(|scope| {
        let threads: Vec<_> = items
            .into_iter()
            .map(|item| scope.spawn(move || job(item)))
            .collect();
        let results: Vec<_> = threads.into_iter().map(|thread| thread.join()).collect();
        results
            .into_iter()
            .map(|result| result.map_err(|_| anyhow!("panicked"))?)
            .collect()
    })
}

/// One scenario's panic must not fail the others that share the lock.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
