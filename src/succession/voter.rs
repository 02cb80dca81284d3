//! The rank's half of the protocol. It decides which proposals the rank may accept, and whether the rank
//! may enter the group that forms.

use std::collections::BTreeMap;

use super::is_majority;
use crate::protocol::control::Proposal;

/// One call of `recover` or `admit`. Its messages may still be handled after the call has been dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Attempt(u64);

#[derive(Debug, PartialEq)]
pub(crate) enum Vote {
    Accept,
    /// Tell the incumbent that this rank detaches, call [`Voter::detach`], and ask again.
    DetachFirst,
}

#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
pub(crate) enum Refusal {
    #[strum(to_string = "the call was dropped")]
    Abandoned,
    #[strum(to_string = "this rank was dropped, as an earlier call was given up after it had \
                         entered the next group")]
    HasMovedOn,
    #[strum(to_string = "the coordinator there is not that of this rank's launcher")]
    NotTheSoleCoordinator,
    #[strum(to_string = "this rank was dropped, as another group may have formed with it just as \
                         its coordinator was lost")]
    EarlierGroup,
}

/// A rank's part in choosing the successor of its group. It lasts as long as the rank is in that group,
/// through any number of attempts.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Voter {
    incumbent: u64,
    is_sole: bool,
    epoch: u64,
    /// The last proposal that we accepted from each coordinator. A coordinator proposes again only if
    /// it has not formed the group of its earlier proposal.
    accepted: BTreeMap<u64, Proposal>,
    attempt: Attempt,
    is_detached: bool,
    has_moved_on: bool,
}

impl Voter {
    /// Makes the voter of a rank in the group of this `epoch`, which the `incumbent` formed.
    pub fn new(incumbent: u64, is_sole: bool, epoch: u64) -> Self {
        let (accepted, is_detached, has_moved_on) = Default::default();
        Self { incumbent, is_sole, epoch, accepted, attempt: Attempt(0), is_detached, has_moved_on }
    }

    /// The epoch of the latest group that may have formed with this rank's vote.
    pub fn epoch(&self) -> u64 {
        self.accepted.values().map(|proposal| proposal.epoch).fold(self.epoch, u64::max)
    }

    pub fn begin(&mut self) -> Result<Attempt, Refusal> {
        self.abandon();
        self.check(self.attempt).map(|()| self.attempt)
    }

    /// Ends the present attempt. The proposals that the rank has accepted still bind it.
    pub fn abandon(&mut self) {
        self.attempt.0 += 1;
    }

    pub fn vote(&mut self, attempt: Attempt, proposal: &Proposal) -> Result<Vote, Refusal> {
        self.check(attempt)?;
        let mut rivals = self.accepted.values().filter(|it| it.coordinator != proposal.coordinator);
        if !rivals.all(|earlier| takes_over_from(proposal, earlier)) {
            return Err(Refusal::EarlierGroup);
        }
        if proposal.coordinator != self.incumbent && !self.is_detached {
            return if self.is_sole {
                Err(Refusal::NotTheSoleCoordinator)
            } else {
                Ok(Vote::DetachFirst)
            };
        }
        self.accepted.insert(proposal.coordinator, proposal.clone());
        Ok(Vote::Accept)
    }

    /// Notes that this rank has detached. The caller must have ensured that the incumbent will hear of
    /// that before it can hear that the rank has ended.
    pub fn detach(&mut self) {
        self.is_detached = true;
    }

    /// A welcome has arrived. If the rank may not enter, it must close that connection without sending
    /// anything, because a goodbye would tell the new group's coordinator that this rank votes no more.
    pub fn enter(&mut self, attempt: Attempt) -> Result<(), Refusal> {
        self.check(attempt).map(|()| self.has_moved_on = true)
    }

    fn check(&self, attempt: Attempt) -> Result<(), Refusal> {
        match self {
            Self { has_moved_on: true, .. } => Err(Refusal::HasMovedOn),
            _ if attempt != self.attempt => Err(Refusal::Abandoned),
            _ => Ok(()),
        }
    }
}

/// Whether `later` holds a majority of the ranks of `earlier`. Those ranks never enter the earlier group,
/// so its other ranks are a minority that cannot go on.
fn takes_over_from(later: &Proposal, earlier: &Proposal) -> bool {
    let common = earlier.survivors.iter().filter(|&rank| later.survivors.contains(rank));
    is_majority(common.count(), earlier.survivors.len().saturating_add(earlier.newcomers))
}
