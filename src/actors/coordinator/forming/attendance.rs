//! Which ranks of an earlier group a recovery still waits for.
//!
//! The answers are guesses, which make recovery quick. A wrong guess can cost a rank its place, but
//! cannot make two groups, since only the [`Election`](crate::succession::Election) decides who may go
//! on.

use std::time::Duration;

use super::absentees::Absentees;
use super::recovery::Recovery;
use crate::actors::coordinator::job::{Job, Presence};
use crate::net::probe::Reach;
use crate::succession::is_majority;

/// What a coordinator knows of the ranks of the earlier group.
#[derive(Clone, Copy)]
pub(in crate::actors::coordinator) enum Knowledge<'a> {
    /// This coordinator formed the earlier group.
    Incumbent(&'a Job),
    Deputy(&'a Absentees),
    Restarted,
}

impl Knowledge<'_> {
    pub fn presence(self, rank: usize) -> Presence {
        if let Self::Incumbent(job) = self { job.presence(rank) } else { Presence::Lost }
    }

    pub fn is_out_of_reach(self, rank: usize) -> bool {
        match self {
            Self::Incumbent(job) => job.may_be_cut_off(rank),
            Self::Deputy(absentees) => absentees.reach(rank) == Some(Reach::Unreachable),
            Self::Restarted => false,
        }
    }

    /// Whether every rank that can still be expected has applied.
    pub fn is_complete(self, recovery: &Recovery, now: Duration) -> bool {
        // If no applicant has kept its old connection, the fault was on the coordinator's side. The
        // ranks that we have lost may then be alive, and may apply too.
        let is_anchored = recovery.is_anchored();
        recovery.missing().all(|rank| match self {
            _ if now < recovery.healing_until && self.is_out_of_reach(rank) => false,
            Self::Incumbent(job) => match job.presence(rank) {
                Presence::Present => false,
                Presence::Lost => is_anchored && !job.keeps_place(rank, now),
                Presence::Dead | Presence::Left => true,
            },
            _ if recovery.past.host == Some(rank) => true,
            Self::Deputy(absentees) => {
                absentees.reach(rank).is_some_and(|it| it != Reach::Answered)
            }
            Self::Restarted => false,
        })
    }

    /// Whether too many ranks have ended or moved on for the rest ever to be a majority.
    pub fn is_hopeless(self, recovery: &Recovery) -> bool {
        let Self::Deputy(absentees) = self else { return false };
        let ended = recovery.missing().filter(|&rank| absentees.reach(rank) == Some(Reach::Ended));
        !is_majority(recovery.past.size - ended.count(), recovery.past.size)
    }
}
