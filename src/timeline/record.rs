//! The timeline and its entries. Every time is counted from the start of the job.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::error::Error;

/// The most calls that a timeline keeps. The same limit applies to its memberships and its marks.
const MAX_KEPT: usize = 200_000;

#[derive(Clone, Debug, Default)]
pub(crate) struct Timeline {
    pub title: String,
    /// What went wrong, if anything. It may have several lines.
    pub note: String,
    /// The processes, in ascending order.
    pub lanes: Vec<Lane>,
    pub duration: Duration,
    /// The calls, in the order in which they ended.
    pub calls: Latest<Call>,
    pub memberships: Latest<Membership>,
    /// The faults, in the order in which they struck.
    pub faults: Vec<FaultSpan>,
    pub marks: Latest<Mark>,
}

/// A process, through all its restarts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Lane {
    /// A coordinator that runs in a process of its own.
    Coordinator,
    /// The process that was started with this rank. Its rank in a later group may differ.
    Rank(usize),
}

impl fmt::Display for Lane {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Coordinator => f.write_str("the coordinator"),
            Self::Rank(rank) => write!(f, "rank {rank}"),
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Call {
    pub lane: Lane,
    pub start: Duration,
    pub end: Duration,
    pub name: Arc<str>,
    /// The line of the program that made the call.
    pub source: Option<Arc<str>>,
    pub ending: Ending,
    /// Set if the call's waiting has been told from its moving of data.
    pub wait: Option<Wait>,
}

/// The first part of a call, in which it waited for other ranks. In the rest of the call, data moved.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Wait {
    pub duration: Duration,
    /// The process that came to the call last, if that is known.
    pub late: Option<Lane>,
}

#[derive(Clone, Debug)]
pub(crate) enum Ending {
    Ok,
    Failed(Error),
    /// The call's future was dropped, or its process or the job ended first.
    Unfinished,
    /// The entry stands for a run of calls that were not kept.
    Omitted,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Group {
    /// Groups count from 1, in the order in which they formed.
    pub number: usize,
    pub size: usize,
    /// The process whose coordinator formed the group.
    pub coordinator: Option<Lane>,
}

/// The time that a process spent in a group.
#[derive(Clone, Debug)]
pub(crate) struct Membership {
    pub lane: Lane,
    pub start: Duration,
    pub end: Duration,
    pub group: Group,
    /// The process's rank in the group. The coordinator has no rank.
    pub rank: Option<usize>,
}

#[derive(Clone, Debug)]
pub(crate) struct FaultSpan {
    /// The processes that the fault strikes: one side of a partition, or both ends of a link.
    pub lanes: Vec<Lane>,
    pub start: Duration,
    /// This is `None` for a fault that never ends. It may also lie after the end of the job.
    pub end: Option<Duration>,
    pub condition: Condition,
    pub text: String,
}

/// The state in which a fault leaves a process.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub(crate) enum Condition {
    Down,
    Frozen,
    Slow,
    #[strum(to_string = "cut off")]
    CutOff,
    #[strum(to_string = "bad link")]
    BadLink,
    /// The process's group has failed. Real jobs have this, since the fault behind it is not known.
    Failed,
}

/// A moment in the life of a process.
#[derive(Clone, Debug)]
pub(crate) struct Mark {
    pub lane: Lane,
    pub time: Duration,
    pub milestone: Milestone,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub(crate) enum Milestone {
    Started,
    Finished,
    /// The program returned an error with this text.
    Failed(String),
    /// The program panicked with this text.
    Panicked(String),
    /// The process was still waiting when the job ended.
    Stuck,
}

/// The last [`MAX_KEPT`] entries. The last entries are the ones that explain a failure.
#[derive(Clone, Debug)]
pub(crate) struct Latest<T> {
    entries: VecDeque<T>,
    pub dropped: u64,
}

impl<T> Default for Latest<T> {
    fn default() -> Self {
        Self { entries: VecDeque::new(), dropped: 0 }
    }
}

impl<T> Latest<T> {
    /// Entries whose number someone else has limited, by dropping `dropped` others.
    pub fn of(entries: impl IntoIterator<Item = T>, dropped: u64) -> Self {
        Self { entries: entries.into_iter().collect(), dropped }
    }

    pub fn push(&mut self, entry: T) {
        if self.entries.len() >= MAX_KEPT {
            self.entries.pop_front();
            self.dropped += 1;
        }
        self.entries.push_back(entry);
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.entries.iter()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_entries_are_dropped_and_counted() {
        let mut latest = Latest::default();
        (0..MAX_KEPT + 3).for_each(|number| latest.push(number));
        assert_eq!(latest.dropped, 3);
        assert!(latest.iter().copied().eq(3..MAX_KEPT + 3));
    }
}
