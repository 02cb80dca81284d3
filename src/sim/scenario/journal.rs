//! Records what the ranks of a scenario have done and seen. The record is outside the simulated
//! processes, so it survives their crashes.

use std::collections::{BTreeMap, BTreeSet};

use super::misdeed::Misdeed;
use crate::runtime::Clock;
use crate::sim::address::parse_address;
use crate::sim::world::Node;
use crate::{Communicator, Event, Origin};

/// A rank's place in one group.
#[derive(Clone, Copy)]
pub(super) struct Membership {
    pub job: u64,
    pub rank: usize,
    pub first_step: usize,
}

/// A group, as the first rank to enter it saw it.
pub(super) struct Group {
    pub size: usize,
    /// The process of each rank, as far as the ranks that have entered were told in their welcomes.
    pub processes: BTreeMap<usize, usize>,
    /// The process in which its coordinator runs.
    pub coordinator: usize,
    origins: Vec<Origin>,
    first_step: usize,
    parent: Option<u64>,
    entered: BTreeSet<usize>,
    /// The group that has taken over from this group. A new group counts only once half of its
    /// ranks have entered it, or once it has a successor itself. Any other new group failed while
    /// it was forming, and the next group took over from it too.
    successor: Option<u64>,
}

#[derive(Default)]
pub(super) struct Journal {
    pub violations: Vec<String>,
    pub groups: BTreeMap<u64, Group>,
    /// The misdeeds that have been committed, each with the group in which that happened.
    pub misdeeds: BTreeMap<Misdeed, u64>,
    /// The processes that have had an error.
    pub troubled: BTreeSet<usize>,
    /// The processes that have begun to close.
    pub closing: BTreeSet<usize>,
    /// The processes that have dropped a call of `recover`, perhaps just as their next group formed.
    pub impatient: BTreeSet<usize>,
    furthest_step: usize,
}

impl Journal {
    pub fn object(&mut self, node: &Node, what: &str) {
        self.violations.push(format!("at {:?}, rank {} {what}", node.now(), node.id));
    }

    pub fn reach(&mut self, step: usize) {
        self.furthest_step = self.furthest_step.max(step);
    }

    /// Records a misdeed, and returns whether it is being committed for the first time.
    pub fn commit(&mut self, misdeed: Misdeed, membership: Membership) -> bool {
        let is_new = !self.misdeeds.contains_key(&misdeed);
        self.misdeeds.entry(misdeed).or_insert(membership.job);
        is_new
    }

    /// Checks a rank's view of a new group against the other ranks' views. `past` is the rank's old
    /// membership, and the number of calls that it had finished in the old group.
    pub fn enter(
        &mut self,
        node: &Node,
        comm: &Communicator,
        past: Option<(Membership, u64)>,
    ) -> Membership {
        let (place, rank) = (comm.backend.place(), comm.rank());
        let welcome = place.welcome.as_ref().expect("it is a world");
        let coordinator =
            place.coordinator.as_deref().and_then(parse_address).expect("it has one").0;
        let parent = past.map(|(old, _)| old.job);
        let group = self.groups.entry(welcome.job).or_insert_with(|| Group {
            size: welcome.size,
            processes: BTreeMap::new(),
            coordinator,
            origins: comm.origins().to_vec(),
            first_step: self.furthest_step,
            parent: None,
            entered: BTreeSet::new(),
            successor: None,
        });
        let membership = Membership { job: welcome.job, rank, first_step: group.first_step };
        let origin = past.map(|(old, finished)| Origin { rank: old.rank, finished });
        let told = welcome.contacts.iter().map(|(&rank, contact)| (rank, contact.process as usize));
        let agrees = told
            .chain([(rank, node.id)])
            .all(|(rank, process)| *group.processes.entry(rank).or_insert(process) == process)
            && (group.size, group.coordinator) == (comm.world_size(), coordinator)
            && comm.origins() == group.origins
            && group.origins.is_sorted_by(|a, b| a.rank < b.rank)
            && group.origins.get(rank) == origin.as_ref();
        group.parent = group.parent.or(parent);
        group.entered.insert(rank);
        let has_formed = 2 * group.entered.len() >= group.size;
        if !agrees {
            let origins = comm.origins();
            let what = format!("comes from {origin:?}, but is rank {rank} with {origins:?}");
            self.object(node, &what);
        }
        let has_forked = parent
            .into_iter()
            .chain(has_formed.then_some(membership.job))
            .any(|job| !self.succeed(job));
        if has_forked {
            self.object(node, "is in a second group that took over from the same one");
        }
        membership
    }

    /// Makes a group the successor of its parent. Returns `false` if the parent already has another
    /// successor.
    fn succeed(&mut self, job: u64) -> bool {
        let parent = self.groups[&job].parent.and_then(|parent| self.groups.get_mut(&parent));
        parent.is_none_or(|parent| *parent.successor.get_or_insert(job) == job)
    }

    /// No scenario has a deadlock, so any report of a deadlock is a violation.
    pub fn check_deadlocks(&mut self, node: &Node, comm: &Communicator) {
        let mut events = comm.backend.events(false);
        while let Ok(event) = events.try_recv() {
            if let Event::Deadlock(text) = event {
                self.object(node, &format!("was told falsely of a {text}"));
            }
        }
    }

    pub fn note_close(&mut self, node: &Node, membership: Membership) {
        let mut misdeeds = self.misdeeds.iter();
        if misdeeds.any(|(misdeed, &job)| job == membership.job && misdeed.deed.is_wrong_call()) {
            self.object(node, "closed with Ok, though the ranks' calls differed");
        }
    }
}
