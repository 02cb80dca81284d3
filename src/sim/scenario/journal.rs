//! What the ranks of a scenario have done and seen, kept where no fault can reach it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::misdeed::Misdeed;
use crate::runtime::Clock;
use crate::sim::fault::Harm;
use crate::sim::world::Node;
use crate::sim::{COORDINATOR, Fault};
use crate::{Communicator, Origin};

/// A rank's place in one group.
#[derive(Clone, Copy)]
pub(super) struct Seat {
    pub job: u64,
    pub rank: usize,
    pub first_step: usize,
}

/// A group, as the first rank to enter it saw it.
pub(super) struct Group {
    /// The process of each rank.
    pub processes: Vec<usize>,
    origins: Vec<Origin>,
    first_step: usize,
    successor: Option<u64>,
}

#[derive(Default)]
pub(super) struct Journal {
    pub violations: Vec<String>,
    pub groups: BTreeMap<u64, Group>,
    /// Those that have been committed, with their group and time.
    pub misdeeds: BTreeMap<Misdeed, (u64, Duration)>,
    /// The processes that have had an error, and those that have begun to close.
    pub troubled: BTreeSet<usize>,
    pub closing: BTreeSet<usize>,
    furthest_step: usize,
}

impl Journal {
    pub fn object(&mut self, node: &Node, what: &str) {
        self.violations.push(format!("at {:?}, rank {} {what}", node.now(), node.id));
    }

    pub fn reach(&mut self, step: usize) {
        self.furthest_step = self.furthest_step.max(step);
    }

    /// Whether this is the first time.
    pub fn commit(&mut self, misdeed: Misdeed, seat: Seat, now: Duration) -> bool {
        let is_new = !self.misdeeds.contains_key(&misdeed);
        self.misdeeds.entry(misdeed).or_insert((seat.job, now));
        is_new
    }

    /// Checks a rank's view of a new group against the others'. `past` is its old seat, and the
    /// calls that it had finished there.
    pub fn enter(&mut self, node: &Node, comm: &Communicator, past: Option<(Seat, u64)>) -> Seat {
        let (welcome, rank) =
            (comm.backend.place().welcome.as_ref().expect("it is a world"), comm.rank());
        let processes = || welcome.roster.iter().map(|contact| contact.process as usize);
        let group = self.groups.entry(welcome.job).or_insert_with(|| Group {
            processes: processes().collect(),
            origins: comm.origins().to_vec(),
            first_step: self.furthest_step,
            successor: None,
        });
        let seat = Seat { job: welcome.job, rank, first_step: group.first_step };
        let origin = past.map(|(old, finished)| Origin { rank: old.rank, finished });
        let agrees = processes().eq(group.processes.iter().copied())
            && group.processes[rank] == node.id
            && comm.origins() == group.origins
            && group.origins.is_sorted_by(|a, b| a.rank < b.rank)
            && group.origins.get(rank) == origin.as_ref();
        if !agrees {
            let origins = comm.origins();
            self.object(
                node,
                &format!("comes from {origin:?}, but is rank {rank} with {origins:?}"),
            );
        }
        let parent = past.and_then(|(old, _)| self.groups.get_mut(&old.job));
        let has_forked =
            parent.is_some_and(|parent| *parent.successor.get_or_insert(seat.job) != seat.job);
        // A restarted coordinator cannot know of a group that the last one formed.
        let is_restart =
            |fault: &Fault| (fault.subject, &fault.harm) == (COORDINATOR, &Harm::Crash);
        if has_forked && !node.world.lock().fabric.script.struck().any(is_restart) {
            self.object(node, "is in a second group that took over from the same one");
        }
        seat
    }

    pub fn note_close(&mut self, node: &Node, seat: Seat) {
        let mut misdeeds = self.misdeeds.iter();
        if misdeeds.any(|(misdeed, &(job, _))| job == seat.job && misdeed.deed.is_wrong_call()) {
            self.object(node, "closed with Ok, though the ranks' calls differed");
        }
    }
}
