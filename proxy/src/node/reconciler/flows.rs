//! Decides which conntrack entries have gone stale.

use std::{
    collections::{HashMap, VecDeque},
    time::Instant,
};

use ipnet::IpNet;

use crate::{
    desired::datapath::{AddrPort, KnownEndpoints},
    model::{Protocol, Socket},
    node::kernel::{ConntrackCleanup, Stale},
};

#[derive(Default)]
pub(super) struct Flows {
    cleanup: ConntrackCleanup,
    /// Our entries were changed or could not be written, and flows may have begun without them.
    pub damaged: bool,
    /// The Service ranges that were last cleaned up.
    pub guarded: Vec<IpNet>,
    /// When connections to a backend that is no longer known are ended.
    deadlines: HashMap<(Socket, AddrPort), Instant>,
    /// The same, in order, with those that were since called off.
    queue: VecDeque<(Instant, Socket, AddrPort)>,
}

impl Flows {
    /// A UDP flow goes as soon as its backend stops serving. So does one from before the frontend
    /// existed, which would otherwise bypass it for as long as the client keeps sending.
    pub fn follow_datagrams(
        &mut self,
        frontend: Socket,
        old: Option<&KnownEndpoints>,
        new: &KnownEndpoints,
    ) {
        let serving = |known: &KnownEndpoints| -> Vec<AddrPort> {
            known
                .0
                .iter()
                .filter(|(_, serving)| *serving)
                .map(|(target, _)| *target)
                .collect()
        };
        let unchanged = old.map(serving).is_some_and(|old| {
            !old.is_empty() && old.iter().all(|backend| new.is_serving(*backend))
        });
        let survivors = || serving(new).into_iter().map(Into::into).collect();
        if !unchanged && old != Some(new) || self.cleanup.stale.contains_key(&frontend) {
            self.cleanup.add(frontend, Stale::AllBut(survivors()));
        } else if old != Some(new) {
            self.cleanup.serving.insert(frontend, survivors());
        }
    }

    /// IPVS ends its own connections. Those that we translated last until their entries go.
    pub fn follow_streams(
        &mut self,
        frontend: Socket,
        gone: impl Iterator<Item = AddrPort>,
        deadline: Instant,
    ) {
        debug_assert_ne!(frontend.protocol, Protocol::Udp);
        for target in gone {
            self.deadlines.insert((frontend, target), deadline);
            self.queue.push_back((deadline, frontend, target));
        }
    }

    /// Moves what is overdue into the next conntrack cleanup, unless its backend is known again.
    pub fn expire(&mut self, now: Instant, is_known: impl Fn(Socket, AddrPort) -> bool) {
        while let Some((deadline, frontend, target)) =
            self.queue.pop_front_if(|(deadline, ..)| *deadline <= now)
        {
            if self.deadlines.get(&(frontend, target)) != Some(&deadline) {
                continue;
            }
            self.deadlines.remove(&(frontend, target));
            if !is_known(frontend, target) {
                self.cleanup
                    .add(frontend, Stale::Only([target.into()].into()));
            }
        }
    }

    /// What can be cleaned up now: a frontend that is not yet written would only get its stale flows back.
    pub fn take(&mut self, is_written: impl Fn(Socket) -> bool) -> ConntrackCleanup {
        let (stale, waiting) = std::mem::take(&mut self.cleanup.stale)
            .into_iter()
            .partition(|(frontend, _)| is_written(*frontend));
        self.cleanup.stale = waiting;
        ConntrackCleanup {
            stale,
            serving: std::mem::take(&mut self.cleanup.serving),
            ..ConntrackCleanup::default()
        }
    }
}
