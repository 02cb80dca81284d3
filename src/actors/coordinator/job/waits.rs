//! What a rank is waiting in, and for whom.

use std::cmp::Reverse;
use std::time::Duration;

use super::Job;
use super::progress::{Progress, Standing};
use crate::error::printable;
use crate::protocol::control::{Attention, AwaitedMessage, GroupId, MessageWait, WORLD};

/// An unfinished collective, or a send or receive that the program waits for.
pub(super) struct Wait<'a> {
    pub rank: usize,
    /// When it began, or when a collective last moved.
    pub since: Duration,
    pub attention: Attention,
    pub group: &'a Progress,
    pub standing: &'a Standing,
    /// The awaited send or receive, or `None` for a collective.
    pub message: Option<&'a AwaitedMessage>,
}

/// Whom a wait is for. Many waits share one target, which keeps a search through them short.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Target {
    Rank(usize),
    AnyMember(GroupId),
    /// The members that hold up the group's call of this number.
    Stragglers(GroupId, u64),
}

impl Wait<'_> {
    /// Whether the rank can do nothing else meanwhile, for all that we know.
    pub fn holds_up(&self) -> bool {
        self.attention > Attention::Overtaken
    }

    pub fn target(&self) -> Target {
        let report = &self.standing.report;
        match self.message.map(|message| message.wait.peer) {
            Some(MessageWait::ANY_RANK) => Target::AnyMember(report.group),
            Some(peer) => Target::Rank(peer),
            None => Target::Stragglers(report.group, report.finished),
        }
    }

    /// The wait's short name, as in `all_reduce #41`.
    pub fn name(&self) -> String {
        let report = &self.standing.report;
        let kind = || report.present_call().map_or("call", |(call, _)| call.kind.into());
        self.message
            .map_or_else(|| format!("{} #{}", kind(), report.finished), |it| it.wait.to_string())
    }

    /// The wait's name with its arguments, source line and group.
    pub fn in_full(&self) -> String {
        let report = &self.standing.report;
        let mut text = match (self.message, report.present_call()) {
            (Some(message), _) => format!("{} at {}", message.wait, message.site),
            (None, Some((call, site))) => format!("#{} {call} at {site}", report.finished),
            (None, None) => self.name(),
        };
        if report.group != WORLD {
            text += &format!(" in sub-group {}", self.group.number);
        }
        printable(&text) + &self.unreceived()
    }

    pub fn unreceived(&self) -> String {
        let unreceived = self.message.and_then(|message| message.unreceived);
        unreceived.map_or(String::new(), |(sender, tag)| {
            format!(" (a message from rank {sender} with tag {tag} lies unreceived)")
        })
    }

    /// Says how far `ranks` have come in the wait's group, if they are all members and are equally far.
    pub fn progress_of(&self, ranks: &[usize]) -> Option<String> {
        let finished = |rank| self.group.members.get(rank).map(|member| member.report.finished);
        let count = finished(ranks.first()?)?;
        let place = if self.standing.report.group == WORLD { "" } else { " in this sub-group" };
        ranks.iter().all(|rank| finished(rank) == Some(count)).then(|| match count {
            0 => format!(", which finished no collective{place} yet"),
            _ => format!(", which last finished #{}{place}", count - 1),
        })
    }

    pub fn blockers(&self) -> Vec<usize> {
        match self.target() {
            Target::AnyMember(_) => {
                self.group.ranks_that(|it| !it.has_left && !std::ptr::eq(it, self.standing))
            }
            Target::Rank(peer) => {
                Vec::from_iter(self.group.members.contains_key(&peer).then_some(peer))
            }
            Target::Stragglers(_, number) => self.group.stragglers(number),
        }
    }
}

impl Job {
    pub(super) fn waits_of(&self, rank: usize) -> impl Iterator<Item = Wait<'_>> {
        self.standings(rank).flat_map(move |(_, group, standing)| {
            let Standing { report, call_since, awaited_since, .. } = standing;
            let in_call = standing.is_in_call().then_some((*call_since, report.attention, None));
            let messages = report.awaited.iter().zip(awaited_since);
            let messages = messages.map(|(it, &since)| (since, it.attention, Some(it)));
            in_call.into_iter().chain(messages).map(move |(since, attention, message)| Wait {
                rank,
                since,
                attention,
                group,
                standing,
                message,
            })
        })
    }

    /// A rank's main wait: among the waits with the most attention from its program, the longest.
    pub(super) fn wait_of(&self, rank: usize) -> Option<Wait<'_>> {
        self.waits_of(rank).min_by_key(|wait| (Reverse(wait.attention), wait.since))
    }

    pub(super) fn is_held_up(&self, rank: usize) -> bool {
        self.waits_of(rank).any(|wait| wait.holds_up())
    }

    /// Since when a rank has been in this wait and has made no progress in any other call.
    pub(super) fn idle_since(&self, wait: &Wait<'_>) -> Duration {
        wait.since.max(self.members[wait.rank].last_progress)
    }
}
