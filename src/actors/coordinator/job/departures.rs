//! How ranks enter and leave a job's groups, and how the others hear of it.

use std::sync::Arc;
use std::time::Duration;

use super::progress::{Progress, Standing};
use super::{Job, Output, Presence};
use crate::error::Error;
use crate::protocol::control::{Departure, GroupId, ToRank, WORLD};

impl Job {
    pub(super) fn open(&mut self, rank: usize, id: GroupId, members: &[usize], now: Duration) {
        let known = || members.iter().copied().filter(|&member| member < self.members.len());
        let gone: Vec<usize> = known().filter(|&m| self.presence(m) != Presence::Present).collect();
        let group = self.groups.entry(id).or_insert_with(|| Progress::new(known()));
        group.members.entry(rank).and_modify(|member| member.has_opened = true);
        let departures: Arc<[_]> = group.announced().into();
        if !departures.is_empty() && !self.has_verdict {
            self.send(rank, ToRank::Left { group: id, departures });
        }
        gone.into_iter().for_each(|member| self.depart(member, id, false, now));
    }

    /// Takes a rank out of the job and all its groups.
    pub(super) fn dismiss(&mut self, rank: usize, presence: Presence, now: Duration) {
        if self.members[rank].presence == Presence::Present {
            self.members[rank].presence = presence;
            self.present -= 1;
            self.last_departure = now;
            self.outputs.push(Output::HangUp(self.members[rank].connection));
            self.group_ids().into_iter().for_each(|id| self.depart(rank, id, false, now));
        }
    }

    pub(super) fn depart(&mut self, rank: usize, id: GroupId, is_closing: bool, now: Duration) {
        let Some(group) = self.groups.get_mut(&id) else { return };
        // Other departures wait for the next tick, so that n of them do not cost n² messages.
        let is_urgent = group.depart(rank, is_closing, now);
        if group.is_empty() {
            self.review(now);
            self.close(id);
        } else if is_urgent {
            self.announce(id);
        }
    }

    pub(super) fn is_closing(&self, rank: usize) -> bool {
        let standing = self.groups.get(&WORLD).and_then(|world| world.members.get(&rank));
        standing.is_none_or(|standing| standing.has_left)
    }

    pub(super) fn announce(&mut self, id: GroupId) {
        // After a verdict, ranks leave because of it, and must not be blamed for that.
        let Some(group) = self.groups.get_mut(&id).filter(|_| !self.has_verdict) else { return };
        let Some(departures) = group.take_unannounced() else { return };
        for rank in group.ranks_that(|member| member.has_opened && !member.has_left) {
            self.send(rank, ToRank::Left { group: id, departures: departures.clone() });
        }
    }

    /// Lets the members end the calls that a closing rank will never match, its own among them.
    pub(super) fn announce_closing(&mut self, id: GroupId, departure: Departure) {
        let Some(group) = self.groups.get_mut(&id).filter(|_| !self.has_verdict) else { return };
        group.lower_limit(departure.clone());
        for rank in group.ranks_that(|member| !member.has_left) {
            self.send(rank, ToRank::Closing { group: id, departure: departure.clone() });
        }
    }

    /// Ends the wait of those who close a sub-group, if all its other members are waiting in other
    /// groups. They may be waiting for the very ranks that wait for them.
    pub(super) fn release_closers(&mut self) {
        if self.has_verdict || self.vote.is_some() {
            return;
        }
        let waits_elsewhere = |rank, id| {
            let others = self.groups.iter().filter(|(other, _)| **other != id);
            others.filter_map(|(_, group)| group.members.get(&rank)).any(Standing::is_waiting)
        };
        let is_held_up = |&(&id, group): &(&GroupId, &Progress)| {
            let mut remaining = group.members.iter().filter(|(_, member)| !member.has_left);
            id != WORLD
                && group.members.values().any(|member| member.is_closing)
                && remaining
                    .all(|(&rank, member)| !member.is_in_call() && waits_elsewhere(rank, id))
        };
        let held_up: Vec<GroupId> = self.groups.iter().filter(is_held_up).map(|it| *it.0).collect();
        held_up.into_iter().for_each(|id| self.answer_closers(id));
    }

    fn answer_closers(&mut self, id: GroupId) {
        let error = self.overrun_error(&self.groups[&id]);
        for rank in self.groups.get_mut(&id).map(Progress::take_closers).unwrap_or_default() {
            self.send(rank, ToRank::Closed { group: id, error: error.as_ref().map(Into::into) });
        }
    }

    fn close(&mut self, id: GroupId) {
        // A vote elsewhere must reach the ranks before they are told that all is well.
        self.conclude_vote();
        self.note_overrun();
        if !self.has_verdict {
            self.answer_closers(id);
        }
        self.groups.remove(&id);
    }

    fn overrun_error(&self, group: &Progress) -> Option<Error> {
        let departure = group.overrun()?;
        Some(departure.error(&self.members[departure.rank].application.contact))
    }

    /// A departure fails only later calls, so it needs no verdict. But whoever started the job
    /// should hear that it came first.
    pub(super) fn note_overrun(&mut self) {
        if self.failure.is_none()
            && let Some(error) = self.groups.values().find_map(|group| self.overrun_error(group))
        {
            self.note_failure(error);
        }
    }
}
