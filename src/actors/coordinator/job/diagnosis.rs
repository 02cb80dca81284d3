//! Finds the cause behind a symptom: a mismatch, a lost rank, or else the link itself.

use std::time::Duration;

use super::progress::Progress;
use super::{Job, mismatch};
use crate::error::{Error, ErrorKind, printable};
use crate::protocol::control::{GroupId, Symptom, ToRank};

/// How long a mismatch waits for the ranks that have not made the call yet. Their calls decide
/// which side is the majority.
const VOTE_TIMEOUT: Duration = Duration::from_secs(1);

impl Job {
    pub(super) fn suspect(&mut self, reporter: usize, symptom: Symptom) {
        if symptom.peer < self.members.len() && !self.has_verdict {
            self.probe([symptom.peer]);
            self.suspicions.push((reporter, symptom, self.probes));
        }
    }

    /// Looks for a mismatch. If there is none, it blames the link for each symptom whose suspected rank
    /// has answered a probe.
    pub(super) fn review(&mut self, now: Duration) {
        if self.has_verdict {
            return;
        }
        if self.vote.is_none() {
            let differs = |group: &mut Progress| {
                std::mem::take(&mut group.has_new_calls) && mismatch::find(group).is_some()
            };
            if let Some(id) =
                self.groups.iter_mut().find_map(|(&id, group)| differs(group).then_some(id))
            {
                self.vote = Some((id, now));
                self.probe_group(id);
            }
        }
        let Some((id, since)) = self.vote else {
            self.note_overrun();
            return self.settle_suspicions(now);
        };
        let group = &self.groups[&id];
        let is_decided =
            mismatch::find(group).is_none_or(|number| mismatch::all_have_voted(group, number));
        if is_decided || now >= since + VOTE_TIMEOUT {
            self.conclude_vote();
        }
    }

    fn settle_suspicions(&mut self, now: Duration) {
        for (reporter, symptom, probe) in std::mem::take(&mut self.suspicions) {
            let group = self.groups.get(&symptom.group);
            let Some(suspect) = group.and_then(|group| group.members.get(&symptom.peer)) else {
                continue;
            };
            let member = &self.members[symptom.peer];
            if member.welcome_delay >= member.application.liveness_timeout {
                // A rank accepts no link until it has its welcome, so the link is not at fault. The rank's
                // silence usually shows that first, but not if this coordinator was paused meanwhile.
                return self.lose(symptom.peer, "its welcome did not reach it in time", now);
            } else if suspect.has_left
                && symptom.call.is_none_or(|call| call >= suspect.report.finished)
            {
                // The suspect has left, which explains the symptom, and the reporter will hear of that.
            } else if suspect.has_left || member.answered_probe >= probe {
                return self.lose_link([reporter, symptom.peer], &symptom.reason);
            } else {
                self.suspicions.push((reporter, symptom, probe));
            }
        }
    }

    pub(super) fn lose_link(&mut self, ends: [usize; 2], why: &str) {
        if ends.iter().all(|&end| end < self.members.len()) {
            let [one, other] = ends.map(|end| self.name(end));
            let text = format!("the link between {one} and {other} was lost: {why}");
            self.fail(Error::blaming(ErrorKind::LinkLost, ends, printable(&text)));
        }
    }

    pub(super) fn conclude_vote(&mut self) {
        let Some((id, _)) = self.vote.take() else { return };
        let group = &self.groups[&id];
        let Some(number) = mismatch::find(group) else { return };
        let error = mismatch::explain(group, number);
        if group.fails_alone { self.fail_sub_group(id, error) } else { self.give_verdict(error) }
    }

    pub(super) fn probe_group(&mut self, id: GroupId) {
        self.probe(self.groups[&id].ranks_that(|_| true));
    }

    pub(super) fn probe(&mut self, ranks: impl IntoIterator<Item = usize>) {
        self.probes += 1;
        ranks.into_iter().for_each(|rank| self.send(rank, ToRank::Probe(self.probes)));
    }
}
