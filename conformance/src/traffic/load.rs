//! New connections in the background, to show that a change fails none.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread::{self, JoinHandle};

use anyhow::{Result, anyhow, ensure};

use super::client::fresh_port;
use super::{Dial, Frontend, Protocol, Replies, Reply, Target, pace};
use crate::net::Host;
use crate::support::wait::eventually;

pub struct Load {
    stop: StopOnDrop,
    rounds: Arc<AtomicUsize>,
    thread: JoinHandle<(Vec<Reply>, Vec<String>)>,
}

struct StopOnDrop(Arc<AtomicBool>);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

impl Host {
    /// Connects to the targets in turn, many times a second, until finished or dropped.
    pub fn load(&self, frontend: &Frontend) -> Result<Load> {
        self.load_from(frontend, |_, _| None)
    }

    /// As [`Self::load`], but all TCP connections to one target come from one port.
    pub fn load_reusing_ports(&self, frontend: &Frontend) -> Result<Load> {
        self.load_from(frontend, |index, target| {
            (target.protocol == Protocol::Tcp).then_some(2000 + index as u16)
        })
    }

    fn load_from(
        &self,
        frontend: &Frontend,
        port: fn(usize, Target) -> Option<u16>,
    ) -> Result<Load> {
        let (host, targets) = (self.clone(), frontend.targets()?);
        let stop = Arc::new(AtomicBool::new(false));
        let rounds = Arc::new(AtomicUsize::new(0));
        let (stopped, counted) = (stop.clone(), rounds.clone());
        let thread = thread::spawn(move || {
            let (mut replies, mut failures) = (Vec::new(), Vec::new());
            for (index, &target) in targets.iter().enumerate().cycle() {
                let source_port = port(index, target).unwrap_or_else(fresh_port);
                let start = jiff::Timestamp::now();
                let dial = Dial {
                    source_port: Some(source_port),
                    ..Dial::default()
                };
                match host.ask(target, dial) {
                    Ok(reply) => replies.push(reply),
                    Err(outcome) => failures.push(format!(
                        "{target} from port {source_port} at {start:.3}: {outcome}"
                    )),
                }
                counted.fetch_add(usize::from(index + 1 == targets.len()), Ordering::Relaxed);
                if stopped.load(Ordering::Relaxed) {
                    break;
                }
                thread::sleep(pace::pause());
            }
            (replies, failures)
        });
        Ok(Load {
            stop: StopOnDrop(stop),
            rounds,
            thread,
        })
    }
}

impl Load {
    /// Waits until it has gone round its targets so many times.
    pub fn has_gone_round(&self, times: usize) -> Result<()> {
        eventually(|| {
            let rounds = self.rounds.load(Ordering::Relaxed);
            ensure!(rounds >= times, "the load has made {rounds} rounds");
            Ok(())
        })
    }

    /// Stops, and returns the answers and a line for each failure.
    pub fn finish(self) -> Result<(Replies, Vec<String>)> {
        drop(self.stop);
        let (replies, failures) = self
            .thread
            .join()
            .map_err(|_| anyhow!("the load panicked"))?;
        Ok((Replies(replies), failures))
    }

    /// Stops once every target has been tried, and requires that every connection was answered.
    pub fn lost_nothing(self) -> Result<Replies> {
        let tried_all = self.has_gone_round(1);
        let (replies, failures) = self.finish()?;
        let total = replies.0.len() + failures.len();
        ensure!(
            failures.is_empty(),
            "{} of {total} connections failed: {:.400}",
            failures.len(),
            failures.join("; ")
        );
        tried_all.map(|()| replies)
    }
}
