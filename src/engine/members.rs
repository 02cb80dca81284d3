//! Who is in a group.

use std::sync::Arc;

use crate::algorithms::Medium;
use crate::call::{OwnFault, Venue};
use crate::error::{Error, name_ranks};
use crate::protocol::control::{Contact, GroupId, Hosts, SMALL_GROUP, WORLD, Welcome};
use crate::protocol::runs::Runs;
use crate::protocol::signature::mix;

/// A group as one of its ranks sees it. Machines use the group's numbering, and everything that
/// leaves the engine uses the world's.
#[derive(Clone, Default)]
pub(crate) struct Members {
    pub group: GroupId,
    /// Whether a timeout, a mismatch or an abort in this group leaves the rank's other groups usable.
    pub fails_alone: bool,
    /// Our rank in the group.
    pub rank: usize,
    /// Each member's rank in the world.
    pub world_ranks: Runs,
    pub hosts: Hosts,
    /// This rank's own contact.
    pub contact: Arc<Contact>,
    /// The ranks of the world that cannot be reached through memory.
    without_memory: Runs,
}

impl Members {
    pub fn of_world(welcome: &Welcome) -> Self {
        let Welcome { rank, size, hosts, contact, without_memory, .. } = welcome.clone();
        let world_ranks = Runs::up_to(size);
        Self { group: WORLD, fails_alone: false, rank, world_ranks, hosts, contact, without_memory }
    }

    /// A world of `size` ranks on one host.
    #[cfg(any(test, fuzzing))]
    pub fn on_one_host(rank: usize, size: usize) -> Self {
        let hosts = Hosts::new(vec![0; size]);
        Self::of_world(&Welcome { rank, size, hosts, ..Welcome::default() })
    }

    pub fn world_rank(&self) -> usize {
        self.world_ranks.at(self.rank)
    }

    /// The group's number for a rank of the world, if it is a member.
    pub fn member(&self, world_rank: usize) -> Option<usize> {
        self.world_ranks.position(world_rank)
    }

    /// The members that follow us in the group's ring, as many as a small group has.
    pub fn next(&self) -> Vec<usize> {
        let size = self.world_ranks.len();
        let distances = (1..size).take(SMALL_GROUP);
        distances.map(|distance| self.world_ranks.at((self.rank + distance) % size)).collect()
    }

    pub fn medium(&self) -> Medium {
        if self.hosts.count() > 1 {
            Medium::Network
        } else if self.without_memory.iter().any(|rank| self.world_ranks.contains(rank)) {
            Medium::Loopback
        } else {
            Medium::Memory
        }
    }

    /// Our sub-group in this group's `ordinal`-th split. `choices` is each member's color and key.
    pub fn split(&self, ordinal: u64, choices: &[usize]) -> Self {
        let (choices, _) = choices.as_chunks::<2>();
        let [color, _] = choices[self.rank];
        let mut chosen: Vec<usize> =
            (0..choices.len()).filter(|&member| choices[member][0] == color).collect();
        chosen.sort_by_key(|&member| choices[member][1]);
        self.sub_group(mix(mix(self.group, ordinal), color as u64), &chosen)
    }

    /// The sub-group of the `chosen` members in that order. They must include this rank.
    pub fn sub_group(&self, group: GroupId, chosen: &[usize]) -> Self {
        Self {
            group,
            rank: chosen.iter().position(|&member| member == self.rank).expect("we are chosen"),
            world_ranks: chosen.iter().map(|&member| self.world_ranks.at(member)).collect(),
            hosts: self.hosts.of_members(chosen),
            ..self.clone()
        }
    }

    /// The group as a timeline shows it.
    pub fn venue(&self, generation: u64) -> Venue {
        let suffix = match self.group {
            WORLD => String::new(),
            _ => format!(" among {}", name_ranks(&Vec::from_iter(self.world_ranks.iter()))),
        };
        Venue { generation, size: self.world_ranks.len(), suffix }
    }

    /// The group's error for a fault of this rank.
    pub fn blame_self(&self, fault: OwnFault) -> Error {
        fault.blame(self.world_rank(), Some(&self.contact))
    }
}
