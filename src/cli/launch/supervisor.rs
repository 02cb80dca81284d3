//! Sees a group through failures: restarts ranks, ends those that are stuck, and knows when there
//! is no more hope.

use std::process::ExitStatus;

use crate::{ErrorKind, Event};
use futures::{FutureExt, Stream, StreamExt};

use super::options::Elasticity;
use super::processes::RankProcesses;
use super::signals::describe;
use crate::cli::{Outcome, say};

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// No group is running, and a new one needs every slot.
    Forming,
    Running,
    /// The group has ended well.
    Done,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// Its process has been in no group yet.
    Applicant,
    Member,
    /// The group has gone on without it, so how it ends no longer matters.
    Former,
}

pub struct Supervisor<'a, 'b> {
    processes: &'a mut RankProcesses<'b>,
    elasticity: Elasticity,
    phase: Phase,
    /// By slot.
    roles: Vec<Role>,
    restarts: Vec<usize>,
    successes: usize,
}

impl<'a, 'b> Supervisor<'a, 'b> {
    pub fn new(processes: &'a mut RankProcesses<'b>, elasticity: Elasticity) -> Self {
        let size = processes.launch.world_size;
        let (roles, restarts) = (vec![Role::Applicant; size], vec![0; size]);
        Self { processes, elasticity, phase: Phase::Forming, roles, restarts, successes: 0 }
    }

    /// Returns once all have ended, or the failures that are on record can no longer be made good.
    pub async fn run(mut self, mut events: impl Stream<Item = Event> + Unpin) -> Outcome<()> {
        while !self.is_hopeless() {
            let (slot, status) = tokio::select! {
                biased;
                Some(event) = events.next() => {
                    self.note(event);
                    continue;
                }
                end = self.processes.running.next() => match end {
                    Some(end) => end,
                    None => break,
                },
            };
            // All news of this process must be in before another takes its slot.
            self.processes.coordinator.report_exit(slot, &describe(status)).await;
            while let Some(Some(event)) = events.next().now_or_never() {
                self.note(event);
            }
            self.settle(slot, status)?;
        }
        Ok(())
    }

    fn is_hopeless(&self) -> bool {
        let left = self.processes.running.len() + self.successes;
        !self.processes.failures.is_empty()
            && match self.phase {
                Phase::Forming => left < self.roles.len(),
                Phase::Running => left < self.elasticity.min_ranks,
                Phase::Done => true,
            }
    }

    fn note(&mut self, event: Event) {
        match event {
            Event::Formed(status) => {
                let own = |slot: &usize| *slot < self.roles.len();
                self.processes.slots =
                    status.ranks.iter().map(|rank| rank.asked_for.filter(own)).collect();
                self.roles
                    .iter_mut()
                    .filter(|role| **role == Role::Member)
                    .for_each(|role| *role = Role::Former);
                self.processes
                    .slots
                    .iter()
                    .flatten()
                    .for_each(|&slot| self.roles[slot] = Role::Member);
                self.processes.failures.clear();
                self.phase = Phase::Running;
            }
            Event::Silent(rank) => {
                rank.asked_for.into_iter().for_each(|slot| self.processes.running.kill(slot))
            }
            Event::Failed(error) if error.kind() == ErrorKind::Timeout => {
                self.processes
                    .slots_of(error.ranks())
                    .into_iter()
                    .for_each(|slot| self.processes.running.kill(slot));
            }
            Event::Ended(Err(_)) => self.phase = Phase::Forming,
            Event::Ended(Ok(())) => {
                self.phase = Phase::Done;
                let unneeded =
                    (0..self.roles.len()).filter(|&slot| self.roles[slot] == Role::Applicant);
                unneeded.for_each(|slot| self.processes.running.kill(slot));
            }
            _ => {}
        }
    }

    fn settle(&mut self, slot: usize, status: ExitStatus) -> Outcome<()> {
        let role = std::mem::replace(&mut self.roles[slot], Role::Applicant);
        if status.success() {
            self.successes += 1;
            self.processes.failures.retain(|&(failed, _)| failed != slot);
            return Ok(());
        }
        if role == Role::Member || self.phase == Phase::Forming {
            self.processes.failures.push((slot, status));
        }
        if self.phase == Phase::Done {
            return Ok(());
        }
        let (used, allowed) = (self.restarts.iter().sum::<usize>(), self.elasticity.restarts);
        if used == allowed {
            say(format_args!("rank {slot} {}, and no restart is left", describe(status)));
            return Ok(());
        }
        say(format_args!("rank {slot} {}; restart {} of {allowed}", describe(status), used + 1));
        self.restarts[slot] += 1;
        self.processes.start(slot, self.restarts[slot])
    }
}
