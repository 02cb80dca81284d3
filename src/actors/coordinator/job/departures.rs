//! How ranks enter and leave a job's groups, and how the others hear of it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::progress::{Progress, Standing};
use super::{Job, Output, Presence};
use crate::protocol::control::{Departure, GroupId, MessageWait, SMALL_GROUP, ToRank, WORLD};

impl Job {
    /// Notes that `rank` has entered a sub-group. Each member names only the `next` few members, so we
    /// learn a large group's members bit by bit.
    pub(super) fn open(
        &mut self,
        rank: usize,
        id: GroupId,
        mut next: Vec<usize>,
        fails_alone: bool,
        now: Duration,
    ) {
        if self.failed_sub_groups.contains_key(&id) {
            return self.tell_sub_group_verdict(id, rank);
        }
        next.truncate(SMALL_GROUP);
        next.retain(|&member| member < self.members.len());
        let group = self.groups.entry(id).or_insert_with(|| {
            self.sub_groups += 1;
            Progress { number: self.sub_groups, fails_alone, ..Progress::default() }
        });
        for &member in next.iter().chain([&rank]) {
            if !group.members.entry(member).or_default().has_left {
                self.members[member].groups.insert(id);
            }
        }
        group.members.entry(rank).and_modify(|member| member.has_opened = true);
        match &group.limit {
            _ if group.members.len() <= SMALL_GROUP => self.watch(rank, id, MessageWait::ANY_RANK),
            &Some(Departure { rank: leaver, .. }) => self.tell_departure(id, leaver, [rank]),
            None => {}
        }
        next.retain(|&member| self.presence(member) != Presence::Present);
        next.into_iter().for_each(|member| self.depart(member, id, false, now));
    }

    pub(super) fn watch(&mut self, rank: usize, id: GroupId, peer: usize) {
        let Some(group) = self.groups.get_mut(&id) else { return };
        group.watches.insert((peer, rank));
        let mut leavers = match peer {
            MessageWait::ANY_RANK => group.ranks_that(|member| member.departure.is_some()),
            _ => vec![peer],
        };
        // A rank blames the first departure that it hears of. So it must first hear of the rank that
        // finished the fewest calls, because the other ranks may have left as a result.
        let first = group.limit.as_ref().map(|limit| limit.rank);
        leavers.sort_by_key(|&leaver| Some(leaver) != first);
        leavers.into_iter().for_each(|leaver| self.tell_departure(id, leaver, [rank]));
    }

    /// Takes a rank out of the job and all its groups.
    pub(super) fn dismiss(&mut self, rank: usize, presence: Presence, now: Duration) {
        if self.members[rank].presence == Presence::Present {
            self.members[rank].presence = presence;
            self.present -= 1;
            self.last_departure = now;
            self.outputs.extend(self.members[rank].connection.map(Output::HangUp));
            self.members[rank]
                .groups
                .clone()
                .into_iter()
                .for_each(|id| self.depart(rank, id, false, now));
        }
    }

    pub(super) fn depart(&mut self, rank: usize, id: GroupId, is_closing: bool, now: Duration) {
        let member = &mut self.members[rank];
        let Some(group) = self.groups.get_mut(&id).filter(|_| member.groups.remove(&id)) else {
            return;
        };
        let audience = group.depart(rank, member.application.contact.to_string(), is_closing, now);
        if group.is_empty() {
            self.review(now);
            self.close(id);
        } else {
            self.tell_departure(id, rank, audience);
        }
    }

    /// The groups that a rank has not left.
    pub(super) fn standings(
        &self,
        rank: usize,
    ) -> impl Iterator<Item = (GroupId, &Progress, &Standing)> {
        self.members[rank].groups.iter().map(move |id| {
            let group = &self.groups[id];
            (*id, group, &group.members[&rank])
        })
    }

    pub(super) fn is_closing(&self, rank: usize) -> bool {
        !self.members[rank].groups.contains(&WORLD)
    }

    /// Tells the members that a rank is closing. They can then end the calls that will never be matched,
    /// and so can the closing rank.
    pub(super) fn announce_closing(&mut self, id: GroupId, departure: Departure) {
        let Some(group) = self.groups.get_mut(&id).filter(|_| !self.has_verdict) else { return };
        let (rank, audience) = (departure.rank, group.note_departure(departure));
        self.tell_departure(id, rank, audience);
    }

    /// Tells `audience` that `leaver` has left or is closing. Does nothing if neither is the case.
    fn tell_departure(
        &mut self,
        id: GroupId,
        leaver: usize,
        audience: impl IntoIterator<Item = usize>,
    ) {
        // After a verdict, ranks leave because of it, and must not be blamed for that.
        let standing = self.groups[&id].members.get(&leaver).filter(|_| !self.has_verdict);
        let Some(&Standing { departure: Some(ref whole), has_left, .. }) = standing else { return };
        let Departure { rank, who, finished, message_bytes } = whole.clone();
        let sent = BTreeMap::from_iter(message_bytes);
        for member in audience {
            let message_bytes =
                sent.get(&member).map(|&bytes| (member, bytes)).into_iter().collect();
            let departure = Departure { rank, who: who.clone(), finished, message_bytes };
            self.send(
                member,
                match has_left {
                    true => ToRank::Left { group: id, departure },
                    false => ToRank::Closing { group: id, departure },
                },
            );
        }
    }

    /// Ends the wait of ranks that are closing a sub-group, if all its other members are waiting in other
    /// groups. Those members may be waiting for the closing ranks, and then nobody could go on.
    pub(super) fn release_closers(&mut self) {
        if self.has_verdict || self.vote.is_some() {
            return;
        }
        let groups = self.groups.values().filter(|group| group.limit.is_some());
        let closers: BTreeSet<usize> =
            groups.flat_map(|it| it.ranks_that(|it| it.is_closing)).collect();
        let waits_elsewhere = |rank: usize, id| {
            closers.contains(&rank)
                || self.standings(rank).any(|(other, _, it)| other != id && it.is_waiting())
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
        let Some(group) = self.groups.get_mut(&id) else { return };
        let error = group.overrun().map(Departure::error);
        for rank in group.take_closers() {
            self.send(rank, ToRank::Closed { group: id, error: error.as_ref().map(Into::into) });
        }
    }

    fn close(&mut self, id: GroupId) {
        // A pending mismatch in another group must reach the ranks before they are told that all is well.
        self.conclude_vote();
        self.note_overrun();
        if !self.has_verdict {
            self.answer_closers(id);
        }
        self.groups.remove(&id);
    }

    /// Records a departure that has failed calls as the job's failure. A departure fails only later
    /// calls, so it needs no verdict. But whoever started the job should hear that it was the first thing
    /// to go wrong.
    pub(super) fn note_overrun(&mut self) {
        let mut groups = self.groups.values().filter(|group| !group.fails_alone);
        if self.failure.is_none()
            && let Some(departure) = groups.find_map(Progress::overrun)
        {
            self.note_failure(departure.error());
        }
    }
}
