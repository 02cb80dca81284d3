//! Sorts what the coordinator hears between the lobby and the running jobs.

use std::collections::BTreeMap;
use std::time::Duration;

use tracing::info;

use super::ConnectionId;
use super::job::Job;
use super::lobby::Lobby;
use crate::error::{Error, ErrorKind, Result, printable};
use crate::protocol::control::{Application, ToCoordinator, ToRank};
use crate::protocol::signature::mix;

pub(super) enum Output {
    Send(ConnectionId, ToRank),
    /// Close the connection once what was sent is written.
    HangUp(ConnectionId),
    Formed,
    Failed(Error),
    Ended(Result<()>),
}

pub(super) struct Registry {
    lobby: Lobby,
    /// Usually one. A second forms when ranks rejoin while others are still on their way out.
    jobs: BTreeMap<u64, Job>,
    /// The job and rank of each admitted connection.
    seats: BTreeMap<ConnectionId, (u64, usize)>,
    next_job: u64,
    outputs: Vec<Output>,
}

impl Registry {
    /// `seed` makes job numbers that no other coordinator uses.
    pub fn new(world_size: usize, seed: u64) -> Self {
        let (jobs, seats) = (BTreeMap::new(), BTreeMap::new());
        Self { lobby: Lobby::new(world_size), jobs, seats, next_job: seed, outputs: Vec::new() }
    }

    pub fn take_outputs(&mut self) -> Vec<Output> {
        self.jobs.retain(|_, job| {
            let outcome = job.outcome();
            let is_running = outcome.is_none();
            self.outputs.extend(outcome.map(Output::Ended));
            is_running
        });
        std::mem::take(&mut self.outputs)
    }

    pub fn handle(&mut self, id: ConnectionId, message: ToCoordinator, now: Duration) {
        match (self.seats.get(&id), message) {
            (Some((job, rank)), message) => {
                if let Some(job) = self.jobs.get_mut(job) {
                    job.handle(*rank, message, now, &mut self.outputs);
                }
            }
            (None, ToCoordinator::Join(application)) if !self.lobby.contains(id) => {
                self.join(id, application, now)
            }
            (None, ToCoordinator::GiveUp) if self.lobby.contains(id) => {
                self.give_up(self.lobby.timeout_error())
            }
            (None, _) => {
                self.lobby.remove(id);
                self.outputs.push(Output::HangUp(id));
            }
        }
    }

    pub fn disconnected(&mut self, id: ConnectionId, why: &str, now: Duration) {
        self.lobby.remove(id);
        if let Some((job, rank)) = self.seats.remove(&id)
            && let Some(job) = self.jobs.get_mut(&job)
        {
            job.lose(rank, why, now, &mut self.outputs);
        }
    }

    pub fn exited(&mut self, rank: usize, how: &str, now: Duration) {
        let how = format!("its process {}", printable(how));
        self.jobs.values_mut().for_each(|job| job.lose(rank, &how, now, &mut self.outputs));
        self.lobby.rule_out(rank, &how);
        self.review_lobby(now);
    }

    pub fn tick(&mut self, now: Duration) {
        self.jobs.values_mut().for_each(|job| job.tick(now, &mut self.outputs));
    }

    fn join(&mut self, id: ConnectionId, application: Application, now: Duration) {
        let holder =
            application.rank.and_then(|rank| self.jobs.values().find_map(|job| job.holder(rank)));
        let admitted = match (application.rank, holder) {
            (Some(rank), Some(holder)) => {
                Err(format!("rank {rank} is taken, in a running group ({holder})"))
            }
            _ => self.lobby.admit(id, application),
        };
        match admitted {
            Ok(()) => self.review_lobby(now),
            Err(why) => {
                info!("refused a rank: {why}");
                self.refuse(id, &Error::new(ErrorKind::Join, why));
            }
        }
    }

    fn review_lobby(&mut self, now: Duration) {
        if let Some(error) = self.lobby.hopeless_error() {
            self.give_up(error);
        } else if let Some(ranks) = self.lobby.take_complete() {
            self.next_job = mix(self.next_job, 1);
            let job = self.next_job;
            info!("formed a group of {}", ranks.len());
            self.seats.extend(ranks.iter().enumerate().map(|(rank, (id, _))| (*id, (job, rank))));
            self.outputs.push(Output::Formed);
            self.jobs.insert(job, Job::new(job, ranks, now, &mut self.outputs));
        }
    }

    /// Refuses everyone in the lobby at once, so that all are told the same missing ranks.
    fn give_up(&mut self, error: Error) {
        self.lobby.clear().into_iter().for_each(|id| self.refuse(id, &error));
        self.outputs.extend([Output::Failed(error.clone()), Output::Ended(Err(error))]);
    }

    fn refuse(&mut self, id: ConnectionId, error: &Error) {
        self.outputs.extend([Output::Send(id, ToRank::Refused(error.into())), Output::HangUp(id)]);
    }
}
