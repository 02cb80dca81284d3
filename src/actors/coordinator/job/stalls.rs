//! Works out since when each wait has been *stalled*, which is what the call timeout counts.
//!
//! A wait is not stalled while the ranks that can end it make progress, or wait in turn for ranks that
//! make progress. For example, if rank 0 waits for rank 1, which is exchanging data with rank 2, then
//! rank 0's wait is not stalled.
//!
//! A collective needs every rank that is late for it, and a receive from any rank needs only one sender.
//! A rank with several waits may be freed by any of them.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::time::Duration;

use super::Job;
use super::waits::{Target, Wait};
use crate::protocol::control::Attention;

/// For each target, when it last made progress, either itself or through the ranks that it waits for.
pub(super) struct Stalls(BTreeMap<Target, Duration>);

impl Stalls {
    pub fn of_rank(&self, rank: usize) -> Duration {
        self.of(Target::Rank(rank))
    }

    /// Since when `wait` has been stalled. A send or receive is stalled only if its whole rank is, since
    /// a program may listen for a message that seldom comes. A collective is timed by itself, since every
    /// member must make it.
    pub fn since(&self, wait: &Wait<'_>) -> Duration {
        let target = if wait.message.is_some() { Target::Rank(wait.rank) } else { wait.target() };
        wait.since.max(self.of(target))
    }

    fn of(&self, target: Target) -> Duration {
        self.0.get(&target).copied().unwrap_or_default()
    }
}

impl Job {
    pub(super) fn stalls(&self) -> Stalls {
        let mut dependents = BTreeMap::<Target, Vec<Target>>::new();
        // How many more ranks of a set must have a time before the set has one.
        let mut missing = BTreeMap::new();
        for wait in (0..self.members.len()).flat_map(|rank| self.waits_of(rank)) {
            let target = wait.target();
            if wait.attention > Attention::Background {
                dependents.entry(target).or_default().push(Target::Rank(wait.rank));
            }
            if !matches!(target, Target::Rank(_))
                && let Entry::Vacant(entry) = missing.entry(target)
            {
                let mut ranks = wait.blockers();
                entry.insert(if wait.message.is_some() { 1 } else { ranks.len() });
                // Other members that receive from any rank share this target.
                ranks.extend(wait.message.map(|_| wait.rank));
                for rank in ranks {
                    dependents.entry(Target::Rank(rank)).or_default().push(target);
                }
            }
        }
        // Ranks are visited from the latest progress to the earliest, so the first time that reaches a
        // target is the right time for it.
        let mut ranks = Vec::from_iter(0..self.members.len());
        ranks.sort_by_key(|&rank| Reverse(self.members[rank].last_progress));
        let mut times = BTreeMap::new();
        for rank in ranks {
            let mut reached = vec![Target::Rank(rank)];
            while let Some(target) = reached.pop() {
                let Entry::Vacant(entry) = times.entry(target) else { continue };
                entry.insert(self.members[rank].last_progress);
                let dependents = dependents.remove(&target).into_iter().flatten();
                reached.extend(dependents.filter(|dependent| {
                    missing.get_mut(dependent).is_none_or(|count: &mut usize| {
                        *count = count.saturating_sub(1);
                        *count == 0
                    })
                }));
            }
        }
        Stalls(times)
    }
}
