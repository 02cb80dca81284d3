//! Finds each rank's recent share of time spent waiting, and the *straggler* that the others wait for.
//!
//! Calls make the ranks keep one pace, so the rank that comes to them last spends the least time in them.
//! That holds in sub-groups too, and for a rank that others wait for only through a third rank.
//!
//! Time spent moving data counts as time in calls. Otherwise a rank to which an algorithm gives more work,
//! such as a root, would be named for waiting less.

use std::ops::Range;
use std::time::Duration;

use super::usage::{LONG_WINDOW, SHORT_WINDOW, UsageHistory};
use super::{Job, Presence};
use crate::protocol::control::{Usage, WORLD};

/// Less time than this shows nothing.
const SHORTEST_WINDOW: Duration = Duration::from_secs(1);
/// The straggler must keep the others waiting in each of this many parts of a window, so that one short
/// delay names nobody.
const PARTS: u32 = 3;

/// A window of time, and the share of each part of it that the straggler must cost a typical other rank.
struct Rule(Duration, Range<f64>);

const USUAL: Rule = Rule(SHORT_WINDOW, 0.05..f64::INFINITY);
const FOR_LONG_STEPS: Rule = Rule(LONG_WINDOW, USUAL.1);
/// Names a rank soon after it has become slow. Chance counts for more in so short a window, and one delay
/// could reach into all its parts, though only by filling most of the middle part.
const QUICK: Rule = Rule(Duration::from_secs(3), 0.1..0.5);

pub(super) struct Balance {
    pub window: Duration,
    /// By rank. A rank that has left or is silent has no share.
    pub waiting_shares: Vec<Option<f64>>,
    pub straggler: Option<usize>,
}

impl Job {
    /// This is `None` until the ranks have reported for long enough, and after a verdict.
    pub(super) fn balance(&self, now: Duration) -> Option<Balance> {
        let usual = self.balance_by(USUAL).filter(|_| !self.has_verdict)?;
        if usual.straggler.is_some() {
            Some(usual)
        } else if let Some(quick) = self.balance_by(QUICK).filter(|it| it.straggler.is_some()) {
            Some(quick)
        } else if self.members.iter().any(|it| it.usage.has_long_steps(now)) {
            self.balance_by(FOR_LONG_STEPS)
        } else {
            Some(usual)
        }
    }

    fn balance_by(&self, Rule(longest, cost): Rule) -> Option<Balance> {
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
        Some(Balance { window, waiting_shares, straggler: straggler(&ranks, start, end, cost) })
    }
}

fn straggler(
    ranks: &[(usize, &UsageHistory)],
    start: Duration,
    end: Duration,
    cost: Range<f64>,
) -> Option<usize> {
    let shares =
        ranks.iter().map(|&(rank, usage)| (rank, usage, usage.share(in_calls, start, end)));
    let (candidate, own, _) = shares.min_by(|a, b| a.2.total_cmp(&b.2))?;
    let holds_up = |part, start, end| {
        let others = ranks.iter().filter(|(rank, _)| *rank != candidate);
        let shares = others.map(|(_, usage)| usage.share(part, start, end)).collect();
        lower_median(shares).is_some_and(|it| cost.contains(&(it - own.share(part, start, end))))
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
