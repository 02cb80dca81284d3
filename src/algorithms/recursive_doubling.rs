//! All-reduce for small buffers. A barrier is this algorithm on an empty buffer.
//!
//! After a [`Fold`] to a power of two, members at distance 1, 2, 4... exchange their whole buffers
//! and reduce. That is log n rounds (two more if n is no power of two), and B log n bytes sent by
//! each rank.

use super::fold::Fold;
use super::sequence::{Boxed, once};
use super::step::Span;
use super::team::Team;

pub(super) fn recursive_doubling(team: Team, span: Span) -> Boxed {
    once(move |round| {
        let fold = Fold::new(team);
        fold.fold_in(round, span);
        if let Some(place) = fold.place() {
            for level in 0..fold.levels {
                round.exchange(fold.rank_at(place ^ (1 << level)), span);
            }
        }
        fold.fold_out(round, span);
        None
    })
}
