//! Finds each rank's recent share of time spent waiting, and the *straggler* that the others wait for.
//!
//! Calls make the ranks keep one pace, so the rank that comes to them last spends the least time in them.
//! That holds in sub-groups too, and for a rank that others wait for only through a third rank.
//!
//! Time spent moving data counts as time in calls. Otherwise a rank to which an algorithm gives more work,
//! such as a root, would be named for waiting less.

use std::time::Duration;

use super::usage::{LONG_WINDOW, SHORT_WINDOW, UsageHistory};
use super::{Job, Presence};
use crate::protocol::control::{Usage, WORLD};

/// Less time than this shows nothing.
const SHORTEST_WINDOW: Duration = Duration::from_secs(1);
/// The share of the time that the straggler must cost a typical other rank.
const MARGIN: f64 = 0.05;
/// It must do so in each of this many parts of the window, so that one delay names nobody.
const PARTS: u32 = 3;

pub(super) struct Balance {
    pub window: Duration,
    /// By rank. A rank that has left or is silent has no share.
    pub waiting_shares: Vec<Option<f64>>,
    pub straggler: Option<usize>,
}

impl Job {
    /// This is `None` until the ranks have reported for long enough, and after a verdict.
    pub(super) fn balance(&self, now: Duration) -> Option<Balance> {
        let short = self.balance_over(SHORT_WINDOW).filter(|_| !self.has_verdict)?;
        let has_long_steps = self.members.iter().any(|it| it.usage.has_long_steps(now));
        if has_long_steps && short.straggler.is_none() {
            self.balance_over(LONG_WINDOW)
        } else {
            Some(short)
        }
    }

    fn balance_over(&self, longest: Duration) -> Option<Balance> {
        let reporting = |rank: usize| {
            let member = &self.members[rank];
            let is_silent = member.silence > member.application.liveness_timeout / 4;
            let is_at_work = member.presence == Presence::Present && !self.is_closing(rank);
            Some((rank, &member.usage)).filter(|_| is_at_work && !is_silent)
        };
        let mut ranks = Vec::from_iter((0..self.members.len()).filter_map(reporting));
        let spans = ranks.iter().map(|(_, usage)| usage.span());
        let (first, end) =
            spans.reduce(|a, b| a.zip(b).map(|(a, b)| (a.0.max(b.0), a.1.min(b.1))))??;
        let window =
            Some(end.checked_sub(first)?.min(longest)).filter(|&it| it >= SHORTEST_WINDOW)?;
        let start = end - window;
        let mut waiting_shares = vec![None; self.members.len()];
        for &(rank, usage) in &ranks {
            waiting_shares[rank] = Some(usage.share(waited, start, end).min(1.0));
        }
        // A rank that makes no calls holds nobody up, unless the others are in a call that it has to make.
        let world = self.groups.get(&WORLD)?;
        if !world.members.values().any(|member| member.is_in_call()) {
            ranks.retain(|&(rank, _)| self.members[rank].last_in_call > start);
        }
        Some(Balance { window, waiting_shares, straggler: straggler(&ranks, start, end) })
    }
}

fn straggler(ranks: &[(usize, &UsageHistory)], start: Duration, end: Duration) -> Option<usize> {
    let shares =
        ranks.iter().map(|&(rank, usage)| (rank, usage, usage.share(in_calls, start, end)));
    let (candidate, own, _) = shares.min_by(|a, b| a.2.total_cmp(&b.2))?;
    let holds_up = |part, start, end| {
        let others = ranks.iter().filter(|(rank, _)| *rank != candidate);
        let shares = others.map(|(_, usage)| usage.share(part, start, end)).collect();
        lower_median(shares).is_some_and(|it| it >= own.share(part, start, end) + MARGIN)
    };
    let boundary = |index| start + (end - start) * index / PARTS;
    let is_steady = (0..PARTS).all(|it| holds_up(in_calls, boundary(it), boundary(it + 1)));
    (is_steady && holds_up(waited, start, end)).then_some(candidate)
}

fn waited(usage: Usage) -> Duration {
    usage.waited
}

fn in_calls(usage: Usage) -> Duration {
    usage.waited.saturating_add(usage.moved)
}

fn lower_median(mut shares: Vec<f64>) -> Option<f64> {
    let middle = shares.len().checked_sub(1)? / 2;
    Some(*shares.select_nth_unstable_by(middle, f64::total_cmp).1)
}
