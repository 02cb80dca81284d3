//! Decides which ranks may go on after a group, so that no group ever has two successors.
//!
//! This is one protocol with two halves. A coordinator holds an [`Election`] for the group, and each
//! rank's session holds a [`Voter`]. Neither does I/O or reads a clock, so safety depends on no timeout.
//! The callers decide only when to ask, and whom to wait for.
//!
//! 1. Ranks *apply* to a coordinator: the *incumbent*, which formed their group, or a replacement.
//! 2. Once the applicants are a *quorum*, the coordinator *proposes* the next group to them. Any two
//!    quorums have a rank in common.
//! 3. If all accept, the group forms, and each of its ranks *enters* it when its welcome arrives.
//!
//! A rank that has accepted a proposal and then loses the coordinator cannot know whether that group
//! formed, so the rank assumes that the group did form. From then on it accepts another coordinator's
//! proposal only if that proposal contains a majority of the earlier proposal's ranks. This is the
//! dynamic voting of Lotem, Keidar and Dolev (1997).
//!
//! `tests/` explores every order of events in small groups with a model checker.

mod election;
#[cfg(test)]
mod tests;
mod voter;

pub(crate) use election::{Applicant, Election, Observation, Role, Step};
pub(crate) use voter::{Attempt, Refusal, Vote, Voter};

/// Whether `count` of `size` ranks are more than half.
pub(crate) fn is_majority(count: usize, size: usize) -> bool {
    count > size / 2
}
