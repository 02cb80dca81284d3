//! Works out from a trace's pieces which processes and groups there have been, and which processes were lost.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::error::{Error, ErrorKind};
use crate::protocol::trace::{Content, Nanos, Piece, Seat};
use crate::timeline::Lane;

/// Its times are the timeline's.
pub(super) struct Roster<'a> {
    /// In the order in which they entered their first groups.
    pub processes: Vec<Process<'a>>,
    /// By job.
    pub groups: BTreeMap<u64, Group>,
}

pub(super) struct Process<'a> {
    pub lane: Lane,
    /// In the order in which they were made. There is at least one.
    pub pieces: Vec<&'a Piece>,
    /// Its groups, each with the time at which it entered. There is at least one.
    pub seats: Vec<(Nanos, Seat)>,
    pub fate: Fate,
}

#[derive(Clone, Copy)]
pub(super) enum Fate {
    Left(Nanos),
    Lost(Nanos),
    /// It was still in its last group when the trace ended, for all that we know.
    Stayed,
}

#[derive(Default)]
pub(super) struct Group {
    /// Groups count from 1, in the order in which they formed.
    pub number: usize,
    formed: Nanos,
    /// When the next group formed.
    replaced: Option<Nanos>,
    /// The lanes of its members, by their ranks.
    pub lanes: BTreeMap<usize, Lane>,
    /// The verdict, and when a rank first heard it.
    pub failure: Option<(Nanos, Error)>,
}

impl<'a> Roster<'a> {
    pub fn new(pieces: &'a [Arc<Piece>]) -> Self {
        let mut sorted = Vec::from_iter(pieces.iter().map(|it| &**it));
        sorted.sort_by_key(|piece| (piece.process, piece.serial));
        let of_each = sorted.chunk_by(|a, b| a.process == b.process);
        let mut processes = Vec::from_iter(of_each.map(Process::new));
        processes.sort_by_key(|process| process.seats[0].0);

        let mut roster = Self { processes, groups: BTreeMap::new() };
        roster.find_groups();
        roster.give_lanes();
        for process in &mut roster.processes {
            process.fate = process.fate_in(&roster.groups[&process.last_seat().job]);
        }
        roster
    }

    fn find_groups(&mut self) {
        for &(formed, seat) in self.processes.iter().flat_map(|it| &it.seats) {
            let group = self.groups.entry(seat.job).or_insert(Group { formed, ..Group::default() });
            group.formed = group.formed.min(formed);
        }
        for piece in self.processes.iter().flat_map(|it| &it.pieces) {
            let time = piece.shifted(piece.time);
            if let Content::Failed(cause) = &piece.content
                && let Some(Group { failure, .. }) = self.groups.get_mut(&piece.seat.job)
                && failure.as_ref().is_none_or(|&(first, _)| time < first)
            {
                *failure = Some((time, cause.clone().into()));
            }
        }
        let (mut in_order, mut next) = (Vec::from_iter(self.groups.values_mut()), None);
        in_order.sort_by_key(|group| group.formed);
        for (index, group) in in_order.into_iter().enumerate().rev() {
            (group.number, group.replaced) = (index + 1, next.replace(group.formed));
        }
    }

    /// A process takes the lane of the rank that it was started with, as a restarted rank should. If it
    /// is in a group with another process in that lane, it takes the first free lane.
    fn give_lanes(&mut self) {
        let mut taken = BTreeSet::new();
        for Process { lane, seats, .. } in &mut self.processes {
            let is_free =
                |lane: &Lane| seats.iter().all(|(_, it)| !taken.contains(&(it.job, *lane)));
            let mut choices = [*lane].into_iter().chain((0..).map(Lane::Rank));
            *lane = choices.find(is_free).expect("there is no end of lanes");
            for (_, seat) in seats {
                taken.insert((seat.job, *lane));
                self.groups.entry(seat.job).or_default().lanes.insert(seat.rank, *lane);
            }
        }
    }
}

impl<'a> Process<'a> {
    fn new(pieces: &[&'a Piece]) -> Self {
        let of_each = pieces.chunk_by(|a, b| a.seat.job == b.seat.job).map(|it| it[0]);
        let seats = of_each.map(|piece| (piece.shifted(piece.seat.entered), piece.seat)).collect();
        let lane = Lane::Rank(pieces[0].seat.first_rank);
        Self { lane, pieces: pieces.to_vec(), seats, fate: Fate::Stayed }
    }

    pub fn last_seat(&self) -> Seat {
        self.seats[self.seats.len() - 1].1
    }

    /// A process that has not left its last `group` is lost if the verdict says so, or if another group
    /// has formed without it.
    fn fate_in(&self, group: &Group) -> Fate {
        let Seat { job, rank, .. } = self.last_seat();
        let time = |piece: &&Piece| piece.shifted(piece.time);
        let is_departure = |it: &&&Piece| it.seat.job == job && matches!(it.content, Content::Left);
        if let Some(piece) = self.pieces.iter().rfind(is_departure) {
            return Fate::Left(time(piece));
        }
        let last_heard = self.pieces.iter().map(time).fold(Nanos::MIN, Nanos::max);
        let is_named = |it: &Error| it.kind() == ErrorKind::RankLost && it.ranks().contains(&rank);
        match (&group.failure, group.replaced) {
            (Some((time, error)), replaced) if is_named(error) || replaced.is_some() => {
                Fate::Lost(last_heard.max(*time))
            }
            (None, Some(time)) => Fate::Lost(last_heard.max(time)),
            _ => Fate::Stayed,
        }
    }
}
