//! Who is in a group.

use std::sync::Arc;

use crate::call::OwnFault;
use crate::error::Error;
use crate::protocol::control::{Contact, GroupId};
use crate::protocol::signature::mix;

/// A group as one of its ranks sees it. Machines use the group's numbering, and everything that
/// leaves the engine uses the world's.
#[derive(Clone, Default)]
pub(crate) struct Members {
    pub group: GroupId,
    /// Our rank in the group.
    pub rank: usize,
    /// Each member's rank in the world.
    pub world_ranks: Arc<[usize]>,
    /// Everyone in the world.
    pub roster: Arc<[Contact]>,
}

impl Members {
    pub fn world_rank(&self) -> usize {
        self.world_ranks[self.rank]
    }

    /// The group's number for a rank of the world, if it is a member.
    pub fn member(&self, world_rank: usize) -> Option<usize> {
        match self.world_ranks.get(world_rank) {
            Some(&same) if same == world_rank => Some(same),
            _ => self.world_ranks.iter().position(|&rank| rank == world_rank),
        }
    }

    pub fn contacts(&self) -> impl Iterator<Item = &Contact> {
        self.world_ranks.iter().map(|&rank| &self.roster[rank])
    }

    /// Our sub-group in this group's `ordinal`-th split. `choices` is each member's color and key.
    pub fn split(&self, ordinal: u64, choices: &[usize]) -> Self {
        let (choices, _) = choices.as_chunks::<2>();
        let [color, _] = choices[self.rank];
        let mut chosen: Vec<usize> =
            (0..choices.len()).filter(|&member| choices[member][0] == color).collect();
        chosen.sort_by_key(|&member| choices[member][1]);
        Self {
            group: mix(mix(self.group, ordinal), color as u64),
            rank: chosen
                .iter()
                .position(|&member| member == self.rank)
                .expect("we have our own color"),
            world_ranks: chosen.iter().map(|&member| self.world_ranks[member]).collect(),
            roster: self.roster.clone(),
        }
    }

    /// The group's error for a fault of this rank.
    pub fn blame_self(&self, fault: OwnFault) -> Error {
        fault.blame(self.world_rank(), Some(&self.roster[self.world_rank()]))
    }
}
