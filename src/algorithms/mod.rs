//! The algorithms of the collectives, and the state machine that runs them. The machine asks for
//! transfers and is told when they are done. This module sees only ranks and ranges of bytes, and uses
//! no link, clock or runtime.
//!
//! An [`Algorithm`] lists its steps a round at a time, in program order. The [`Machine`] around it
//! starts each step as soon as no earlier step still uses the same bytes, so transfers overlap
//! without any algorithm having to track them.
//!
//! In the cost notes at the top of each file, n is the number of ranks and B the buffer's bytes.

mod bruck;
mod choice;
mod combine;
mod compressed;
mod direct;
mod fold;
mod halving_doubling;
mod layout;
mod machine;
mod out_of_place;
mod pairwise;
mod parts;
mod recursive_doubling;
mod ring;
mod ring_reduce_scatter;
mod scan;
mod scatter_gather;
mod schedule;
mod sequence;
mod star;
mod step;
mod team;
#[cfg(test)]
mod tests;
mod tree_broadcast;
mod tree_merge;
mod tree_reduce;
mod two_level;
mod workspace;

pub(crate) use choice::Planner;
pub(crate) use layout::{Medium, Tuning};
pub(crate) use machine::{Action, Machine, StepDone, Ticket};
pub(crate) use schedule::{Schedule, Schedules};
pub(crate) use sequence::replay;
pub(crate) use step::{Area, Direction, Fanout, Landing, Local, Span, Step, Transfer};
pub(crate) use workspace::Workspace;

use step::Round;

/// One rank's part in a collective.
///
/// Two rules keep a group free of deadlock however little its links buffer. Any two ranks list
/// the transfers between them in the same order, and a rank lists a send and a receive that must
/// run together next to each other, or else with nothing between them that waits.
pub(crate) trait Algorithm: Send {
    /// Lists the steps of the next round. Returns false, and lists nothing, once there are no more rounds.
    fn advance(&mut self, round: &mut Round<'_>) -> bool;
}
