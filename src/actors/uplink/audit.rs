//! Finds a link that has gone silent between two live ranks.
//!
//! A waiting rank cannot tell a dead link from a peer that has not called yet, and keep-alives on
//! the link would need both engines to be running. So it tells the sender, through the coordinator,
//! how many bytes it has had. If the sender is further on, and that lasts, the link is lost.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crate::actors::group::Group;
use crate::error::Error;
use crate::protocol::control::{GroupId, Starvation, link_lost};
use crate::protocol::handshake::Lane;

/// The most that a heartbeat carries. The others get their turn as these are fed.
const MAX_STARVATIONS: usize = 16;

/// The links on which this rank is asleep for want of bytes.
pub(super) fn starvations<'a>(
    groups: impl Iterator<Item = &'a Arc<Group>>,
    at: Duration,
) -> Vec<Starvation> {
    let of_group = |group: &Arc<Group>| {
        let awaited = group.tallies().into_iter().filter(|tally| tally.wanted.data);
        let group = group.members.group;
        awaited
            .map(move |tally| Starvation {
                group,
                lane: tally.lane,
                sender: tally.peer,
                received: tally.received,
                at,
            })
            .take(MAX_STARVATIONS)
    };
    groups.filter(|group| group.is_parked()).flat_map(of_group).collect()
}

pub(super) struct Audit {
    liveness_timeout: Duration,
    /// By group, lane and other end: the first report of bytes that are due, and when it came.
    debts: BTreeMap<(GroupId, Lane, usize), (Starvation, Duration)>,
}

impl Audit {
    pub fn new(liveness_timeout: Duration) -> Self {
        Self { liveness_timeout, debts: BTreeMap::new() }
    }

    /// The error, if the link is lost. We are its sender, or its `waiter` once the sender has left.
    pub fn judge(
        &mut self,
        group: &Group,
        waiter: usize,
        report: Starvation,
        now: Duration,
    ) -> Option<Error> {
        let is_own = waiter == group.members.world_rank();
        let key = (report.group, report.lane, if is_own { report.sender } else { waiter });
        let is_same = |(first, _): &&(Starvation, _)| first.received == report.received;
        let Some((first, since)) = self.debts.get(&key).filter(is_same) else {
            if is_own || owes(group, waiter, report) {
                self.debts.insert(key, (report, now));
            }
            return None;
        };
        // By both clocks, since reports may have been held up, or either process paused.
        let silence = report.at.saturating_sub(first.at).min(now.saturating_sub(*since));
        let end = |rank: usize| Some((rank, group.members.roster.get(rank)?));
        let why = || {
            format!(
                "nothing that was sent arrived for {}",
                humantime::format_duration(self.liveness_timeout)
            )
        };
        let (sender, waiter) = (end(report.sender)?, end(waiter)?);
        (silence >= self.liveness_timeout).then(|| link_lost(sender, waiter, &why()))
    }

    pub fn forget(&mut self, group: GroupId) {
        self.debts.retain(|&(id, ..), _| id != group);
    }
}

/// Whether we have sent more than `waiter` has had, or are asleep trying to.
fn owes(group: &Group, waiter: usize, report: Starvation) -> bool {
    let tally =
        group.tallies().into_iter().find(|tally| (tally.lane, tally.peer) == (report.lane, waiter));
    tally
        .is_some_and(|tally| tally.sent > report.received || tally.wanted.room && group.is_parked())
}
