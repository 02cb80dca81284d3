//! Says who is keeping whom waiting: as a warning at first, and at the call timeout as the verdict.

use std::collections::BTreeSet;
use std::time::Duration;

use tracing::warn;

use super::Job;
use super::progress::{Progress, Standing};
use crate::error::{Error, ErrorKind, name_ranks, printable};
use crate::protocol::control::{MessageWait, ToRank};

const LONGEST_WARNING_PERIOD: Duration = Duration::from_secs(60);

/// A call in which a rank has made no progress for some time.
pub(super) struct Wait<'a> {
    pub since: Duration,
    group: &'a Progress,
    standing: &'a Standing,
    is_collective: bool,
}

impl Wait<'_> {
    /// As in `all_reduce #41`.
    fn name(&self) -> String {
        let report = &self.standing.report;
        match report.message_wait.filter(|_| !self.is_collective) {
            Some(message) => message.to_string(),
            None => {
                let kind = report.present_call().map_or("call", |(call, _)| call.kind.into());
                format!("{kind} #{}", report.finished)
            }
        }
    }

    /// With its arguments and source line.
    pub fn in_full(&self) -> String {
        let report = &self.standing.report;
        match report.present_call().filter(|_| self.is_collective) {
            Some((call, site)) => printable(&format!("#{} {call} at {site}", report.finished)),
            None => self.name(),
        }
    }

    fn blockers(&self) -> Vec<usize> {
        let report = &self.standing.report;
        match report.message_wait.filter(|_| !self.is_collective) {
            Some(MessageWait { peer: MessageWait::ANY_RANK, .. }) => {
                self.group.ranks_that(|it| !it.has_left && !std::ptr::eq(it, self.standing))
            }
            Some(message) => {
                Vec::from_iter(Some(message.peer).filter(|p| self.group.members.contains_key(p)))
            }
            None => self.group.stragglers(report.finished),
        }
    }
}

impl Job {
    /// A rank's longest wait.
    pub(super) fn wait_of(&self, rank: usize) -> Option<Wait<'_>> {
        let waits = self.groups.values().flat_map(|group| {
            let standing = group.members.get(&rank).filter(|standing| !standing.has_left);
            standing.into_iter().flat_map(move |standing| {
                let wait = |since, is_collective| Wait { since, group, standing, is_collective };
                let in_call = standing.is_in_call().then(|| wait(standing.call_since, true));
                let in_message = standing.report.message_wait;
                in_call.into_iter().chain(in_message.map(|_| wait(standing.message_since, false)))
            })
        });
        waits.min_by_key(|wait| wait.since)
    }

    pub(super) fn check_waits(&mut self, now: Duration) {
        let waits = (0..self.members.len()).filter_map(|rank| Some((rank, self.wait_of(rank)?)));
        let timeout_of = |rank: usize| self.members[rank].application.call_timeout;
        let first_due =
            waits.min_by_key(|(rank, wait)| wait.since.saturating_add(timeout_of(*rank)));
        let Some((rank, wait)) = first_due.filter(|_| !self.has_verdict) else { return };
        let (waited, timeout) = (now.saturating_sub(wait.since), timeout_of(rank));
        let period = LONGEST_WARNING_PERIOD.min(timeout / 2);
        if waited < timeout && now < wait.since.max(self.last_warning) + period {
            return;
        }
        let culprits = self.first_causes(&wait);
        let text = format!(
            "{}: waiting {} s for {}",
            wait.name(),
            (waited.as_secs_f64() * 10.0).round() / 10.0,
            self.describe(&culprits, wait.group),
        );
        if waited >= timeout {
            return self.fail(Error::blaming(ErrorKind::Timeout, culprits, text));
        }
        warn!("{text}");
        self.last_warning = now;
        for rank in 0..self.members.len() {
            if self.wait_of(rank).is_some() {
                self.send(rank, ToRank::Warning(text.clone()));
            }
        }
    }

    /// Follows the chain of waits to the ranks that wait for nobody. Where it only leads in a
    /// circle, the nearest will have to do.
    fn first_causes(&self, wait: &Wait<'_>) -> Vec<usize> {
        let nearest = wait.blockers();
        let mut seen: BTreeSet<usize> = nearest.iter().copied().collect();
        let (mut to_visit, mut causes) = (nearest.clone(), Vec::new());
        while let Some(rank) = to_visit.pop() {
            match self.wait_of(rank).filter(|wait| wait.standing.report.is_parked) {
                Some(wait) => {
                    to_visit.extend(wait.blockers().into_iter().filter(|&r| seen.insert(r)))
                }
                None => causes.push(rank),
            }
        }
        causes.sort_unstable();
        if causes.is_empty() { nearest } else { causes }
    }

    fn describe(&self, culprits: &[usize], group: &Progress) -> String {
        let whom = match *culprits {
            [] => return "no rank in particular".to_owned(),
            [rank] => self.name(rank),
            _ => name_ranks(culprits),
        };
        let finished = culprits.iter().filter_map(|rank| group.members.get(rank));
        match finished.map(|standing| standing.report.finished).min() {
            Some(0) => format!("{whom}, which finished no call yet"),
            Some(count) => format!("{whom}, which last finished #{}", count - 1),
            None => whom,
        }
    }
}
