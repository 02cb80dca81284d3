//! What a rank is waiting in, and for whom.

use std::collections::BTreeSet;
use std::time::Duration;

use super::Job;
use super::progress::{Progress, Standing};
use crate::error::printable;
use crate::protocol::control::{MessageWait, WORLD};

/// A call in which a rank has made no progress for some time.
pub(super) struct Wait<'a> {
    pub since: Duration,
    pub group: &'a Progress,
    pub standing: &'a Standing,
    /// Unless it is a collective.
    pub message: Option<MessageWait>,
}

impl Wait<'_> {
    /// As in `all_reduce #41`.
    pub fn name(&self) -> String {
        let report = &self.standing.report;
        let kind = || report.present_call().map_or("call", |(call, _)| call.kind.into());
        self.message.map_or_else(|| format!("{} #{}", kind(), report.finished), |it| it.to_string())
    }

    /// With its arguments, source line and group.
    pub fn in_full(&self) -> String {
        let report = &self.standing.report;
        let mut text = match (self.message, report.present_call()) {
            (Some(message), _) => format!("{message} at {}", report.message_site),
            (None, Some((call, site))) => format!("#{} {call} at {site}", report.finished),
            (None, None) => self.name(),
        };
        if report.group != WORLD {
            text += &format!(" in sub-group {}", self.group.number);
        }
        printable(&text) + &self.unreceived()
    }

    pub fn unreceived(&self) -> String {
        let unreceived = self.message.and(self.standing.report.unreceived);
        unreceived.map_or(String::new(), |(sender, tag)| {
            format!(" (a message from rank {sender} with tag {tag} lies unreceived)")
        })
    }

    /// How far these ranks have come in its group, if they are all in it and equally far.
    pub fn progress_of(&self, ranks: &[usize]) -> Option<String> {
        let finished = |rank| self.group.members.get(rank).map(|member| member.report.finished);
        let count = finished(ranks.first()?)?;
        let place = if self.standing.report.group == WORLD { "" } else { " in this sub-group" };
        ranks.iter().all(|rank| finished(rank) == Some(count)).then(|| match count {
            0 => format!(", which finished no collective{place} yet"),
            _ => format!(", which last finished #{}{place}", count - 1),
        })
    }

    pub fn blockers(&self) -> Vec<usize> {
        match self.message {
            Some(MessageWait { peer: MessageWait::ANY_RANK, .. }) => {
                self.group.ranks_that(|it| !it.has_left && !std::ptr::eq(it, self.standing))
            }
            Some(message) => {
                Vec::from_iter(Some(message.peer).filter(|p| self.group.members.contains_key(p)))
            }
            None => self.group.stragglers(self.standing.report.finished),
        }
    }
}

impl Job {
    pub(super) fn waits_of(&self, rank: usize) -> impl Iterator<Item = Wait<'_>> {
        self.standings(rank).flat_map(|(_, group, standing)| {
            let wait = move |since, message| Wait { since, group, standing, message };
            let in_call = standing.is_in_call().then(|| wait(standing.call_since, None));
            let message = standing.report.message_wait;
            in_call.into_iter().chain(message.map(|_| wait(standing.message_since, message)))
        })
    }

    /// The wait that holds a rank up: the longest of those that its program attends to most.
    pub(super) fn wait_of(&self, rank: usize) -> Option<Wait<'_>> {
        let order = |wait: &Wait| (std::cmp::Reverse(wait.standing.report.attention), wait.since);
        self.waits_of(rank).min_by_key(order)
    }

    /// Follows the chain of waits to the ranks that wait for nobody. There are none if it only leads
    /// in a circle.
    pub(super) fn first_causes(&self, wait: &Wait<'_>) -> Vec<usize> {
        let mut to_visit = wait.blockers();
        let mut seen = BTreeSet::from_iter(to_visit.iter().copied());
        let (mut calls, mut causes) = (BTreeSet::new(), Vec::new());
        while let Some(rank) = to_visit.pop() {
            match self.wait_of(rank).filter(|wait| wait.standing.report.is_parked) {
                // All who are in one collective wait for the same ranks.
                Some(Wait { standing: Standing { report, .. }, message: None, .. })
                    if !calls.insert((report.group, report.finished)) => {}
                Some(wait) => {
                    to_visit.extend(wait.blockers().into_iter().filter(|&r| seen.insert(r)))
                }
                None => causes.push(rank),
            }
        }
        causes.sort_unstable();
        causes
    }
}
