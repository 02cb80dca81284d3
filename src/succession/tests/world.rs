//! One group's real [`Voter`]s and [`Election`]s, and the messages on their way between them.
//!
//! The model needs no special events for faults. A message is late if its delivery comes late, and lost
//! if its delivery never comes. A crashed coordinator has no more events, and a restarted coordinator is
//! one more replacement.

use std::collections::BTreeSet;

use crate::protocol::control::Proposal;
use crate::succession::{Applicant, Attempt, Election, Observation, Role, Step, Vote, Voter};

pub const INCUMBENT: usize = 0;

/// A bug that is put in on purpose, to show that the checker finds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Bug {
    RefusalProvesDeath,
    RecoverForgetsVotes,
    DetachingIsNotAnnounced,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Event {
    /// A rank calls `recover`, and applies to a coordinator. Its earlier calls are dropped, but their
    /// connections can still be read.
    Recover {
        rank: usize,
        coordinator: usize,
    },
    RankReads {
        rank: usize,
        connection: usize,
    },
    CoordinatorReads {
        rank: usize,
        connection: usize,
    },
    /// The coordinator finds the connection broken or silent.
    GiveUp {
        rank: usize,
        connection: usize,
    },
    Poll {
        coordinator: usize,
        shape: Shape,
    },
    /// The rank dies or leaves.
    End {
        rank: usize,
    },
    /// The incumbent reads the rank's monitor connection.
    Observe {
        rank: usize,
    },
    /// The incumbent's connections to the rank are refused.
    Refuse {
        rank: usize,
    },
}

/// What a proposal has besides its applicants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    pub excluded: Option<usize>,
    pub newcomers: usize,
}

/// `ranks` and `rounds` name no rank, and determine the other fields.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct World {
    pub ranks: Vec<Rank>,
    pub rounds: Vec<Round>,
    /// One for each round.
    pub proposals: Vec<(Proposal, Shape)>,
    voters: Vec<Voter>,
    elections: Vec<Election>,
    bug: Option<Bug>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Round {
    pub coordinator: usize,
    pub newcomers: usize,
    pub has_formed: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Rank {
    pub connections: Vec<Connection>,
    pub monitor: Queue<Observation>,
    pub has_ended: bool,
    /// The rounds whose groups have a place for it, and those that it has entered.
    pub places: Vec<usize>,
    pub entered: Vec<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Connection {
    pub coordinator: usize,
    pub up: Queue<Up>,
    pub down: Queue<Down>,
    /// The epoch in its application, while the coordinator counts it.
    pub applicant: Option<u64>,
    pub is_given_up: bool,
    attempt: Attempt,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Up {
    Apply { epoch: u64 },
    Accept { round: usize },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Down {
    Propose { round: usize },
    Welcome { round: usize },
}

/// It keeps the messages that have been read, since they stand for the state of their reader.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Queue<T> {
    sent: Vec<T>,
    read: usize,
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self { sent: Vec::new(), read: 0 }
    }
}

impl<T: Copy> Queue<T> {
    pub fn unread(&self) -> usize {
        self.sent.len() - self.read
    }

    fn next(&mut self) -> Option<T> {
        self.read += 1;
        self.sent.get(self.read - 1).copied()
    }
}

fn connection_id(rank: usize, connection: usize) -> u64 {
    (100 * rank + connection) as u64
}

impl World {
    pub fn new(size: usize, role: Role, replacements: usize, bug: Option<Bug>) -> Self {
        let role_of = |id| if id == INCUMBENT { role } else { Role::Replacement };
        Self {
            ranks: vec![Rank::default(); size],
            rounds: Vec::new(),
            proposals: Vec::new(),
            voters: vec![Voter::new(INCUMBENT as u64, role == Role::Sole, 0); size],
            elections: (0..=replacements)
                .map(|id| Election::new(id as u64, role_of(id), size))
                .collect(),
            bug,
        }
    }

    /// The connection by which a rank counts as an applicant at a coordinator.
    pub fn application(&self, rank: usize, coordinator: usize) -> Option<usize> {
        let counts = |it: &Connection| it.coordinator == coordinator && it.applicant.is_some();
        self.ranks[rank].connections.iter().position(counts)
    }

    /// Returns `None` if the event cannot happen.
    pub fn handle(&mut self, event: Event) -> Option<()> {
        match event {
            Event::Recover { rank, coordinator } => self.recover(rank, coordinator)?,
            Event::RankReads { rank, connection } => self.read_as_rank(rank, connection)?,
            Event::CoordinatorReads { rank, connection } => {
                self.read_as_coordinator(rank, connection)?
            }
            Event::GiveUp { rank, connection } => self.give_up(rank, connection),
            Event::Poll { coordinator, shape } => self.poll(coordinator, shape)?,
            Event::End { rank } => {
                self.ranks[rank].has_ended = true;
                self.ranks[rank].monitor.sent.push(Observation::Ended);
            }
            Event::Observe { rank } => {
                self.elections[INCUMBENT].observe(rank, self.ranks[rank].monitor.next()?)
            }
            Event::Refuse { rank } => {
                let is_proof = self.bug == Some(Bug::RefusalProvesDeath);
                let observation =
                    if is_proof { Observation::Ended } else { Observation::Unreachable };
                self.elections[INCUMBENT].observe(rank, observation);
            }
        }
        Some(())
    }

    fn recover(&mut self, rank: usize, coordinator: usize) -> Option<()> {
        let voter = &mut self.voters[rank];
        if self.bug == Some(Bug::RecoverForgetsVotes) && self.ranks[rank].entered.is_empty() {
            *voter = Voter::new(INCUMBENT as u64, false, 0);
            self.ranks[rank].connections.iter().for_each(|_| voter.abandon());
        }
        let attempt = voter.begin().ok()?;
        let up = Queue { sent: vec![Up::Apply { epoch: voter.epoch() }], read: 0 };
        let (down, applicant, is_given_up) = Default::default();
        let connection = Connection { coordinator, up, down, applicant, is_given_up, attempt };
        self.ranks[rank].connections.push(connection);
        Some(())
    }

    fn read_as_rank(&mut self, rank: usize, connection: usize) -> Option<()> {
        let (voter, Rank { connections, monitor, entered, .. }) =
            (&mut self.voters[rank], &mut self.ranks[rank]);
        let Connection { up, down, attempt, .. } = &mut connections[connection];
        match down.next()? {
            Down::Propose { round } => {
                while voter.vote(*attempt, &self.proposals[round].0).ok()? == Vote::DetachFirst {
                    let is_announced = self.bug != Some(Bug::DetachingIsNotAnnounced);
                    monitor.sent.extend(is_announced.then_some(Observation::Detached));
                    voter.detach();
                }
                up.sent.push(Up::Accept { round });
            }
            Down::Welcome { round } => entered.push(voter.enter(*attempt).ok().and(Some(round))?),
        }
        Some(())
    }

    fn read_as_coordinator(&mut self, rank: usize, connection: usize) -> Option<()> {
        let Connection { coordinator, ref mut up, .. } = self.ranks[rank].connections[connection];
        match up.next()? {
            Up::Apply { epoch } => {
                if let Some(earlier) = self.application(rank, coordinator) {
                    self.give_up(rank, earlier);
                }
                self.ranks[rank].connections[connection].applicant = Some(epoch);
            }
            Up::Accept { round } => self.elections[coordinator]
                .accept(connection_id(rank, connection), self.proposals[round].0.serial),
        }
        Some(())
    }

    fn give_up(&mut self, rank: usize, connection: usize) {
        let connection = &mut self.ranks[rank].connections[connection];
        (connection.applicant, connection.is_given_up) = (None, true);
    }

    fn poll(&mut self, coordinator: usize, shape: Shape) -> Option<()> {
        let application = |rank| Some((rank, self.application(rank, coordinator)?));
        let applications = Vec::from_iter((0..self.ranks.len()).filter_map(application));
        let applicants = Vec::from_iter(applications.iter().map(|&(rank, connection)| Applicant {
            rank,
            connection: connection_id(rank, connection),
            epoch: self.ranks[rank].connections[connection].applicant.unwrap(),
        }));
        let excluded = BTreeSet::from_iter(shape.excluded);
        match self.elections[coordinator].poll(&applicants, &excluded, shape.newcomers) {
            Step::Wait => return None,
            Step::Propose(proposal) => {
                let round = self.rounds.len();
                for (rank, connection) in applications {
                    let Rank { connections, places, .. } = &mut self.ranks[rank];
                    connections[connection].down.sent.push(Down::Propose { round });
                    places.extend(proposal.survivors.contains(rank).then_some(round));
                }
                self.rounds.push(Round {
                    coordinator,
                    newcomers: shape.newcomers,
                    has_formed: false,
                });
                self.proposals.push((proposal, shape));
            }
            Step::Form(proposal) => {
                let round = self.proposals.iter().position(|it| it.0 == proposal).unwrap();
                self.rounds[round].has_formed = true;
                for (rank, connection) in applications {
                    let welcome =
                        proposal.survivors.contains(rank).then_some(Down::Welcome { round });
                    self.ranks[rank].connections[connection].down.sent.extend(welcome);
                }
            }
        }
        Some(())
    }

    pub fn formed(&self) -> impl Iterator<Item = &Proposal> {
        self.rounds.iter().zip(&self.proposals).filter(|it| it.0.has_formed).map(|(_, it)| &it.0)
    }

    /// The groups that half of their ranks have entered, counting every newcomer. Any other group can
    /// neither finish a call that needs all its ranks, nor find a quorum for a successor.
    pub fn successors(&self) -> impl Iterator<Item = &Proposal> {
        let is_viable = |round: usize, proposal: &Proposal| {
            let entered = self.ranks.iter().filter(|it| it.entered.contains(&round)).count();
            self.rounds[round].has_formed
                && 2 * (entered + proposal.newcomers)
                    >= proposal.survivors.len() + proposal.newcomers
        };
        let proposals = self.proposals.iter().map(|it| &it.0).enumerate();
        proposals.filter(move |&(round, it)| is_viable(round, it)).map(|(_, it)| it)
    }
}
