//! Which ranks of a group a deputy's coordinator need not wait for. It has never had a connection to
//! them, so it keeps dialling those that have not applied.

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
    /// Where the present round has come to, and when the next may begin.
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
