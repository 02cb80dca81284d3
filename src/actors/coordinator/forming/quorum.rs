//! Whether the ranks that have come to recover may go on, when the others may be doing so elsewhere.
//!
//! A deputy's coordinator needs a majority. So does a restarted one. The group's own needs only that the
//! ranks which may be alive without it are none. With `min_ranks`, that number is all that those two
//! ask for, and a deputy's coordinator must also rule out that they have found it.

use super::absentees::Absentees;
use super::recovery::Recovery;
use crate::actors::coordinator::job::{Job, Presence};
use crate::error::{Error, ErrorKind, name_ranks};
use crate::net::probe::Reach;
use crate::protocol::control::is_majority;

/// What a coordinator knows of the ranks of the earlier group.
#[derive(Clone, Copy)]
pub(in crate::actors::coordinator) enum Knowledge<'a> {
    /// It formed that group.
    Incumbent(&'a Job),
    Deputy(&'a Absentees),
    Restarted,
}

impl Knowledge<'_> {
    pub fn presence(self, rank: usize) -> Presence {
        if let Self::Incumbent(job) = self { job.presence(rank) } else { Presence::Lost }
    }

    /// Whether everyone who can be expected has applied.
    pub fn is_complete(self, recovery: &Recovery) -> bool {
        // If no applicant has kept its connection, the fault was ours, and the lost ranks may come too.
        let is_anchored = recovery.is_anchored();
        recovery.missing().all(|rank| match self {
            Self::Incumbent(job) => match job.presence(rank) {
                Presence::Present => false,
                Presence::Lost => is_anchored,
                Presence::Dead | Presence::Left => true,
            },
            _ if recovery.past.host == Some(rank) => true,
            Self::Deputy(absentees) => {
                absentees.reach(rank).is_some_and(|it| it != Reach::Answered)
            }
            Self::Restarted => false,
        })
    }

    /// Says why the applicants may not go on, if they may not.
    pub fn allows(self, recovery: &Recovery, min_ranks: Option<usize>) -> Result<(), Error> {
        let (size, count) = (recovery.past.size, recovery.applications().len());
        let has_majority = is_majority(count, recovery.contains(0), size);
        let is_allowed = match (self, min_ranks) {
            (Self::Deputy(_), Some(minimum)) => {
                has_majority && (size.saturating_sub(count) < minimum || recovery.found_stopped())
            }
            (_, Some(_)) => true,
            (Self::Incumbent(job), None) => {
                !are_majority(recovery.missing().filter(|&rank| !job.is_gone(rank)), size)
            }
            (_, None) => has_majority,
        };
        if is_allowed {
            return Ok(());
        }
        let missing = Vec::from_iter(recovery.missing());
        let why = match has_majority {
            true => "the lost coordinator may have gone on with the rest, as min_ranks lets it",
            false => "a minority must not go on, as the rest may have",
        };
        let text = format!(
            "only {count} of the group's {size} ranks came to recover, and {why}; missing: {}",
            name_ranks(&missing)
        );
        Err(Error::blaming(ErrorKind::Join, missing, text))
    }

    /// Whether too many ranks have ended or moved on for the rest ever to be a majority.
    pub fn is_hopeless(self, recovery: &Recovery) -> bool {
        let Self::Deputy(absentees) = self else { return false };
        let has_ended = |&rank: &usize| absentees.reach(rank) == Some(Reach::Refused);
        are_majority(recovery.missing().filter(has_ended), recovery.past.size)
    }
}

/// `ranks` ascend.
fn are_majority(ranks: impl Iterator<Item = usize>, size: usize) -> bool {
    let mut ranks = ranks.peekable();
    let has_lowest = ranks.peek() == Some(&0);
    is_majority(ranks.count(), has_lowest, size)
}
