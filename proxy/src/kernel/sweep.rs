//! Says which conntrack entries are stale.

use std::{
    collections::{HashMap, HashSet},
    net::SocketAddr,
};

use crate::model::{Protocol, Socket};

/// Which flows to delete.
#[derive(Debug, Default)]
pub struct Sweep {
    pub stale: HashMap<Socket, Stale>,
    /// Fronts whose rules were broken for a while. A flow that began then keeps what its first
    /// packet got, for as long as the client sends.
    pub repaired: HashSet<Socket>,
    /// The backends of fronts that have gained some, which an earlier sweep must spare.
    pub serving: HashMap<Socket, HashSet<SocketAddr>>,
}

/// By the backend that they reach.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stale {
    AllBut(HashSet<SocketAddr>),
    Only(HashSet<SocketAddr>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Keep,
    Delete,
    DeleteUnlessAnswered,
}

impl Sweep {
    pub fn is_empty(&self) -> bool {
        self.stale.is_empty() && self.repaired.is_empty() && self.serving.is_empty()
    }

    /// A newer list of survivors replaces an older one; lists of casualties add up.
    pub fn add(&mut self, front: Socket, stale: Stale) {
        match (self.stale.get_mut(&front), stale) {
            (Some(Stale::Only(earlier)), Stale::Only(more)) => earlier.extend(more),
            (_, stale) => drop(self.stale.insert(front, stale)),
        }
    }

    pub(super) fn absorb(&mut self, later: Self) {
        self.spare(&later);
        self.repaired.extend(later.repaired);
        (later.stale.into_iter()).for_each(|(front, stale)| self.add(front, stale));
    }

    /// Keeps the flows to backends that a later sweep knows to serve.
    pub(super) fn spare(&mut self, later: &Self) {
        let survivors = later.stale.iter().filter_map(|(front, it)| match it {
            Stale::AllBut(kept) => Some((front, kept)),
            Stale::Only(_) => None,
        });
        for (front, serving) in survivors.chain(&later.serving) {
            if let Some(Stale::AllBut(kept)) = self.stale.get_mut(front) {
                kept.extend(serving);
            }
        }
    }

    pub(super) fn fronts(&self) -> impl Iterator<Item = Socket> {
        self.stale.keys().chain(&self.repaired).copied()
    }

    pub(super) fn judge(&self, front: Socket, backend: SocketAddr, answered: bool) -> Verdict {
        let is_stale = match self.stale.get(&front) {
            Some(Stale::AllBut(kept)) => !kept.contains(&backend),
            Some(Stale::Only(gone)) => gone.contains(&backend),
            None => false,
        };
        let translated = front.socket_addr() != backend;
        match (front.protocol, translated, answered) {
            _ if is_stale => Verdict::Delete,
            _ if !self.repaired.contains(&front) => Verdict::Keep,
            (Protocol::Udp, false, _) | (_, false, false) => Verdict::Delete,
            // It may lack its masquerading. A stream could too, but would not survive a mistake.
            (Protocol::Udp, true, false) => Verdict::DeleteUnlessAnswered,
            _ => Verdict::Keep,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Verdict::*, *};

    fn front(port: u16, protocol: Protocol) -> Socket {
        Socket::new([10, 96, 0, 1].into(), port, protocol)
    }

    fn backend(host: u8) -> SocketAddr {
        ([10, 244, 0, host], 8080).into()
    }

    #[test]
    fn a_repair_spares_every_connection_that_may_be_alive() {
        let swept = |protocol, port| {
            let sweep = Sweep {
                repaired: [front(80, protocol)].into(),
                ..Sweep::default()
            };
            let front = front(port, protocol);
            [front.socket_addr(), backend(5)]
                .map(|reached| [false, true].map(|answered| sweep.judge(front, reached, answered)))
        };
        assert_eq!(swept(Protocol::Tcp, 80), [[Delete, Keep], [Keep; 2]]);
        assert_eq!(swept(Protocol::Sctp, 80), [[Delete, Keep], [Keep; 2]]);
        assert_eq!(
            swept(Protocol::Udp, 80),
            [[Delete; 2], [DeleteUnlessAnswered, Keep]]
        );
        assert_eq!(swept(Protocol::Udp, 81), [[Keep; 2]; 2]);
    }

    #[test]
    fn a_sweep_that_waits_spares_a_backend_that_came_after_it() {
        let front = front(53, Protocol::Udp);
        let mut waiting = Sweep::default();
        waiting.add(front, Stale::AllBut([backend(2)].into()));
        waiting.absorb(Sweep {
            serving: [(front, [backend(2), backend(3)].into())].into(),
            ..Sweep::default()
        });
        let verdicts = [1, 2, 3].map(|host| waiting.judge(front, backend(host), true));
        assert_eq!(verdicts, [Delete, Keep, Keep]);
    }
}
