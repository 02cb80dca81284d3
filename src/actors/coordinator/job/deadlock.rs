//! Confirms that a circle of waits is real, reports it, and fails the job if nothing can break it.
//!
//! Heartbeats may be stale, and a message may be on its way. So the coordinator *inspects* the ranks, by
//! asking each for a fresh report. The circle is real if each rank is still in the same wait, and has
//! received all that its peer has sent.

use std::time::Duration;

use super::circle::Hop;
use super::waits::Wait;
use super::{Job, Presence};
use crate::error::{Error, ErrorKind, name_ranks};
use crate::protocol::control::{Attention, Exchange, Inspection, ToRank};

/// How long ranks must have waited before we suspect a circle, unless their timeouts are short. We look
/// for a circle twice in this time.
const SUSPICION: Duration = Duration::from_secs(2);
/// How long we wait before failing a certain deadlock, so that a user can look with `status` or a debugger.
const GRACE: Duration = Duration::from_secs(60);
const MAX_SHOWN: usize = 8;

pub(super) struct Circle {
    hops: Vec<Hop>,
    /// The waits of the ranks that we inspect. `probe` is the number of the probe that they must answer.
    inspected: Vec<Hop>,
    probe: u64,
    /// The circle's description, once it has been confirmed.
    text: Option<String>,
    has_warned: bool,
}

/// A circle that is real.
pub(super) struct KnownCircle<'a> {
    pub ranks: Vec<usize>,
    pub text: &'a str,
    /// All the ranks concerned are held up by their waits.
    pub is_deadlock: bool,
}

impl Job {
    pub(super) fn known_circle(&self) -> Option<KnownCircle<'_>> {
        let Circle { hops, inspected, text, .. } =
            self.circle.as_ref().filter(|it| self.still_wait(&it.hops))?;
        let mut ranks = Vec::from_iter(hops.iter().map(|hop| hop.rank));
        ranks.sort_unstable();
        let is_deadlock = inspected.iter().all(|hop| self.is_held_up(hop.rank));
        Some(KnownCircle { ranks, text: text.as_deref()?, is_deadlock })
    }

    pub(super) fn check_circles(&mut self, now: Duration) {
        let founder = self.founder();
        let suspicion = SUSPICION.min(founder.liveness_timeout.min(founder.call_timeout) / 4);
        if self.has_verdict || self.vote.is_some() || now < self.last_circle_check + suspicion / 2 {
            return;
        }
        self.last_circle_check = now;
        let last = self.circle.take().filter(|circle| self.still_wait(&circle.inspected));
        let Some(mut circle) = last.or_else(|| self.suspect_circle(now.saturating_sub(suspicion)))
        else {
            return;
        };
        let has_answered = |hop: &Hop| self.members[hop.rank].answered_probe >= circle.probe;
        if circle.probe > 0 && circle.inspected.iter().all(has_answered) {
            if !self.is_settled(&circle) {
                return;
            }
            self.confirm(&mut circle, now);
            circle.probe = 0;
        }
        if circle.probe == 0 {
            self.probes += 1;
            circle.probe = self.probes;
            circle
                .inspected
                .iter()
                .for_each(|hop| self.send(hop.rank, ToRank::Inspect(circle.probe)));
        }
        self.circle = Some(circle);
    }

    fn suspect_circle(&self, cutoff: Duration) -> Option<Circle> {
        let hops = self.find_circle(cutoff)?;
        let everyone = (0..self.members.len()).filter_map(|rank| self.hop_of(rank));
        let inspected =
            if hops.iter().any(Hop::is_open_to_all) { everyone.collect() } else { hops.clone() };
        Some(Circle { hops, inspected, probe: 0, text: None, has_warned: false })
    }

    fn wait_at(&self, hop: &Hop) -> Option<Wait<'_>> {
        let wait = self.wait_of(hop.rank).filter(|_| self.hop_of(hop.rank) == Some(*hop));
        wait.filter(|_| self.presence(hop.rank) == Presence::Present)
    }

    fn still_wait(&self, hops: &[Hop]) -> bool {
        hops.iter().all(|hop| self.wait_at(hop).is_some())
    }

    /// Whether no message that could end one of the waits is still in flight, in either direction.
    fn is_settled(&self, Circle { hops, inspected, .. }: &Circle) -> bool {
        let exchanges = |rank: usize, group| self.members[rank].inspection.exchanges.get(&group);
        let is_settled = |group, rank, peer| {
            let exchange =
                |one, other| Some(exchanges(one, group)?.get(&other).copied().unwrap_or_default());
            peer < self.members.len()
                && exchange(rank, peer)
                    .zip(exchange(peer, rank))
                    .is_some_and(|(ours, theirs)| Exchange::are_settled(ours, theirs))
        };
        if !hops.iter().any(Hop::is_open_to_all) {
            return hops
                .iter()
                .all(|hop| hop.message.is_none_or(|it| is_settled(hop.group, hop.rank, it.peer)));
        }
        inspected.iter().all(|&Hop { rank, .. }| {
            self.members[rank].groups.iter().all(|&group| {
                exchanges(rank, group)
                    .is_some_and(|it| it.keys().all(|&peer| is_settled(group, rank, peer)))
            })
        })
    }

    fn confirm(&mut self, circle: &mut Circle, now: Duration) {
        let waits = Vec::from_iter(circle.inspected.iter().filter_map(|hop| self.wait_at(hop)));
        let attention = waits.iter().map(|wait| wait.attention).min();
        let began = circle.inspected.iter().map(|hop| hop.since).max().unwrap_or(now);
        let is_alone = |hop: &Hop| {
            matches!(self.members[hop.rank].inspection, Inspection { is_alone: true, calls: 1, .. })
        };
        let is_certain =
            attention == Some(Attention::Blocked) && circle.inspected.iter().all(is_alone);
        let free = Vec::from_iter(waits.iter().filter(|it| !it.holds_up()).map(|it| it.rank));
        let verdict = match free.is_empty() {
            _ if is_certain => "deadlock, as ranks wait for each other in a circle",
            true => {
                "deadlock unless another thread or task steps in, as ranks wait for each other in a circle"
            }
            false => &format!(
                "calls wait for each other in a circle, though {} may be doing other work",
                name_ranks(&free)
            ),
        };
        let text = circle.text.insert(format!("{verdict}: {}", self.show(&circle.hops))).clone();
        let ranks = Vec::from_iter(circle.inspected.iter().map(|hop| hop.rank));
        if is_certain && now >= began + GRACE {
            self.fail(Error::blaming(ErrorKind::Mismatch, ranks, text));
        } else if free.is_empty() && !std::mem::replace(&mut circle.has_warned, true) {
            ranks.iter().for_each(|&rank| self.send(rank, ToRank::Deadlock(text.clone())));
            self.warn(ranks, text, now);
        }
    }

    fn show(&self, hops: &[Hop]) -> String {
        let show = |(hop, next): (&Hop, &Hop)| {
            Some(format!(
                "rank {} waits for rank {} in {}",
                hop.rank,
                next.rank,
                self.wait_at(hop)?.in_full()
            ))
        };
        let pairs = hops.iter().zip(hops.iter().cycle().skip(1));
        let mut shown: Vec<String> = pairs.take(MAX_SHOWN).filter_map(show).collect();
        shown.extend(
            (hops.len() > MAX_SHOWN).then(|| format!("and {} more", hops.len() - MAX_SHOWN)),
        );
        shown.join("; ")
    }
}
