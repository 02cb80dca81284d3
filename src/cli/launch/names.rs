//! Tracks which process has which rank, so that the launcher's messages can name the process.
//!
//! A process's *slot* is the rank that it is started with, and is the prefix of its output. The slot
//! stays the same, but the process's rank can change when the group recovers.

use crate::Status;

/// How many processes a list names.
const SHOWN: usize = 8;

pub struct Names {
    /// The slot of each rank in the latest group, or `None` for a rank that we did not start.
    slots: Vec<Option<usize>>,
    /// The rank of each slot's present process.
    ranks: Vec<Option<usize>>,
}

impl Names {
    pub fn new(world_size: usize) -> Self {
        let slots: Vec<_> = (0..world_size).map(Some).collect();
        Self { ranks: slots.clone(), slots }
    }

    pub fn note_group(&mut self, group: &Status) {
        let own = |slot: &usize| *slot < self.ranks.len();
        self.slots = group.ranks.iter().map(|rank| rank.asked_for.filter(own)).collect();
        self.ranks.fill(None);
        for (rank, slot) in self.slots.iter().enumerate() {
            slot.iter().for_each(|&slot| self.ranks[slot] = Some(rank));
        }
    }

    /// A new process does not inherit a rank that the slot's old process got by recovering.
    pub fn note_start(&mut self, slot: usize) {
        self.ranks[slot].take_if(|rank| *rank != slot);
    }

    /// The slot of each rank in the latest group.
    pub fn group(&self) -> &[Option<usize>] {
        &self.slots
    }

    pub fn slots_of(&self, ranks: &[usize]) -> Vec<usize> {
        ranks.iter().filter_map(|&rank| *self.slots.get(rank)?).collect()
    }

    pub fn of(&self, slot: usize) -> String {
        match self.ranks[slot] {
            Some(rank) if rank == slot => format!("rank {slot}"),
            Some(rank) => format!("[{slot}] (now rank {rank})"),
            None => format!("[{slot}]"),
        }
    }

    pub fn list(&self, slots: &[usize]) -> String {
        let names: Vec<_> = slots.iter().take(SHOWN).map(|&slot| self.of(slot)).collect();
        match slots.len() - names.len() {
            0 => names.join(", "),
            more => format!("{} and {more} more", names.join(", ")),
        }
    }
}
