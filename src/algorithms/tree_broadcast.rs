//! Broadcast down a binomial tree.
//!
//! Members are numbered from the root. Each member receives a block from its parent and sends it to its
//! children, farthest first, since that child has the most members below it. Blocks follow each other
//! down the tree. The first block arrives everywhere after log n rounds, and the root sends B log n
//! bytes.

use super::sequence::{Boxed, rounds};
use super::step::Span;
use super::team::Team;

/// Member 0 is the root.
pub(super) fn tree_broadcast(team: Team, span: Span, block: usize) -> Boxed {
    rounds(span.windows(block), move |round, block| {
        if let Some(parent) = team.parent() {
            round.receive(team.rank(parent), block);
        }
        for child in team.children().rev() {
            round.send(team.rank(child), block);
        }
    })
}
