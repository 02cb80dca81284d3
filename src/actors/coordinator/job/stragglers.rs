//! Says who is keeping whom waiting: as a warning at first, and at the call timeout as the verdict.

use std::time::Duration;

use tracing::warn;

use super::waits::Wait;
use super::{Job, Member, Presence};
use crate::error::{Error, ErrorKind, name_ranks, printable};
use crate::protocol::control::ToRank;

const LONGEST_WARNING_PERIOD: Duration = Duration::from_secs(60);
/// How long a warning or a timeout waits for every rank to report afresh.
const ROLL_CALL_TIMEOUT: Duration = Duration::from_millis(500);

impl Job {
    pub(super) fn check_waits(&mut self, now: Duration) {
        let waits =
            (0..self.members.len()).flat_map(|rank| self.waits_of(rank).map(move |it| (rank, it)));
        // A linked group's own coordinator keeps its time.
        let waits = waits.filter(|(_, wait)| !wait.group.is_linked);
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
        let (culprits, text) = self.explain(&wait, waited, probe);
        self.roll_call = None;
        if waited >= timeout {
            return self.fail(Error::blaming(ErrorKind::Timeout, culprits, text));
        }
        let waiters = (0..self.members.len()).filter(|&rank| self.wait_of(rank).is_some());
        self.warn(waiters.collect(), text, now);
    }

    /// Where the waits lead in a circle that is not known to be real, the nearest ranks will have to do.
    fn explain(&self, wait: &Wait<'_>, waited: Duration, probe: u64) -> (Vec<usize>, String) {
        let (mut culprits, call) = (self.first_causes(wait), wait.name() + &wait.unreceived());
        if culprits.is_empty() {
            if let Some((ranks, circle)) = self.known_circle() {
                return (ranks, format!("{call}: {circle}"));
            }
            culprits = wait.blockers();
        }
        let is_known = culprits.iter().all(|&rank| self.members[rank].answered_probe >= probe);
        let progress = is_known.then(|| wait.progress_of(&culprits)).flatten().unwrap_or_default();
        let text = self.describe(&call, waited, &culprits) + &progress;
        (culprits, text)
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

    pub(super) fn warn(&mut self, waiters: Vec<usize>, mut text: String, now: Duration) {
        // That host has the token, which another would need.
        let host = printable(
            &self.members[waiters.first().copied().unwrap_or(0)].application.contact.host,
        );
        text += &format!("; to look, run `allhands status` on host {host}, over ssh if need be");
        warn!("{text}");
        self.last_warning = now;
        for rank in waiters {
            if !self.members[rank].shares_our_process {
                self.send(rank, ToRank::Warning(text.clone()));
            }
        }
    }

    pub(super) fn name_all(&self, ranks: &[usize]) -> String {
        match *ranks {
            [] => "no rank in particular".to_owned(),
            [rank] => self.name(rank),
            _ => name_ranks(ranks),
        }
    }

    fn describe(&self, call: &str, waited: Duration, culprits: &[usize]) -> String {
        let seconds = (waited.as_secs_f64() * 10.0).round() / 10.0;
        format!("{call}: waiting {seconds} s for {}", self.name_all(culprits))
    }
}
