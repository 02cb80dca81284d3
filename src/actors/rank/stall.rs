//! Finds a link that has gone silent between two live ranks.
//!
//! A waiting rank cannot tell a dead link from a peer that has not called yet, and keep-alives on
//! the link would need both engines to be running. So it tells the sender, through the coordinator,
//! how many bytes it has had. If the sender is further on, and that lasts, the link is lost.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crate::engine::data_plane::DataPlane;
use crate::protocol::control::{GroupId, LostLink, Stall};
use crate::protocol::handshake::TrafficClass;

/// The most that a heartbeat carries. The others get their turn as these are fed.
const MAX_STALLS: usize = 16;

/// The links on which this rank is asleep for want of bytes.
pub(super) fn stalls<'a>(
    groups: impl Iterator<Item = &'a Arc<DataPlane>>,
    at: Duration,
) -> Vec<Stall> {
    let of_group = |group: &Arc<DataPlane>| {
        let awaited = group.link_counts().into_iter().filter(|counts| counts.wanted.data);
        let group = group.members.group;
        awaited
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

pub(super) struct StallDetector {
    liveness_timeout: Duration,
    /// By group, class, sender and waiter: the first report of bytes that are due, and when it came.
    overdue: BTreeMap<(GroupId, TrafficClass, usize, usize), (Stall, Duration)>,
}

impl StallDetector {
    pub fn new(liveness_timeout: Duration) -> Self {
        Self { liveness_timeout, overdue: BTreeMap::new() }
    }

    /// The link, if it is lost. We are its sender, or its `waiter` once the sender has left.
    pub fn judge(
        &mut self,
        group: &DataPlane,
        waiter: usize,
        report: Stall,
        now: Duration,
    ) -> Option<LostLink> {
        let is_own = waiter == group.members.world_rank();
        let key = (report.group, report.class, report.sender, waiter);
        let is_same = |(first, _): &&(Stall, _)| first.received == report.received;
        let Some((first, since)) = self.overdue.get(&key).filter(is_same) else {
            if is_own || owes(group, waiter, report) {
                self.overdue.insert(key, (report, now));
            }
            return None;
        };
        // By both clocks, since reports may have been held up, or either process paused.
        let silence = report.at.saturating_sub(first.at).min(now.saturating_sub(*since));
        (silence >= self.liveness_timeout).then(|| {
            let timeout = humantime::format_duration(self.liveness_timeout);
            let reason = format!("nothing that was sent arrived for {timeout}");
            LostLink { ends: [report.sender, waiter], reason }
        })
    }

    pub fn forget(&mut self, group: GroupId) {
        self.overdue.retain(|&(id, ..), _| id != group);
    }
}

/// Whether we have sent more than `waiter` has had, or are asleep trying to.
fn owes(group: &DataPlane, waiter: usize, report: Stall) -> bool {
    let counts = group
        .link_counts()
        .into_iter()
        .find(|counts| (counts.class, counts.peer) == (report.class, waiter));
    counts.is_some_and(|counts| {
        counts.sent > report.received || counts.wanted.room && group.is_parked()
    })
}
