//! All-reduce for small buffers. A barrier is this algorithm on an empty buffer.
//!
//! After a [`Fold`] to a power of two, members at distance 1, 2, 4... exchange their whole buffers
//! and reduce. That is log n rounds (two more if n is no power of two), and B log n bytes sent by
//! each rank.

use super::Algorithm;
use super::fold::Fold;
use super::step::{Round, Span};
use super::team::Team;

pub(super) struct RecursiveDoubling {
    fold: Fold,
    span: Span,
    state: State,
}

enum State {
    FoldIn,
    Exchange { place: usize, distance: usize },
    FoldOut,
    Done,
}

impl RecursiveDoubling {
    pub fn new(team: Team, span: Span) -> Self {
        Self { fold: Fold::new(team), span, state: State::FoldIn }
    }

    fn exchange_at(&self, place: usize, distance: usize) -> State {
        if distance < self.fold.core_size {
            State::Exchange { place, distance }
        } else {
            State::FoldOut
        }
    }
}

impl Algorithm for RecursiveDoubling {
    fn advance(&mut self, round: &mut Round<'_>) -> bool {
        self.state = match self.state {
            State::FoldIn => {
                self.fold.fold_in(round, self.span);
                self.fold.place().map_or(State::FoldOut, |place| self.exchange_at(place, 1))
            }
            State::Exchange { place, distance } => {
                round.exchange(self.fold.rank_at(place ^ distance), self.span);
                self.exchange_at(place, 2 * distance)
            }
            State::FoldOut => {
                self.fold.fold_out(round, self.span);
                State::Done
            }
            State::Done => return false,
        };
        true
    }
}
