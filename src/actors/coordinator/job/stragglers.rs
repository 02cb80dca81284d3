//! Reports which ranks keep other ranks waiting. It warns at first, and gives a verdict at the call timeout.

use std::time::Duration;

use tracing::warn;

use super::blame::Blame;
use super::progress::Standing;
use super::stalls::Stalls;
use super::waits::Wait;
use super::{Job, Member, Presence};
use crate::error::{Error, ErrorKind, name_ranks, printable};
use crate::protocol::control::{Attention, ToRank, WORLD};

const LONGEST_WARNING_PERIOD: Duration = Duration::from_secs(60);
/// How long a warning or a timeout waits for every rank to report afresh.
const ROLL_CALL_TIMEOUT: Duration = Duration::from_millis(500);

impl Job {
    pub(super) fn check_waits(&mut self, now: Duration) {
        if self.has_verdict || self.timed_waits().next().is_none() {
            self.roll_call = None;
            return self.warn_closers(now);
        }
        let Some((wait, stalls)) = self.due_wait(now) else {
            self.roll_call = None;
            return;
        };
        let (waited, timeout) = (now.saturating_sub(stalls.since(&wait)), self.timeout_of(&wait));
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
        let (culprits, text) = self.explain(&wait, self.blame(&wait, &stalls, now), waited, probe);
        let group = wait.standing.report.group;
        self.roll_call = None;
        if waited >= timeout {
            return self.fail_in(group, Error::blaming(ErrorKind::Timeout, culprits, text));
        }
        let waiters = (0..self.members.len()).filter(|&rank| self.wait_of(rank).is_some());
        self.warn(waiters.collect(), text, now);
    }

    /// The waits that can time out: every unfinished collective, and each rank's main wait if that is a
    /// send or a receive. A sub-group that fails alone has its own timeout, so all its waits count.
    fn timed_waits(&self) -> impl Iterator<Item = Wait<'_>> {
        let of_rank = |rank| {
            let own = self.waits_of(rank).filter(|it| it.message.is_none() || it.group.fails_alone);
            own.chain(self.wait_of(rank).filter(|wait| wait.message.is_some()))
        };
        (0..self.members.len()).flat_map(of_rank)
    }

    /// The wait that will time out first, if it has been stalled for long enough to warn of it.
    fn due_wait(&self, now: Duration) -> Option<(Wait<'_>, Stalls)> {
        let is_due = |wait: &Wait<'_>, since: Duration| {
            now.saturating_sub(since) >= self.timeout_of(wait)
                || self.is_warning_due(since, self.call_timeout(wait.rank, wait.standing), now)
        };
        // No wait can have stalled before this time. Checking that first usually spares us computing the
        // stalls.
        let earliest = |wait: &Wait<'_>| wait.message.map_or(wait.since, |_| self.idle_since(wait));
        let mut old = self.timed_waits().filter(|wait| is_due(wait, earliest(wait))).peekable();
        let stalls = old.peek().map(|_| self.stalls())?;
        let due = old.filter(|wait| is_due(wait, stalls.since(wait)));
        let deadline = |wait: &Wait<'_>| stalls.since(wait).saturating_add(self.timeout_of(wait));
        Some((due.min_by_key(|wait| (deadline(wait), !wait.holds_up()))?, stalls))
    }

    fn call_timeout(&self, rank: usize, standing: &Standing) -> Duration {
        standing.call_timeout.unwrap_or(self.members[rank].application.call_timeout)
    }

    /// A posted call that only `close` waits for has no timeout, like `close` itself. In a sub-group it
    /// does need a timeout, since its peer may be stuck in the same way while closing another sub-group.
    fn timeout_of(&self, wait: &Wait<'_>) -> Duration {
        match wait.attention {
            Attention::Closing if wait.standing.report.group == WORLD => Duration::MAX,
            _ => self.call_timeout(wait.rank, wait.standing),
        }
    }

    /// Returns the ranks to blame for `wait`, and the text that says so. If the waits form an unconfirmed
    /// circle, it blames the ranks that `wait` directly waits for.
    fn explain(
        &self,
        wait: &Wait<'_>,
        blame: Blame<'_>,
        waited: Duration,
        probe: u64,
    ) -> (Vec<usize>, String) {
        let call = wait.name() + &wait.unreceived();
        if let Some(circle) = blame.circle {
            return (blame.ranks, format!("{call}: {circle}"));
        }
        let culprits = if blame.ranks.is_empty() { wait.blockers() } else { blame.ranks };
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
        if self.is_warning_due(since, self.call_timeout(rank, &group.members[&rank]), now) {
            let text = self.describe("close", now - since, &group.ranks_that(|it| !it.has_left));
            self.warn(group.ranks_that(|member| member.is_closing), text, now);
        }
    }

    fn is_warning_due(&self, since: Duration, timeout: Duration, now: Duration) -> bool {
        now >= since.max(self.last_warning) + LONGEST_WARNING_PERIOD.min(timeout / 2)
    }

    pub(super) fn warn(&mut self, waiters: Vec<usize>, mut text: String, now: Duration) {
        // We name a rank's host because `allhands status` needs the token, and that host has it.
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
