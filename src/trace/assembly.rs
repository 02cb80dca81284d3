//! Makes a timeline of a trace's pieces.
//!
//! A rank knows for how long a call could move no data, but not whether a late rank or the network was the
//! reason. With the records of all ranks, the two can be told apart: a collective has waited for late ranks
//! only until the last rank began it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use super::roster::{Fate, Process, Roster};
use crate::error::printable;
use crate::protocol::trace::{self, Calls, Content, Nanos, Piece};
use crate::timeline::{
    Call, Condition, Ending, FaultSpan, Group, Lane, Latest, Mark, Membership, Milestone, Timeline,
    Wait,
};

/// The timeline lasts at least until `end`.
pub(super) fn assemble(pieces: &[Arc<Piece>], end: Nanos) -> Timeline {
    let roster = Roster::new(pieces);
    let origin = roster.processes.iter().map(start_of).min().unwrap_or(end);
    let end = pieces.iter().map(|piece| piece.shifted(piece.time)).fold(end, Nanos::max);
    let assembly = Assembly { arrivals: arrivals(&roster), roster: &roster, origin, end };
    assembly.timeline()
}

struct Assembly<'a> {
    roster: &'a Roster<'a>,
    arrivals: HashMap<(u64, u64), Arrivals>,
    origin: Nanos,
    end: Nanos,
}

/// How many ranks are known to have begun a collective, and when and in which lane the last of them began.
struct Arrivals {
    count: usize,
    last: (Nanos, Lane),
}

/// When a process began to join.
fn start_of(process: &Process<'_>) -> Nanos {
    let first = process.pieces[0];
    first.shifted(if let Content::Entered(_, start) = first.content {
        start
    } else {
        first.seat.entered
    })
}

/// The pieces of a process that hold calls. Only the calls that are open in the last piece never ended.
fn pieces_of_calls<'a>(
    process: &Process<'a>,
) -> impl Iterator<Item = (&'a Piece, &'a Calls, &'a [trace::Call])> {
    let last = process.pieces.iter().rfind(|it| it.calls().is_some()).map(|it| it.serial);
    process.pieces.iter().filter_map(move |&piece| {
        let calls = piece.calls()?;
        Some((piece, calls, if Some(piece.serial) == last { &calls.open[..] } else { &[] }))
    })
}

/// The arrivals at each collective, by its group's generation and its number.
fn arrivals(roster: &Roster<'_>) -> HashMap<(u64, u64), Arrivals> {
    let mut arrivals = HashMap::new();
    for process in &roster.processes {
        for (piece, calls, open) in pieces_of_calls(process) {
            for call in calls.ended.iter().chain(open) {
                let label = calls.labels.get(usize::from(call.label));
                let Some((generation, _)) = label.and_then(|it| it.group) else { continue };
                let last = (piece.shifted(call.start), process.lane);
                let known = arrivals
                    .entry((generation, call.number))
                    .or_insert(Arrivals { count: 0, last });
                *known = Arrivals { count: known.count + 1, last: known.last.max(last) };
            }
        }
    }
    arrivals
}

impl Assembly<'_> {
    fn timeline(&self) -> Timeline {
        let Roster { processes, groups } = self.roster;
        let lanes = Vec::from_iter(BTreeSet::from_iter(processes.iter().map(|it| it.lane)));
        let mut calls = Vec::from_iter(processes.iter().flat_map(|it| self.entries(it)));
        let dropped =
            processes.iter().map(|it| self.add_calls(it, &mut calls)).fold(0, u64::saturating_add);
        calls.sort_by_key(|call| call.end);
        let mut faults = Vec::from_iter(self.verdicts().chain(self.losses()));
        faults.sort_by_key(|fault| fault.start);
        let last_group = groups.values().max_by_key(|group| group.number);
        let failure = last_group.and_then(|group| group.failure.as_ref());
        Timeline {
            title: match processes.first().map_or(0, |it| it.seats[0].1.size) {
                0 => "a job in which no group has formed".to_owned(),
                1 => "a job of 1 rank".to_owned(),
                size => format!("a job of {size} ranks"),
            },
            note: failure.map(|(_, error)| error.to_string()).unwrap_or_default(),
            lanes,
            duration: self.time(self.end),
            calls: Latest::of(calls, dropped),
            memberships: Latest::of(processes.iter().flat_map(|it| self.memberships(it)), 0),
            faults,
            marks: Latest::of(processes.iter().flat_map(|it| self.marks(it)), 0),
        }
    }

    /// Counts a time from the start of the job.
    fn time(&self, time: Nanos) -> Duration {
        length(self.origin, time.min(self.end))
    }

    fn end_of(&self, process: &Process<'_>) -> Nanos {
        if let Fate::Left(time) | Fate::Lost(time) = process.fate { time } else { self.end }
    }

    /// A bar with no source line and no waiting.
    fn bar(
        &self,
        lane: Lane,
        name: Arc<str>,
        (start, end): (Nanos, Nanos),
        ending: Ending,
    ) -> Call {
        let (start, end) = (self.time(start), self.time(end.max(start)));
        Call { lane, start, end, name, source: None, ending, wait: None }
    }

    /// The joins, recoveries and admissions of a process.
    fn entries(&self, process: &Process<'_>) -> impl Iterator<Item = Call> {
        process.pieces.iter().filter_map(|piece| {
            let Content::Entered(name, start) = &piece.content else { return None };
            let span = (piece.shifted(*start), piece.shifted(piece.time));
            Some(self.bar(process.lane, printable(name).into(), span, Ending::Ok))
        })
    }

    /// Adds the calls of a process, and a bar for each run of calls that were not kept. Returns how many
    /// calls those are.
    fn add_calls(&self, process: &Process<'_>, bars: &mut Vec<Call>) -> u64 {
        let (lane, mut dropped) = (process.lane, 0u64);
        let (mut expected, mut last_end) = (0, process.seats[0].0);
        for (piece, calls, open) in pieces_of_calls(process) {
            if let count @ 1.. = calls.earlier.saturating_sub(expected) {
                let next = piece.shifted(
                    calls.ended.first().or(calls.open.first()).map_or(piece.time, |it| it.start),
                );
                let name = format!("{count} not kept").into();
                bars.push(self.bar(lane, name, (last_end, next), Ending::Omitted));
                dropped = dropped.saturating_add(count);
            }
            expected = calls.earlier.saturating_add(calls.ended.len() as u64);
            last_end = calls.ended.last().map_or(last_end, |call| piece.shifted(call.end));

            let labels = Vec::from_iter(calls.labels.iter().map(|label| {
                let ending = label.error.clone().map_or(Ending::Ok, |it| Ending::Failed(it.into()));
                (
                    [&label.name, &label.source].map(|it| Arc::<str>::from(printable(it))),
                    ending,
                    label.group,
                )
            }));
            for (index, call) in calls.ended.iter().chain(open).enumerate() {
                let Some(([name, source], ending, group)) =
                    labels.get(usize::from(call.label)).cloned()
                else {
                    continue;
                };
                let start = piece.shifted(call.start);
                let bar = if index < calls.ended.len() {
                    let bar = self.bar(lane, name, (start, piece.shifted(call.end)), ending);
                    Call { wait: Some(self.wait(call, start, group, &bar)), ..bar }
                } else {
                    self.bar(lane, name, (start, self.end_of(process)), Ending::Unfinished)
                };
                bars.push(Call { source: Some(source), ..bar });
            }
        }
        dropped
    }

    /// If some rank's record of a collective is missing, and for a send or receive, all the time in which
    /// the call could move no data counts as waiting.
    fn wait(
        &self,
        call: &trace::Call,
        start: Nanos,
        group: Option<(u64, usize)>,
        bar: &Call,
    ) -> Wait {
        let idle = length(0, call.idle).min(bar.end - bar.start);
        let last = group.and_then(|(generation, size)| {
            self.arrivals
                .get(&(generation, call.number))
                .filter(|it| it.count == size)
                .map(|it| it.last)
        });
        let duration = last.map_or(idle, |(time, _)| idle.min(length(start, time)));
        Wait { duration, late: last.map(|(_, lane)| lane).filter(|_| !duration.is_zero()) }
    }

    fn memberships(&self, process: &Process<'_>) -> impl Iterator<Item = Membership> {
        let ends = process.seats.iter().skip(1).map(|it| it.0).chain([self.end_of(process)]);
        process.seats.iter().zip(ends).map(|(&(start, seat), end)| {
            let group = &self.roster.groups[&seat.job];
            let coordinator = seat.host.and_then(|rank| group.lanes.get(&rank).copied());
            Membership {
                lane: process.lane,
                start: self.time(start),
                end: self.time(end.max(start)),
                group: Group { number: group.number, size: seat.size, coordinator },
                rank: Some(seat.rank),
            }
        })
    }

    fn marks(&self, process: &Process<'_>) -> impl Iterator<Item = Mark> {
        let mark = |time, milestone| Mark { lane: process.lane, time: self.time(time), milestone };
        let failure = &self.roster.groups[&process.last_seat().job].failure;
        let end = match (process.fate, failure) {
            (Fate::Left(time), Some((failed, _))) if *failed <= time => {
                Some(mark(time, Milestone::Failed("the group has failed".to_owned())))
            }
            (Fate::Left(time), _) => Some(mark(time, Milestone::Finished)),
            _ => None,
        };
        // The first group's ranks start with the job.
        let is_late = self.roster.groups[&process.seats[0].1.job].number > 1;
        is_late.then(|| mark(start_of(process), Milestone::Started)).into_iter().chain(end)
    }

    /// Each group's verdict, in the lanes of the ranks that it blames, or else in all the group's lanes.
    fn verdicts(&self) -> impl Iterator<Item = FaultSpan> {
        self.roster.groups.values().filter_map(|group| {
            let (time, error) = group.failure.as_ref()?;
            let mut lanes =
                Vec::from_iter(error.ranks().iter().flat_map(|it| group.lanes.get(it)).copied());
            if lanes.is_empty() {
                lanes.extend(group.lanes.values());
            }
            let (start, text) =
                (self.time(*time), format!("group {} fails: {error}", group.number));
            Some(FaultSpan { lanes, start, end: Some(start), condition: Condition::Failed, text })
        })
    }

    /// A lost process's lane is down until another process starts in it.
    fn losses(&self) -> Vec<FaultSpan> {
        let (mut next_starts, mut losses) = (BTreeMap::new(), Vec::new());
        for process @ &Process { lane, fate, .. } in self.roster.processes.iter().rev() {
            let next_start = next_starts.insert(lane, start_of(process));
            if let Fate::Lost(time) = fate {
                let (start, end) = (self.time(time), next_start.map(|it| self.time(it.max(time))));
                let (condition, text) = (Condition::Down, format!("{lane} is lost"));
                losses.push(FaultSpan { lanes: vec![lane], start, end, condition, text });
            }
        }
        losses
    }
}

/// The time from `start` to `end`, or zero if `end` comes first.
fn length(start: Nanos, end: Nanos) -> Duration {
    Duration::from_nanos(end.saturating_sub(start).max(0) as u64)
}
