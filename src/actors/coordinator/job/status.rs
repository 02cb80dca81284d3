//! A job as `allhands status` shows it.

use std::time::Duration;

use super::blame::Blame;
use super::{Job, Presence};
use crate::error::{Error, printable};
use crate::protocol::status::{RankState, RankStatus, Status};

/// A shorter wait is no sign of trouble.
const STUCK_AFTER: Duration = Duration::from_secs(1);

impl Job {
    pub fn status(&self, now: Duration) -> Status {
        let balance = self.balance(now);
        let status_of = |rank| RankStatus {
            waiting_share: balance.as_ref().and_then(|it| it.waiting_shares[rank]),
            ..self.status_of(rank, now)
        };
        Status {
            ranks: (0..self.members.len()).map(status_of).collect(),
            failure: self.failure().map(Error::to_string),
            cause: self.cause(now),
            straggler: balance.as_ref().and_then(|it| it.straggler),
            recent_seconds: balance.map(|it| it.window.as_secs_f64()),
        }
    }

    pub(super) fn status_of(&self, rank: usize, now: Duration) -> RankStatus {
        let member = &self.members[rank];
        let wait = self.wait_of(rank).filter(|_| !self.has_verdict);
        let state = match member.presence {
            Presence::Lost | Presence::Dead => RankState::Lost,
            Presence::Left => RankState::Left,
            Presence::Present if self.has_verdict => RankState::Failed,
            Presence::Present if wait.is_some() => RankState::InCall,
            Presence::Present if self.is_closing(rank) => RankState::Closing,
            Presence::Present => RankState::Computing,
        };
        let last_call = member.last_call.as_ref().filter(|_| state == RankState::Computing);
        let ago = |time: Duration| now.saturating_sub(time).as_secs_f64();
        RankStatus {
            rank: Some(rank),
            finished: member.finished,
            call: wait.as_ref().map(|wait| wait.in_full()),
            waited_seconds: wait.map(|wait| ago(wait.since)),
            last_call: last_call.map(|call| printable(&call.text)),
            idle_seconds: last_call.map(|_| ago(member.last_in_call)),
            ..member.application.contact.status(state)
        }
    }

    /// What holds the job up, if anything has for a while.
    fn cause(&self, now: Duration) -> Option<String> {
        let stalls = (!self.has_verdict).then(|| self.stalls())?;
        let waits = (0..self.members.len()).filter_map(|rank| self.wait_of(rank));
        let long = waits.filter(|wait| now >= self.idle_since(wait) + STUCK_AFTER);
        let wait = long.min_by_key(|wait| (!wait.holds_up(), stalls.since(wait), wait.since))?;
        if let Some(circle) = self.known_circle().filter(|circle| circle.is_deadlock) {
            return Some(circle.text.to_owned());
        }
        let culprits = match self.blame(&wait, &stalls, now) {
            // The ranks that it waits for are at work, or wait for ranks that are.
            _ if now < stalls.since(&wait) + STUCK_AFTER => wait.blockers(),
            Blame { circle: Some(circle), .. } => return Some(circle.to_owned()),
            Blame { ranks, .. } => ranks,
        };
        // A circle that is not known to be real yet is not blamed on anyone.
        if culprits.is_empty() {
            return None;
        }
        let rank = wait.rank;
        let mut text =
            format!("rank {rank} waits for {} in {}", self.name_all(&culprits), wait.in_full());
        if let [culprit] = culprits[..]
            && let RankStatus { last_call: Some(call), idle_seconds: Some(seconds), .. } =
                self.status_of(culprit, now)
        {
            text += &format!("; rank {culprit} made its last call {seconds:.1} s ago: {call}");
        }
        Some(text)
    }
}
