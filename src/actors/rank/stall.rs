//! Finds a link that has gone silent between two live ranks.
//!
//! A waiting rank cannot tell a dead link from a peer that has not called yet, and keep-alives on the
//! link would need both engines to be running. So the waiting rank tells the sender, through the
//! coordinator, how many bytes it has received. If the sender has sent more, and the count stays behind
//! for the liveness timeout, the link is lost.
//!
//! After an outage of the network, TCP may stay silent for as long again before it retransmits. So the
//! timeout starts again when an outage is seen to end.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crate::engine::data_plane::DataPlane;
use crate::protocol::control::{GroupId, LostLink, Stall};
use crate::protocol::handshake::TrafficClass;

/// The most stalls that a heartbeat reports for a group. If there are more, they take turns.
const MAX_STALLS: usize = 16;
/// How long each turn lasts. It spans a few heartbeats.
const TURN: Duration = Duration::from_millis(500);

/// The links on which this rank is asleep, waiting for bytes.
pub(super) fn stalls<'a>(
    groups: impl Iterator<Item = &'a Arc<DataPlane>>,
    at: Duration,
) -> Vec<Stall> {
    let of_group = |group: &Arc<DataPlane>| {
        let mut awaited = group.link_counts();
        awaited.retain(|counts| counts.wanted.data);
        if awaited.len() > MAX_STALLS {
            let first = at.div_duration_f64(TURN) as usize * MAX_STALLS % awaited.len();
            awaited.rotate_left(first);
        }
        let group = group.members.group;
        awaited
            .into_iter()
            .map(move |counts| Stall {
                group,
                class: counts.class,
                sender: counts.peer,
                received: counts.received,
                at,
            })
            .take(MAX_STALLS)
    };
    groups.filter(|group| group.is_parked()).flat_map(of_group).collect()
}

pub(super) enum Finding {
    /// Look for an outage on the way to the other end, and tell [`StallDetector::probed`].
    Suspect {
        peer: usize,
    },
    Lost(LostLink),
}

/// A link's group, class, sender and waiter.
type Key = (GroupId, TrafficClass, usize, usize);

fn key(waiter: usize, report: Stall) -> Key {
    (report.group, report.class, report.sender, waiter)
}

/// Bytes that have been sent and have not arrived.
struct Overdue {
    first_report: Stall,
    /// When that report came, or when an outage has ended since.
    since: Duration,
    /// When to look for an outage. It is `None` while we look, and once one has ended.
    next_probe: Option<Duration>,
}

pub(super) struct StallDetector {
    liveness_timeout: Duration,
    /// The delay from which we suspect an outage.
    patience: Duration,
    overdue: BTreeMap<Key, Overdue>,
}

impl StallDetector {
    pub fn new(liveness_timeout: Duration, patience: Duration) -> Self {
        Self { liveness_timeout, patience, overdue: BTreeMap::new() }
    }

    /// Takes in a report on a link. We are its sender, or its `waiter` once the sender has left.
    pub fn judge(
        &mut self,
        group: &DataPlane,
        waiter: usize,
        report: Stall,
        now: Duration,
    ) -> Option<Finding> {
        let is_own = waiter == group.members.world_rank();
        let is_same = |it: &&mut Overdue| it.first_report.received == report.received;
        let Some(overdue) = self.overdue.get_mut(&key(waiter, report)).filter(is_same) else {
            if is_own || owes(group, waiter, report) {
                let overdue = Overdue { first_report: report, since: now, next_probe: Some(now) };
                self.overdue.insert(key(waiter, report), overdue);
            }
            return None;
        };
        let by_waiter = report.at.saturating_sub(overdue.first_report.at);
        let by_us = now.saturating_sub(overdue.since);
        if by_us >= by_waiter + self.patience {
            // This report was held up, perhaps by an outage that has held up the link too.
            (overdue.first_report, overdue.since) = (report, now);
            return None;
        }
        // The silence must be long on both ranks' clocks, since reports may have been delayed or a
        // process paused.
        let silence = by_waiter.min(by_us);
        if silence >= self.liveness_timeout {
            let timeout = humantime::format_duration(self.liveness_timeout);
            let reason = format!("nothing that was sent arrived for {timeout}");
            return Some(Finding::Lost(LostLink { ends: [report.sender, waiter], reason }));
        }
        let is_due = overdue.next_probe.take_if(|time| now >= *time).is_some();
        is_due.then_some(Finding::Suspect { peer: if is_own { report.sender } else { waiter } })
    }

    /// The answer to a [`Finding::Suspect`] on this report.
    pub fn probed(&mut self, waiter: usize, report: Stall, has_outage_ended: bool, now: Duration) {
        match self.overdue.get_mut(&key(waiter, report)) {
            Some(overdue) if has_outage_ended => overdue.since = now,
            Some(overdue) => overdue.next_probe = Some(now + self.patience),
            None => {}
        }
    }

    pub fn forget(&mut self, group: GroupId) {
        self.overdue.retain(|&(id, ..), _| id != group);
    }
}

/// Whether we have sent more than `waiter` has received, or are asleep waiting for room to send.
fn owes(group: &DataPlane, waiter: usize, report: Stall) -> bool {
    let counts = group
        .link_counts()
        .into_iter()
        .find(|counts| (counts.class, counts.peer) == (report.class, waiter));
    counts.is_some_and(|counts| {
        counts.sent > report.received || counts.wanted.room && group.is_parked()
    })
}
