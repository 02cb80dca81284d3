//! Keeps a launched group going through failures. It restarts failed ranks, ends stuck ranks, and gives
//! up when the group can no longer recover.

use futures::{FutureExt, StreamExt};

use super::options::Elasticity;
use super::processes::{Exit, News, RankProcesses};
use crate::cli::{Outcome, say};
use crate::{ErrorKind, Event, Status};

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// No group is running, and a new group needs every slot.
    Forming,
    Running,
    /// The group has ended well.
    Done,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// The slot's process has not been in any group yet.
    Applicant,
    Member,
    /// The group has gone on without the process, so how the process ends no longer matters.
    Former,
}

pub struct Supervisor<'a, 'b> {
    processes: &'a mut RankProcesses<'b>,
    elasticity: Elasticity,
    phase: Phase,
    /// The role of each slot's process.
    roles: Vec<Role>,
    /// How often each slot has been restarted.
    restarts: Vec<usize>,
    successes: usize,
    has_had_group: bool,
}

impl<'a, 'b> Supervisor<'a, 'b> {
    pub fn new(processes: &'a mut RankProcesses<'b>, elasticity: Elasticity) -> Self {
        let size = processes.launch.world_size;
        let (roles, restarts) = (vec![Role::Applicant; size], vec![0; size]);
        Self {
            processes,
            elasticity,
            phase: Phase::Forming,
            roles,
            restarts,
            successes: 0,
            has_had_group: false,
        }
    }

    /// Returns `None` once all processes have ended. If the job can no longer recover from the
    /// failures on record, returns the reason at once.
    pub async fn run(mut self) -> Outcome<Option<String>> {
        loop {
            if let Some(why) = self.why_hopeless() {
                return Ok(Some(why));
            }
            match self.processes.next_news().await {
                Some(News::Event(event)) => self.note(event),
                Some(News::Exit(exit)) => {
                    // We must have every event about this process before a new process takes its slot.
                    self.processes.coordinator.report_exit(exit.slot, &exit.how).await;
                    while let Some(Some(event)) = self.processes.events.next().now_or_never() {
                        self.note(event);
                    }
                    self.settle(exit)?;
                }
                None => return Ok(None),
            }
        }
    }

    fn why_hopeless(&self) -> Option<String> {
        self.processes.failures.first()?;
        let left = self.processes.running.len() + self.successes;
        let (size, minimum) = (self.roles.len(), self.elasticity.min_ranks);
        match self.phase {
            Phase::Forming => (left < size)
                .then(|| format!("a new group needs all {size} ranks, and only {left} can run")),
            Phase::Running => (left < minimum).then(|| {
                format!("the job needs {minimum} ranks (--min-ranks), and only {left} can run")
            }),
            Phase::Done => Some("a rank has failed after the group had finished".to_owned()),
        }
    }

    fn note(&mut self, event: Event) {
        match event {
            Event::Formed(group) => self.note_group(&group),
            Event::Silent(rank) => {
                if let Some(slot) = rank.asked_for {
                    self.processes.kill(slot, "it was silent for the liveness timeout");
                }
            }
            Event::Failed(error) if error.kind() == ErrorKind::Timeout => {
                for slot in self.processes.names.slots_of(error.ranks()) {
                    self.processes.kill(slot, "others waited for it until the call timeout");
                }
            }
            Event::Ended(Err(_)) => self.phase = Phase::Forming,
            Event::Ended(Ok(())) => {
                self.phase = Phase::Done;
                for slot in (0..self.roles.len()).filter(|&it| self.roles[it] == Role::Applicant) {
                    self.processes.kill(slot, "the group has finished without it");
                }
            }
            _ => {}
        }
    }

    fn note_group(&mut self, group: &Status) {
        let RankProcesses { names, failures, .. } = &mut *self.processes;
        let earlier = names.group().to_vec();
        names.note_group(group);
        let is_new =
            |slot: &Option<usize>| slot.is_some_and(|it| self.roles[it] == Role::Applicant);
        let members: Vec<usize> = names.group().iter().flatten().copied().collect();
        if std::mem::replace(&mut self.has_had_group, true) {
            if names.group().iter().all(is_new) {
                say("every rank died, so the job begins again, with only what it has saved itself");
            } else if names.group() != earlier || names.group().iter().any(is_new) {
                let (size, members) = (group.ranks.len(), names.list(&members));
                say(format_args!("the job goes on in a group of {size}: {members}"));
            }
        }
        for role in self.roles.iter_mut().filter(|role| **role == Role::Member) {
            *role = Role::Former;
        }
        members.into_iter().for_each(|slot| self.roles[slot] = Role::Member);
        failures.clear();
        self.phase = Phase::Running;
    }

    fn settle(&mut self, exit: Exit) -> Outcome<()> {
        let (slot, news) = (exit.slot, format!("{} {}", exit.name, exit.how));
        let role = std::mem::replace(&mut self.roles[slot], Role::Applicant);
        if exit.status.success() {
            self.successes += 1;
            self.processes.failures.retain(|failed| failed.slot != slot);
            return Ok(());
        }
        if role == Role::Member || self.phase == Phase::Forming {
            self.processes.failures.push(exit);
        }
        if self.phase == Phase::Done {
            return Ok(());
        }
        let (used, allowed) = (self.restarts.iter().sum::<usize>(), self.elasticity.restarts);
        if used == allowed {
            say(format_args!("{news}, and no restart is left"));
            return Ok(());
        }
        say(format_args!("{news}; restart {} of {allowed}", used + 1));
        self.restarts[slot] += 1;
        self.processes.start(slot, self.restarts[slot])
    }
}
