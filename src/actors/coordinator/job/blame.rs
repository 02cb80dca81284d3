//! Follows a stalled wait to the ranks that cause it.

use std::collections::BTreeSet;
use std::time::Duration;

use super::Job;
use super::stalls::Stalls;
use super::waits::Wait;

/// Ranks that stop at the same moment are seen to stop up to this far apart.
const REPORTING_SPREAD: Duration = Duration::from_secs(1);

pub(super) struct Blame<'a> {
    /// The ranks at fault. There are none if the waits form a circle that has not been confirmed.
    pub ranks: Vec<usize>,
    /// The description of a circle, if that explains the wait best.
    pub circle: Option<&'a str>,
}

impl Job {
    pub(super) fn blame(&self, wait: &Wait<'_>, stalls: &Stalls, now: Duration) -> Blame<'_> {
        let since = stalls.since(wait);
        let cutoff = since + REPORTING_SPREAD.min(now.saturating_sub(since) / 2);
        let is_stalled = |rank| stalls.of_rank(rank) <= cutoff;
        // First follow only the waits that hold a rank up, since they more likely lead to the cause.
        let mut reached = BTreeSet::new();
        for follows_all in [false, true] {
            reached = self.follow(wait, follows_all, is_stalled);
            let ends = reached.iter().filter(|&&rank| self.driven_waits(rank).next().is_none());
            let ranks = Vec::from_iter(ends.copied());
            if !ranks.is_empty() {
                return Blame { ranks, circle: None };
            }
        }
        // The waits form a circle. A rank in it that is free to do other work could have broken it.
        let free = Vec::from_iter(reached.into_iter().filter(|&rank| !self.is_held_up(rank)));
        match self.known_circle() {
            Some(circle) if circle.is_deadlock || free.is_empty() => {
                Blame { ranks: circle.ranks, circle: Some(circle.text) }
            }
            circle => {
                let circle = circle.filter(|_| free.contains(&wait.rank)).map(|it| it.text);
                Blame { ranks: free, circle }
            }
        }
    }

    /// The stalled ranks that the rank of `first` waits for, directly or through other stalled ranks.
    fn follow(
        &self,
        first: &Wait<'_>,
        follows_all: bool,
        is_stalled: impl Fn(usize) -> bool,
    ) -> BTreeSet<usize> {
        let mut to_visit = first.blockers();
        if first.message.is_some() {
            let others = self.waits_of(first.rank).filter(|it| follows_all || it.holds_up());
            to_visit.extend(others.flat_map(|wait| wait.blockers()));
        }
        let (mut reached, mut targets) = (BTreeSet::new(), BTreeSet::new());
        while let Some(rank) = to_visit.pop() {
            if !is_stalled(rank) || !reached.insert(rank) {
                continue;
            }
            let takes_all = follows_all || !self.is_held_up(rank);
            for wait in self.driven_waits(rank).filter(|wait| takes_all || wait.holds_up()) {
                // All ranks in one collective wait for the same ranks, so each target is followed once.
                if targets.insert(wait.target()) {
                    to_visit.extend(wait.blockers());
                }
            }
        }
        reached
    }

    /// The rank's waits that have a driver. If a rank does not drive its engine, the rank itself is the
    /// reason why its calls do not end.
    fn driven_waits(&self, rank: usize) -> impl Iterator<Item = Wait<'_>> {
        self.waits_of(rank).filter(|wait| wait.standing.is_driven())
    }
}
