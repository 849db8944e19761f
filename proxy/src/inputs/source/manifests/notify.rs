//! inotify: when to look at the files again, and which of them are being written.

use std::{
    collections::{HashMap, HashSet},
    os::fd::AsFd,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::inotify::{AddWatchFlags as Flags, InitFlags, Inotify, WatchDescriptor},
};

/// A file that is written to and never closed is read after this long without a write.
const WRITER_TIMEOUT: Duration = Duration::from_secs(60);

/// All paths here are canonical, so that a file is one file by whatever link it is reached.
pub struct Notifier {
    inotify: Option<Inotify>,
    watched: HashMap<WatchDescriptor, PathBuf>,
    /// Files written to and not yet closed, with the time of the last write.
    writing: HashMap<PathBuf, Instant>,
    /// Files written to since [`Self::forget_writes`].
    written: HashSet<PathBuf>,
    woken: bool,
}

impl Notifier {
    pub fn new() -> Self {
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).inspect_err(|error| {
            tracing::warn!("no inotify ({error}), so manifests are polled; raise fs.inotify.max_user_instances");
        });
        Self {
            inotify: inotify.ok(),
            watched: HashMap::new(),
            writing: HashMap::new(),
            written: HashSet::new(),
            woken: false,
        }
    }

    /// Watches exactly these files and folders, as far as they exist.
    pub fn watch(&mut self, paths: HashSet<PathBuf>) {
        let Some(inotify) = &self.inotify else {
            return;
        };
        let flags = Flags::IN_MODIFY
            | Flags::IN_CLOSE_WRITE
            | Flags::IN_CREATE
            | Flags::IN_DELETE
            | Flags::IN_MOVE
            | Flags::IN_ATTRIB;
        let watched: HashMap<_, _> = (paths.into_iter())
            .filter_map(|path| Some((inotify.add_watch(&path, flags).ok()?, path)))
            .collect();
        for &stale in self.watched.keys().filter(|old| !watched.contains_key(old)) {
            // The kernel has already dropped the watch of anything deleted.
            let _ = inotify.rm_watch(stale);
        }
        self.watched = watched;
    }

    /// Returns when something other than a write in progress has happened, or after `longest`.
    pub fn wait(&mut self, longest: Duration) {
        /// Lets the rest of an editor's burst arrive, and bounds the work that a busy folder makes.
        const SETTLE: Duration = Duration::from_millis(50);
        let deadline = Instant::now() + longest;
        loop {
            let left = deadline.saturating_duration_since(Instant::now());
            match &self.inotify {
                _ if self.woken => {}
                None => std::thread::sleep(left),
                Some(inotify) => {
                    let timeout = PollTimeout::try_from(left).unwrap_or(PollTimeout::MAX);
                    let _ = poll(
                        &mut [PollFd::new(inotify.as_fd(), PollFlags::POLLIN)],
                        timeout,
                    );
                }
            }
            std::thread::sleep(SETTLE);
            self.drain();
            if std::mem::take(&mut self.woken) || Instant::now() >= deadline {
                return;
            }
        }
    }

    /// Takes in the events so far.
    pub fn drain(&mut self) {
        while let Some(Ok(events)) = self.inotify.as_ref().map(Inotify::read_events) {
            for event in events {
                self.woken |= !event.mask.intersects(Flags::IN_MODIFY | Flags::IN_IGNORED);
                let Some(watched) = self.watched.get(&event.wd) else {
                    continue;
                };
                let path = event
                    .name
                    .map_or_else(|| watched.clone(), |name| watched.join(name));
                if event.mask.contains(Flags::IN_MODIFY) {
                    self.written.insert(path.clone());
                    self.writing.insert(path, Instant::now());
                } else if event
                    .mask
                    .intersects(Flags::IN_CLOSE_WRITE | Flags::IN_DELETE | Flags::IN_MOVE)
                {
                    self.writing.remove(&path);
                }
            }
        }
        self.writing
            .retain(|_, last| last.elapsed() < WRITER_TIMEOUT);
    }

    pub fn is_being_written(&self, path: &Path) -> bool {
        self.writing.contains_key(path)
    }

    pub fn was_written(&self, path: &Path) -> bool {
        self.written.contains(path)
    }

    /// The files written to so far; [`Self::was_written`] starts afresh.
    pub fn forget_writes(&mut self) -> HashSet<PathBuf> {
        std::mem::take(&mut self.written)
    }
}
