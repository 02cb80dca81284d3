//! What the coordinator knows of one group: each member's last report, and who has left.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crate::protocol::control::{Departure, Report};

pub(super) struct Progress {
    /// By rank in the world.
    pub members: BTreeMap<usize, Standing>,
    /// In the order they happened.
    departures: Vec<Departure>,
    /// How many of those the members have been told of.
    announced: usize,
    /// The departure with the fewest finished calls, beyond which no call can finish.
    pub limit: Option<Departure>,
    /// A report has brought new calls since they were last compared.
    pub has_new_calls: bool,
}

#[derive(Default)]
pub(super) struct Standing {
    pub report: Report,
    /// It has told us that it is in the group, and so can take news of it.
    pub has_opened: bool,
    pub has_left: bool,
    /// It has left by `close`, and waits to hear that all have.
    pub is_closing: bool,
    /// When its collectives were last seen to move or it left, and when its present send or receive
    /// began.
    pub call_since: Duration,
    pub message_since: Duration,
}

impl Standing {
    pub fn is_in_call(&self) -> bool {
        !self.has_left && self.report.started > self.report.finished
    }

    pub fn is_waiting(&self) -> bool {
        self.is_closing || self.is_in_call() || !self.has_left && self.report.message_wait.is_some()
    }
}

impl Progress {
    pub fn new(members: impl IntoIterator<Item = usize>) -> Self {
        let members = members.into_iter().map(|rank| (rank, Standing::default())).collect();
        Self { members, departures: Vec::new(), announced: 0, limit: None, has_new_calls: false }
    }

    pub fn record(&mut self, rank: usize, report: Report, now: Duration) {
        let Some(member) = self.members.get_mut(&rank).filter(|member| !member.has_left) else {
            return;
        };
        let has_moved =
            (member.report.finished, member.report.progress) != (report.finished, report.progress);
        if !member.is_in_call() || has_moved {
            member.call_since = now;
        }
        if member.report.message_wait != report.message_wait {
            member.message_since = now;
        }
        self.has_new_calls |= member.report.started != report.started;
        member.report = report;
    }

    /// Returns whether this departure dooms calls that could finish until now.
    pub fn depart(&mut self, rank: usize, is_closing: bool, now: Duration) -> bool {
        let Some(member) = self.members.get_mut(&rank).filter(|member| !member.has_left) else {
            return false;
        };
        (member.has_left, member.is_closing, member.call_since) = (true, is_closing, now);
        let departure = Departure {
            rank,
            finished: member.report.finished,
            message_bytes: std::mem::take(&mut member.report.message_bytes),
        };
        self.departures.push(departure.clone());
        self.lower_limit(departure)
    }

    /// Notes that a member will make no more calls, and returns whether that is the lowest limit yet.
    pub fn lower_limit(&mut self, departure: Departure) -> bool {
        let lowers_limit =
            self.limit.as_ref().is_none_or(|limit| departure.finished < limit.finished);
        if lowers_limit {
            self.limit = Some(departure);
        }
        lowers_limit
    }

    /// Those who wait in `close`. They now count as answered.
    pub fn take_closers(&mut self) -> Vec<usize> {
        let members = self.members.iter_mut();
        members
            .filter_map(|(&rank, it)| std::mem::take(&mut it.is_closing).then_some(rank))
            .collect()
    }

    pub fn is_empty(&self) -> bool {
        self.departures.len() == self.members.len()
    }

    /// The departures that the members have been told of.
    pub fn announced(&self) -> &[Departure] {
        &self.departures[..self.announced]
    }

    /// The departures that they have not, if there are any. They now count as announced.
    pub fn take_unannounced(&mut self) -> Option<Arc<[Departure]>> {
        let first = std::mem::replace(&mut self.announced, self.departures.len());
        (first < self.announced).then(|| self.departures[first..].into())
    }

    /// The departure that came too soon, if some member has gone beyond it.
    pub fn overrun(&self) -> Option<&Departure> {
        let mut reports = self.members.values().map(|member| &member.report);
        self.limit
            .as_ref()
            .filter(|limit| reports.any(|report| report.overran || report.started > limit.finished))
    }

    pub fn ranks_that(&self, holds: impl Fn(&Standing) -> bool) -> Vec<usize> {
        self.members.iter().filter(|(_, member)| holds(member)).map(|(&rank, _)| rank).collect()
    }

    /// Who holds up call `number`: the members furthest behind, if they have not begun it, or else
    /// those who are in a call but not seeing to it.
    pub fn stragglers(&self, number: u64) -> Vec<usize> {
        let present = self.members.values().filter(|member| !member.has_left);
        match present.map(|member| member.report.started).min().filter(|&fewest| fewest <= number) {
            Some(fewest) => self.ranks_that(|m| !m.has_left && m.report.started == fewest),
            None => self.ranks_that(|member| member.is_in_call() && !member.report.is_parked),
        }
    }
}
