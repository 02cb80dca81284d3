//! What the coordinator knows of one group: each member's last report, and who has left.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::protocol::control::{Departure, MAX_AWAITED, MessageWait, Report, SMALL_GROUP};

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Progress {
    /// The number by which error messages name a sub-group, counting from 1.
    pub number: usize,
    /// Whether a timeout, a mismatch or an abort in this group leaves the job's other groups usable.
    pub fails_alone: bool,
    /// The members, by their rank in the world.
    pub members: BTreeMap<usize, Standing>,
    pub left: usize,
    /// Pairs of a peer and a member that wants to hear when that peer leaves.
    pub watches: BTreeSet<(usize, usize)>,
    /// The departure with the fewest finished calls, beyond which no call can finish.
    pub limit: Option<Departure>,
    /// A report has brought new calls since they were last compared.
    pub has_new_calls: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Standing {
    pub report: Report,
    /// Whether the member has told us that it is in the group. Only then can it take news of the group.
    pub has_opened: bool,
    pub has_left: bool,
    /// The member's call timeout in this group, if that is not the call timeout of its application.
    pub call_timeout: Option<Duration>,
    /// Set once the member has left, or has said that it will make no more calls.
    pub departure: Option<Departure>,
    /// Whether the member has left by `close`, and waits to hear that all members have left.
    pub is_closing: bool,
    /// When its collectives were last seen to move, or it left.
    pub call_since: Duration,
    /// When each of the report's awaited messages was first seen to be awaited.
    pub awaited_since: Vec<Duration>,
    /// Its engine was asleep at the report before the last.
    was_parked: bool,
}

impl Standing {
    pub fn is_in_call(&self) -> bool {
        !self.has_left && self.report.started > self.report.finished
    }

    pub fn is_waiting(&self) -> bool {
        self.is_closing || self.is_in_call() || !self.has_left && self.report.has_messages
    }

    /// Whether the member's engine has a driver. Two reports count, because a single report may catch a
    /// sleeping driver while it is briefly awake.
    pub fn is_driven(&self) -> bool {
        self.report.is_parked || self.was_parked
    }
}

impl Progress {
    pub fn new(members: impl IntoIterator<Item = usize>) -> Self {
        let members = members.into_iter().map(|rank| (rank, Standing::default())).collect();
        Self { members, ..Self::default() }
    }

    /// Returns whether the member has made progress since its last report.
    pub fn record(&mut self, rank: usize, mut report: Report, now: Duration) -> bool {
        let Some(member) = self.members.get_mut(&rank).filter(|member| !member.has_left) else {
            return false;
        };
        let has_moved =
            (member.report.finished, member.report.progress) != (report.finished, report.progress);
        if !member.is_in_call() || has_moved {
            member.call_since = now;
        }
        report.awaited.truncate(MAX_AWAITED);
        let since = |wait| {
            let known = member.report.awaited.iter().position(|known| known.wait == wait);
            known.map_or(now, |index| member.awaited_since[index])
        };
        member.awaited_since = report.awaited.iter().map(|it| since(it.wait)).collect();
        member.was_parked = member.report.is_parked;
        let is_active = member.report.activity != report.activity;
        self.has_new_calls |= member.report.started != report.started;
        member.report = report;
        is_active
    }

    /// Notes that `rank` has left, and returns the members that must be told.
    pub fn depart(
        &mut self,
        rank: usize,
        who: String,
        is_closing: bool,
        now: Duration,
    ) -> Vec<usize> {
        let member = self.members.entry(rank).or_default();
        (member.has_left, member.is_closing, member.call_since) = (true, is_closing, now);
        self.left += 1;
        let (finished, message_bytes) =
            (member.report.finished, std::mem::take(&mut member.report.message_bytes));
        self.note_departure(Departure { rank, who, finished, message_bytes })
    }

    /// Notes that a member will make no more calls, and returns the members that must be told. In a large
    /// group, all are told only if the departure lowers the number of calls that can finish. Otherwise n
    /// departures would cost n² messages.
    pub fn note_departure(&mut self, departure: Departure) -> Vec<usize> {
        let rank = departure.rank;
        let Some(member) = self.members.get_mut(&rank) else { return Vec::new() };
        member.departure = Some(departure.clone());
        let lowers_limit =
            self.limit.as_ref().is_none_or(|limit| departure.finished < limit.finished);
        if lowers_limit {
            self.limit = Some(departure);
        }
        let can_hear = |member: &Standing| member.has_opened && !member.has_left;
        if lowers_limit || self.members.len() <= SMALL_GROUP {
            return self.ranks_that(can_hear);
        }
        let watches =
            |peer| self.watches.range((peer, 0)..=(peer, usize::MAX)).map(|watch| watch.1);
        let watchers = watches(rank).chain(watches(MessageWait::ANY_RANK));
        watchers.filter(|watcher| self.members.get(watcher).is_some_and(can_hear)).collect()
    }

    /// Returns the members that wait in `close`, and counts them as answered.
    pub fn take_closers(&mut self) -> Vec<usize> {
        let members = self.members.iter_mut();
        members
            .filter_map(|(&rank, it)| std::mem::take(&mut it.is_closing).then_some(rank))
            .collect()
    }

    pub fn is_empty(&self) -> bool {
        self.left == self.members.len()
    }

    /// The departure with the fewest finished calls, if some member has begun a call beyond those.
    pub fn overrun(&self) -> Option<&Departure> {
        let mut reports = self.members.values().map(|member| &member.report);
        self.limit
            .as_ref()
            .filter(|limit| reports.any(|report| report.overran || report.started > limit.finished))
    }

    pub fn ranks_that(&self, holds: impl Fn(&Standing) -> bool) -> Vec<usize> {
        self.members.iter().filter(|(_, member)| holds(member)).map(|(&rank, _)| rank).collect()
    }

    /// The members that hold up call `number`. They are the members furthest behind, if those have not
    /// begun the call. Otherwise they are the members that are in a call but are not asleep waiting for
    /// it.
    pub fn stragglers(&self, number: u64) -> Vec<usize> {
        let present = self.members.values().filter(|member| !member.has_left);
        match present.map(|member| member.report.started).min().filter(|&fewest| fewest <= number) {
            Some(fewest) => self.ranks_that(|m| !m.has_left && m.report.started == fewest),
            None => self.ranks_that(|member| member.is_in_call() && !member.report.is_parked),
        }
    }
}
