//! Reduce up a binomial tree.
//!
//! Members are numbered from the root. Block by block, each member reduces what its children send,
//! nearest first, and sends the result to its parent. The first block arrives after log n rounds; every
//! rank but the root sends B bytes.

use super::sequence::{Boxed, rounds};
use super::step::{Area, Span};
use super::team::Team;

/// What becomes of the buffers of members other than the root.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Others {
    Preserved,
    Overwritten,
}

/// Member 0 is the root.
pub(super) fn tree_reduce(team: Team, span: Span, block: usize, others: Others) -> Boxed {
    let is_inner = team.parent().is_some() && team.children().next().is_some();
    let uses_scratch = is_inner && others == Others::Preserved;
    rounds(span.windows(block), move |round, block| {
        let mut sum = block;
        if uses_scratch {
            if block.start == span.start {
                round.resize(Area::Scratch, block.len);
            }
            sum = Span::of(Area::Scratch, block.len);
            round.copy(block, sum);
        }
        for child in team.children() {
            round.reduce(team.rank(child), sum);
        }
        if let Some(parent) = team.parent() {
            round.send(team.rank(parent), sum);
        }
    })
}
