//! Merges encoded values up a binomial tree, in rank order.
//!
//! A member's subtree is the ranks just above it. The member merges its children nearest first, so each
//! merge joins two adjacent runs of ranks, with the lower run on the left. Each value is sent as its
//! length, then its bytes. A rank holds two values at most and merges at most log n times.

use super::sequence::{Boxed, once, sequence};
use super::step::{Area, Local, Span};
use super::team::Team;

/// Indices into the sizes.
const OUR_LEN: usize = 0;
const CHILD_LEN: usize = 1;

/// Our value is in the output, and its length is the first of two sizes.
pub(super) fn tree_merge(team: Team) -> Boxed {
    let parent = team.parent().map(|parent| team.rank(parent));
    let merges = team.children().map(move |child| merge_from(team.rank(child)));
    let send = once(move |round| {
        if let Some(parent) = parent {
            round.send(parent, Span::sizes(OUR_LEN, 1));
            round.send(parent, Span::of(Area::Output, round.sizes[OUR_LEN] as usize));
        }
        None
    });
    sequence(merges.chain([send]))
}

/// Receives the value of the rank `child`, and merges it into our value.
fn merge_from(child: usize) -> Boxed {
    once(move |round| {
        round.receive(child, Span::sizes(CHILD_LEN, 1));
        round.wait();
        Some(once(move |round| {
            let len = round.sizes[CHILD_LEN] as usize;
            round.resize(Area::Scratch, len);
            round.receive(child, Span::of(Area::Scratch, len));
            round.perform(Local::Merge);
            None
        }))
    })
}
