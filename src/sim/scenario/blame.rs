//! Decides whether an error names ranks that were really at fault.

use super::journal::{Group, Journal, Membership};
use super::misdeed::Deed;
use crate::sim::fault::Harm;
use crate::sim::{COORDINATOR, Fault, Sim};
use crate::{Error, ErrorKind};

/// A rank that has got an error, and everything that had happened by then.
pub(super) struct Witness<'a> {
    pub rank: usize,
    /// `None` if the rank has not joined.
    pub membership: Option<Membership>,
    pub struck: Vec<Fault>,
    pub journal: &'a Journal,
    pub sim: &'a Sim,
}

impl Witness<'_> {
    pub fn is_just(&self, error: &Error) -> bool {
        let Some(membership) = self.membership else {
            // A group cannot form without everyone.
            return error.kind() == ErrorKind::Join && !self.struck.is_empty();
        };
        let Group { size, ref processes, coordinator, .. } = self.journal.groups[&membership.job];
        // A rank's process can be unknown only in a group with newcomers, and only until that rank
        // has entered.
        let process = |rank: usize| processes.get(&rank).copied().or((rank < size).then_some(rank));
        let blamed: Option<Vec<usize>> = error.ranks().iter().map(|&rank| process(rank)).collect();
        let lost_touch = |rank| {
            self.journal.impatient.contains(&rank)
                || self.is_ill(rank)
                || self.is_ill(coordinator)
                || self.link_suffered(rank, coordinator)
        };
        let did = |rank, deeds: &[Deed]| {
            let mut misdeeds = self.journal.misdeeds.iter();
            misdeeds.any(|(misdeed, &job)| {
                (misdeed.rank, job) == (rank, membership.job) && deeds.contains(&misdeed.deed)
            })
        };
        let was_troubled = |rank| self.journal.troubled.contains(&rank);
        match (error.kind(), blamed.as_deref()) {
            // A rank that loses the coordinator blames the rank that hosts it, which may have quit
            // after an error.
            (ErrorKind::RankLost, Some(&[rank])) if rank == coordinator => {
                lost_touch(self.rank) || was_troubled(rank)
            }
            (ErrorKind::RankLost, Some(&[rank])) => {
                let is_pause = |it: &Fault| (it.subject, &it.harm) == (COORDINATOR, &Harm::Freeze);
                // A rank that drops its call of `recover` may never enter the group that it has voted for.
                self.journal.impatient.contains(&rank)
                    || lost_touch(rank) && !self.struck.iter().all(is_pause)
            }
            (ErrorKind::CoordinatorLost, Some([])) => {
                lost_touch(self.rank) || was_troubled(coordinator)
            }
            (ErrorKind::LinkLost, Some(&[one, other])) => {
                self.link_suffered(one, other)
                    // The links of the coordinator's process may time out a moment before its
                    // silence is noticed.
                    || [one, other].contains(&coordinator) && self.is_ill(coordinator)
                    || [one, other]
                        .into_iter()
                        .any(|end| self.died_closing(end) || self.froze_twice(end))
            }
            // A rank that has had an error may recover or quit before the others hear of the cause.
            (ErrorKind::Aborted, Some(&[rank])) => did(rank, &[Deed::Abort]) || was_troubled(rank),
            (ErrorKind::RankLeft, Some(&[rank])) => did(rank, &[Deed::Leave]) || was_troubled(rank),
            (ErrorKind::Mismatch, Some(ranks)) => {
                ranks.iter().any(|&rank| did(rank, &[Deed::WrongOperator, Deed::WrongCall]))
            }
            (ErrorKind::Timeout, Some(ranks)) => {
                let is_late = |&rank: &usize| did(rank, &[Deed::Straggle]) || self.is_ill(rank);
                !ranks.is_empty() && ranks.iter().all(is_late)
            }
            // This rank was dropped, or too few ranks are left, or most ranks may have gone on
            // elsewhere.
            (ErrorKind::Join, Some(missing)) => {
                let is_away = |rank| lost_touch(rank) || did(rank, &[Deed::Straggle]);
                let away =
                    Vec::from_iter((0..size).filter(|&rank| process(rank).is_some_and(is_away)));
                is_away(self.rank)
                    || was_troubled(coordinator)
                    || 2 * away.len() >= size
                    || processes.values().any(|&other| self.link_suffered(self.rank, other))
                    || self.sim.config.min_ranks > Some(size - missing.len())
            }
            _ => false,
        }
    }

    /// Whether the process itself has crashed, frozen or lagged.
    fn is_ill(&self, node: usize) -> bool {
        self.struck.iter().any(|fault| {
            fault.subject == node
                && matches!(fault.harm, Harm::Crash | Harm::Freeze | Harm::Slow(_))
        })
    }

    fn link_suffered(&self, one: usize, other: usize) -> bool {
        let hits = |fault: &Fault, from, to| {
            fault.blocks(from, to) || (fault.subject, fault.target()) == (from, Some(to))
        };
        self.struck.iter().any(|fault| hits(fault, one, other) || hits(fault, other, one))
    }

    /// A rank that freezes twice may send a heartbeat between the freezes, and yet let a link time
    /// out.
    fn froze_twice(&self, rank: usize) -> bool {
        let freezes =
            self.struck.iter().filter(|it| (it.subject, &it.harm) == (rank, &Harm::Freeze));
        freezes.filter(|fault| fault.duration.is_some()).count() > 1
    }

    /// A rank that dies while it leaves is not reported as lost, but its last bytes never arrive.
    fn died_closing(&self, rank: usize) -> bool {
        let has_left = self.journal.closing.contains(&rank)
            || self.journal.misdeeds.keys().any(|it| (it.rank, it.deed) == (rank, Deed::Leave));
        has_left && self.is_ill(rank)
    }
}
