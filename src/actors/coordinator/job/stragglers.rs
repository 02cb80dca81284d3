//! Says who is keeping whom waiting: as a warning at first, and at the call timeout as the verdict.

use std::collections::BTreeSet;
use std::time::Duration;

use tracing::warn;

use super::progress::{Progress, Standing};
use super::{Job, Member, Presence};
use crate::error::{Error, ErrorKind, name_ranks, printable};
use crate::protocol::control::{MessageWait, ToRank, WORLD};

const LONGEST_WARNING_PERIOD: Duration = Duration::from_secs(60);
/// How long a warning or a timeout waits for every rank to report afresh.
const ROLL_CALL_TIMEOUT: Duration = Duration::from_millis(500);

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

    /// How far these ranks have come in its group, if they are all in it and equally far.
    fn progress_of(&self, ranks: &[usize]) -> Option<String> {
        let finished = |rank| self.group.members.get(rank).map(|member| member.report.finished);
        let count = finished(ranks.first()?)?;
        let place = if self.standing.report.group == WORLD { "" } else { " in this sub-group" };
        ranks.iter().all(|rank| finished(rank) == Some(count)).then(|| match count {
            0 => format!(", which finished no collective{place} yet"),
            _ => format!(", which last finished #{}{place}", count - 1),
        })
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
        let waits = self.standings(rank).flat_map(|(_, group, standing)| {
            let wait = move |since, is_collective| Wait { since, group, standing, is_collective };
            let in_call = standing.is_in_call().then(|| wait(standing.call_since, true));
            let in_message = standing.report.message_wait;
            in_call.into_iter().chain(in_message.map(|_| wait(standing.message_since, false)))
        });
        waits.min_by_key(|wait| wait.since)
    }

    pub(super) fn check_waits(&mut self, now: Duration) {
        let waits = (0..self.members.len()).filter_map(|rank| Some((rank, self.wait_of(rank)?)));
        let timeout_of = |rank: usize| self.members[rank].application.call_timeout;
        let first_due =
            waits.min_by_key(|(rank, wait)| wait.since.saturating_add(timeout_of(*rank)));
        let Some((rank, wait)) = first_due.filter(|_| !self.has_verdict) else {
            self.roll_call = None;
            return self.warn_closers(now);
        };
        let (waited, timeout) = (now.saturating_sub(wait.since), timeout_of(rank));
        if waited < timeout && !self.is_warning_due(wait.since, timeout, now) {
            self.roll_call = None;
            return;
        }
        // A heartbeat may be a quarter of a second old, and its rank many calls further on.
        let Some((probe, since)) = self.roll_call else {
            self.probe(0..self.members.len());
            self.roll_call = Some((self.probes, now));
            return;
        };
        let is_awaited =
            |it: &Member| it.presence == Presence::Present && it.answered_probe < probe;
        if now < since + ROLL_CALL_TIMEOUT && self.members.iter().any(is_awaited) {
            return;
        }
        let culprits = self.first_causes(&wait);
        let is_known = culprits.iter().all(|&rank| self.members[rank].answered_probe >= probe);
        let progress = is_known.then(|| wait.progress_of(&culprits)).flatten().unwrap_or_default();
        let text = self.describe(&wait.name(), waited, &culprits) + &progress;
        self.roll_call = None;
        if waited >= timeout {
            return self.fail(Error::blaming(ErrorKind::Timeout, culprits, text));
        }
        let waiters = (0..self.members.len()).filter(|&rank| self.wait_of(rank).is_some());
        self.warn(waiters.collect(), text, now);
    }

    /// A `close` has no timeout, since a rank may have long work of its own to do at the end.
    fn warn_closers(&mut self, now: Duration) {
        let closers = self.groups.values().flat_map(|group| {
            let closers = group.members.iter().filter(|(_, member)| member.is_closing);
            closers.map(move |(&rank, member)| (member.call_since, rank, group))
        });
        let first = closers.min_by_key(|closer| closer.0).filter(|_| !self.has_verdict);
        let Some((since, rank, group)) = first else { return };
        if self.is_warning_due(since, self.members[rank].application.call_timeout, now) {
            let text = self.describe("close", now - since, &group.ranks_that(|it| !it.has_left));
            self.warn(group.ranks_that(|member| member.is_closing), text, now);
        }
    }

    fn is_warning_due(&self, since: Duration, timeout: Duration, now: Duration) -> bool {
        now >= since.max(self.last_warning) + LONGEST_WARNING_PERIOD.min(timeout / 2)
    }

    fn warn(&mut self, waiters: Vec<usize>, text: String, now: Duration) {
        warn!("{text}");
        self.last_warning = now;
        for rank in waiters {
            if !self.members[rank].shares_our_process {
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
        let mut calls = BTreeSet::new();
        while let Some(rank) = to_visit.pop() {
            match self.wait_of(rank).filter(|wait| wait.standing.report.is_parked) {
                // All who are in one collective wait for the same ranks.
                Some(Wait { standing: Standing { report, .. }, is_collective: true, .. })
                    if !calls.insert((report.group, report.finished)) => {}
                Some(wait) => {
                    to_visit.extend(wait.blockers().into_iter().filter(|&r| seen.insert(r)))
                }
                None => causes.push(rank),
            }
        }
        causes.sort_unstable();
        if causes.is_empty() { nearest } else { causes }
    }

    fn describe(&self, call: &str, waited: Duration, culprits: &[usize]) -> String {
        let whom = match *culprits {
            [] => "no rank in particular".to_owned(),
            [rank] => self.name(rank),
            _ => name_ranks(culprits),
        };
        format!("{call}: waiting {} s for {whom}", (waited.as_secs_f64() * 10.0).round() / 10.0)
    }
}
