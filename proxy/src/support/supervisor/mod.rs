//! Ends the process when a part of it fails, since one that has gone deaf would still look healthy.
//!
//! A panic on any thread or task is fatal, wherever that was started, unless it is [`contained`].
//! A task that must also never return is started as an [`Essential`].

#[cfg(test)]
mod tests;

use std::{
    backtrace::{Backtrace, BacktraceStatus},
    panic::{self, AssertUnwindSafe, PanicHookInfo},
    sync::LazyLock,
};

use anyhow::bail;
use futures::{
    FutureExt,
    future::{AbortHandle, Abortable},
};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::watch,
};

/// Only the first is kept, since the later ones follow from it.
static FAILURE: LazyLock<watch::Sender<Option<String>>> = LazyLock::new(Default::default);

tokio::task_local! {
    static CONTAINED: ();
}

/// Runs the whole of a long-lived command, until it ends or any part of the process fails.
pub(crate) async fn supervise(
    work: impl Future<Output = anyhow::Result<()>>,
) -> anyhow::Result<()> {
    FAILURE.send_replace(None);
    panic::set_hook(Box::new(on_panic));
    panic_on_request()?;
    let mut failure = FAILURE.subscribe();
    tokio::select! {
        biased;
        _ = failure.wait_for(Option::is_some) => {}
        Ok(outcome) = AssertUnwindSafe(work).catch_unwind() => return outcome,
    }
    let what = FAILURE.borrow().clone().unwrap_or_default();
    bail!("{what}; exiting so as to start again, and leaving the kernel's rules as they are")
}

/// Reports that a part which should have run for ever has ended.
pub(crate) fn ended(part: &str) {
    fail(format!("{part} ended unexpectedly"));
}

fn fail(what: String) {
    FAILURE.send_modify(|first| _ = first.get_or_insert(what));
}

/// Writes nothing to standard error itself, as that could block.
fn on_panic(info: &PanicHookInfo<'_>) {
    let thread = std::thread::current();
    let what = format!(
        "a bug made the thread {} panic at {}: {}",
        thread.name().unwrap_or("without a name"),
        info.location().map(ToString::to_string).unwrap_or_default(),
        info.payload_as_str().unwrap_or("no message"),
    );
    let backtrace = Backtrace::capture();
    if backtrace.status() == BacktraceStatus::Captured {
        tracing::error!(%backtrace, "a panic's backtrace");
    }
    match CONTAINED.try_with(|()| ()) {
        Ok(()) => tracing::error!("one client is not served, because {what}"),
        Err(_) => fail(what),
    }
}

/// Lets the project's own suite see the real process meet a panic. It is no part of the interface.
fn panic_on_request() -> std::io::Result<()> {
    if std::env::var_os("PORTWAY_TEST_PANIC_ON_SIGUSR1").is_some() {
        let mut request = signal(SignalKind::user_defined1())?;
        tokio::spawn(async move { assert!(request.recv().await.is_none(), "a test asked for it") });
    }
    Ok(())
}

/// For the task of one client, whose panic is logged and ends only that task.
pub(crate) fn contained<F: Future>(work: F) -> impl Future<Output = F::Output> {
    CONTAINED.scope((), work)
}

/// As [`contained`], for one client's work on a shared task. It must change no shared state.
pub(crate) fn contain<T>(work: impl FnOnce() -> T) -> Option<T> {
    CONTAINED.sync_scope((), || panic::catch_unwind(AssertUnwindSafe(work)).ok())
}

/// A task that must run for as long as this handle lives, and is stopped when it is dropped.
///
/// If the task returns when a channel closes, drop the handle before that channel.
#[derive(Debug)]
#[must_use]
pub(crate) struct Essential(AbortHandle);

impl Essential {
    /// `part` is the subject of the message, as in "the watch of Nodes".
    pub fn spawn(part: &'static str, work: impl Future<Output = ()> + Send + 'static) -> Self {
        let (handle, registration) = AbortHandle::new_pair();
        let owner = handle.clone();
        tokio::spawn(Abortable::new(work, registration).map(move |_| {
            if !owner.is_aborted() {
                ended(part);
            }
        }));
        Self(handle)
    }

    /// Keeps the task for the life of the process.
    pub fn detach(self) {
        std::mem::forget(self);
    }
}

impl Drop for Essential {
    fn drop(&mut self) {
        self.0.abort();
    }
}
