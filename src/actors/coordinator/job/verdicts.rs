//! Tells the ranks why a group has failed.
//!
//! A job gets at most one *verdict*. That is the first cause of failure, and it ends all the job's groups.
//!
//! A sub-group that *fails alone*, as PyTorch's sub-groups do, gets a verdict of its own for a timeout, a
//! mismatch or an abort. The job's other groups then go on. A lost rank or link always fails the whole job.

use tracing::info;

use super::{Job, Output};
use crate::error::Error;
use crate::protocol::control::{GroupId, ToRank};
use crate::protocol::event::Event;

impl Job {
    /// Fails the job. If a mismatch is still being looked into, that came first and is the verdict.
    pub fn fail(&mut self, error: Error) {
        self.conclude_vote();
        self.note_overrun();
        self.give_verdict(error);
    }

    /// As [`fail`](Self::fail), for a fault that concerns only the group `id`.
    pub(super) fn fail_in(&mut self, id: GroupId, error: Error) {
        if !self.groups.get(&id).is_some_and(|group| group.fails_alone) {
            return self.fail(error);
        }
        if self.vote.is_some_and(|(group, _)| group == id) {
            self.conclude_vote();
        }
        self.fail_sub_group(id, error);
    }

    pub(super) fn give_verdict(&mut self, error: Error) {
        if !std::mem::replace(&mut self.has_verdict, true) {
            info!("the group has failed: {error}");
            self.suspicions.clear();
            (0..self.members.len())
                .for_each(|rank| self.send(rank, ToRank::Failed((&error).into())));
            self.note_failure(error);
        }
    }

    pub(super) fn note_failure(&mut self, error: Error) {
        if self.failure.is_none() && !self.is_superseded {
            self.outputs.push(Output::Event(Event::Failed(error.clone())));
        }
        self.failure.get_or_insert(error);
    }

    /// Gives a sub-group its verdict, and stops watching it. Its members will now abandon their links and
    /// calls, which must not count as new faults. A member that has not entered the sub-group yet hears
    /// the verdict when it enters.
    pub(super) fn fail_sub_group(&mut self, id: GroupId, error: Error) {
        let Some(group) = self.groups.remove(&id) else { return };
        info!("sub-group {} has failed: {error}", group.number);
        self.failed_sub_groups.insert(id, error);
        for (rank, standing) in group.members {
            self.members[rank].groups.remove(&id);
            if standing.has_opened {
                self.tell_sub_group_verdict(id, rank);
            }
        }
    }

    pub(super) fn tell_sub_group_verdict(&mut self, id: GroupId, rank: usize) {
        self.send(rank, ToRank::SubGroupFailed(id, (&self.failed_sub_groups[&id]).into()));
    }
}
