//! The coordinator's half of the protocol. It decides whether the applicants are a quorum, and whether
//! all have accepted its proposal.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::is_majority;
use crate::protocol::control::Proposal;

/// How a coordinator is related to the group whose successor it chooses. That decides what a quorum is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Role {
    /// The coordinator formed the group, whose ranks accept no other coordinator. Any applicants are a
    /// quorum.
    Sole,
    /// The coordinator formed the group. The applicants are a quorum unless the other ranks could form
    /// a quorum at a replacement. So when a group splits into halves, the incumbent's half goes on.
    Incumbent,
    /// A deputy started the coordinator, or the coordinator was restarted. A quorum is a majority of
    /// the group.
    Replacement,
}

/// What the coordinator that formed a group learns about one of its ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Observation {
    /// The rank is silent, or its connections are closed, reset or refused. A firewall or a dead tunnel
    /// can cause all of that while the rank is alive.
    Unreachable,
    /// The rank is about to accept another coordinator's proposal.
    Detached,
    /// The rank has left, or its process has ended. The coordinator must learn this from the connection
    /// on which the rank would announce that it detaches, so that such an announcement always arrives
    /// first.
    Ended,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Applicant {
    /// Its rank in the group that it comes from.
    pub rank: usize,
    /// Each application comes on a connection of its own.
    pub connection: u64,
    /// The [`Voter::epoch`](super::Voter::epoch) that it stated.
    pub epoch: u64,
}

/// What the coordinator does next.
#[derive(Debug)]
pub(crate) enum Step {
    Wait,
    /// Send this to every applicant.
    Propose(Proposal),
    /// All have accepted, so welcome the ranks of this group.
    Form(Proposal),
}

/// The choice of one group's successor, at one coordinator.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Election {
    coordinator: u64,
    role: Role,
    size: usize,
    detached: BTreeSet<usize>,
    /// The ranks that have accepted no other coordinator's proposal, and never will.
    gone: BTreeSet<usize>,
    round: Option<Round>,
    is_decided: bool,
}

/// The last proposal, and the answers to it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Round {
    proposal: Proposal,
    asked: Vec<Applicant>,
    accepted: BTreeSet<u64>,
}

impl Election {
    /// `coordinator` is a number that no other coordinator has, not even this one after a restart. A
    /// coordinator that hands over passes its number and its election on, and then does nothing more.
    pub fn new(coordinator: u64, role: Role, size: usize) -> Self {
        let (detached, gone, round, is_decided) = Default::default();
        Self { coordinator, role, size, detached, gone, round, is_decided }
    }

    pub fn observe(&mut self, rank: usize, observation: Observation) {
        let is_gone = match observation {
            Observation::Unreachable => false,
            Observation::Detached => return self.detached.extend([rank]),
            Observation::Ended => !self.detached.contains(&rank),
        };
        self.gone.extend(is_gone.then_some(rank));
    }

    pub fn is_quorum(&self, applicants: &[Applicant]) -> bool {
        let accounted_for: BTreeSet<usize> =
            applicants.iter().map(|it| it.rank).chain(self.gone.iter().copied()).collect();
        let maybe_elsewhere = self.size.saturating_sub(accounted_for.len());
        match self.role {
            Role::Sole => true,
            Role::Incumbent => !is_majority(maybe_elsewhere, self.size),
            Role::Replacement => is_majority(applicants.len(), self.size),
        }
    }

    /// Notes an applicant's answer to the proposal with this `serial` number.
    pub fn accept(&mut self, connection: u64, serial: u64) {
        if let Some(round) = self.round.as_mut().filter(|it| it.proposal.serial == serial) {
            round.accepted.insert(connection);
        }
    }

    /// Works towards a group of some `newcomers` and of the `applicants`, which ascend by rank. The
    /// `excluded` ranks vote, but get no place. Any change to these starts a new round.
    pub fn poll(
        &mut self,
        applicants: &[Applicant],
        excluded: &BTreeSet<usize>,
        newcomers: usize,
    ) -> Step {
        let latest_epoch = applicants.iter().map(|it| it.epoch).max();
        let Some(epoch) = latest_epoch.filter(|_| !self.is_decided && self.is_quorum(applicants))
        else {
            return Step::Wait;
        };
        let ranks = applicants.iter().map(|it| it.rank);
        let mut proposal = Proposal {
            coordinator: self.coordinator,
            serial: self.round.as_ref().map_or(0, |round| round.proposal.serial),
            epoch: epoch.saturating_add(1),
            survivors: ranks.filter(|rank| !excluded.contains(rank)).collect(),
            newcomers,
        };
        match &self.round {
            Some(round) if round.proposal == proposal && round.asked == applicants => {
                self.is_decided =
                    applicants.iter().all(|it| round.accepted.contains(&it.connection));
                if self.is_decided { Step::Form(proposal) } else { Step::Wait }
            }
            _ => {
                proposal.serial += 1;
                let (asked, accepted) = (applicants.to_vec(), BTreeSet::new());
                self.round = Some(Round { proposal: proposal.clone(), asked, accepted });
                Step::Propose(proposal)
            }
        }
    }
}
