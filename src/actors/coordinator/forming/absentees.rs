//! Finds out which ranks a deputy's coordinator need not wait for.
//!
//! That coordinator has never had a connection to the old group's ranks, so it cannot see which have
//! died. It therefore keeps dialling the ranks that have not applied to join.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::actors::coordinator::output::Output;
use crate::actors::coordinator::terms::Predecessor;
use crate::net::probe::Reach;

const MAX_PROBES: usize = 256;
const ROUND_PERIOD: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(in crate::actors::coordinator) struct Absentees {
    reach: BTreeMap<usize, Reach>,
    under_way: BTreeSet<usize>,
    /// The next rank to dial in this round. `next_round` is the earliest start of the next round.
    next: usize,
    next_round: Duration,
}

impl Absentees {
    pub fn reach(&self, rank: usize) -> Option<Reach> {
        self.reach.get(&rank).copied()
    }

    pub fn record(&mut self, rank: usize, reach: Reach) {
        self.under_way.remove(&rank);
        self.reach.insert(rank, reach);
    }

    pub fn probe(
        &mut self,
        Predecessor { listeners, .. }: &Predecessor,
        has_applied: impl Fn(usize) -> bool,
        limit: Duration,
        now: Duration,
    ) -> Vec<Output> {
        if self.next >= listeners.len() && now >= self.next_round {
            (self.next, self.next_round) = (0, now + ROUND_PERIOD);
        }
        let mut probes = Vec::new();
        for (&rank, target) in listeners.range(self.next..) {
            if self.under_way.len() == MAX_PROBES {
                break;
            }
            self.next = rank + 1;
            let is_settled = has_applied(rank) || self.reach(rank) == Some(Reach::Ended);
            if !is_settled && self.under_way.insert(rank) {
                probes.push(Output::Probe { rank, target: target.clone(), limit });
            }
        }
        probes
    }
}
