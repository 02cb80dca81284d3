//! Which ranks of a group share a host.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::protocol::runs::Runs;

/// The hosts, in the order of their lowest rank. If a launcher has placed the ranks in blocks or
/// round-robin, the list has the same short length for any number of ranks.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Hosts(Arc<[Pattern]>);

/// `count` hosts, each with the ranks of the one before it plus `stride`.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Pattern {
    first: Runs,
    count: usize,
    stride: usize,
}

impl Pattern {
    fn ranks(&self, host: usize) -> impl Iterator<Item = usize> {
        self.first.iter().map(move |rank| rank + host * self.stride)
    }

    /// Takes in the next host, if it fits.
    fn extend(&mut self, ranks: &[usize]) -> bool {
        if self.count == 1 {
            self.stride = ranks[0] - self.first.at(0);
        }
        let fits = self.ranks(self.count).eq(ranks.iter().copied());
        self.count += usize::from(fits);
        fits
    }
}

impl Hosts {
    /// `host_of` gives each rank's host, in rank order.
    pub fn new<H: Ord>(host_of: impl IntoIterator<Item = H>) -> Self {
        let mut by_host: BTreeMap<H, Vec<usize>> = BTreeMap::new();
        for (rank, host) in host_of.into_iter().enumerate() {
            by_host.entry(host).or_default().push(rank);
        }
        let (mut hosts, mut patterns) = (Vec::from_iter(by_host.into_values()), Vec::new());
        hosts.sort_unstable();
        for ranks in hosts {
            if !patterns.last_mut().is_some_and(|last: &mut Pattern| last.extend(&ranks)) {
                patterns.push(Pattern { first: ranks.into_iter().collect(), count: 1, stride: 1 });
            }
        }
        Self(patterns.into())
    }

    /// Whether it holds exactly `size` ranks, all below `size`. A list that came from a peer may not.
    pub fn is_of_size(&self, size: usize) -> bool {
        let fits = |it: &Pattern| {
            [it.count, it.stride, it.first.len()].iter().all(|part| (1..=size).contains(part))
                && it.first.iter().chain(it.ranks(it.count - 1)).all(|rank| rank < size)
        };
        self.0.iter().all(fits) && self.size() == size
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.0.iter().map(|pattern| pattern.count * pattern.first.len()).sum()
    }

    pub fn count(&self) -> usize {
        self.0.iter().map(|pattern| pattern.count).sum()
    }

    /// The fewest ranks on one host.
    pub fn smallest(&self) -> usize {
        self.0.iter().map(|pattern| pattern.first.len()).min().unwrap_or(1)
    }

    /// The ranks on the host of `rank`, ascending.
    pub fn beside(&self, rank: usize) -> Option<Runs> {
        self.0.iter().find_map(|pattern| {
            let mut distances = pattern.first.iter().filter_map(|first| rank.checked_sub(first));
            let Pattern { count, stride, .. } = *pattern;
            let distance = distances.find(|it| it.is_multiple_of(stride) && it / stride < count)?;
            Some(pattern.ranks(distance / stride).collect())
        })
    }

    /// The rank at `index` on each host.
    pub fn across(&self, index: usize) -> Runs {
        Runs::of_runs(self.0.iter().map(|it| (it.first.at(index), it.stride, it.count)))
    }

    /// The hosts of a sub-group of these ranks, in its numbering.
    pub fn of_members(&self, members: &[usize]) -> Self {
        let mut host_of = vec![(0, 0); self.size()];
        for (index, pattern) in self.0.iter().enumerate() {
            for host in 0..pattern.count {
                pattern.ranks(host).for_each(|rank| host_of[rank] = (index, host));
            }
        }
        Self::new(members.iter().map(|&member| host_of[member]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_placement_is_kept_whole() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let host_of: Vec<usize> = (0..rng.usize(1..12)).map(|_| rng.usize(..5)).collect();
            let (size, hosts) = (host_of.len(), Hosts::new(&host_of));
            let beside =
                |rank| Vec::from_iter((0..size).filter(|&it| host_of[it] == host_of[rank]));
            assert!(hosts.is_of_size(size) && !hosts.is_of_size(size - 1));
            assert!((0..size).all(|rank| hosts.beside(rank).unwrap().iter().eq(beside(rank))));
            assert!(hosts.across(0).iter().eq((0..size).filter(|&it| beside(it)[0] == it)));
            let reversed = hosts.of_members(&Vec::from_iter((0..size).rev()));
            assert_eq!(reversed.beside(0).unwrap().len(), beside(size - 1).len());
        }
    }

    #[test]
    fn blocks_and_turns_stay_short_after_a_loss() {
        let survivors = || (0..65_536).filter(|&rank| rank != 4321);
        assert_eq!(Hosts::new(survivors().map(|rank| rank / 8)).0.len(), 3);
        assert_eq!(Hosts::new(survivors().map(|rank| rank % 8192)).0.len(), 3);
    }
}
