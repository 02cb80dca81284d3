//! All-reduce for middle sizes (Rabenseifner's algorithm).
//!
//! After a [`Fold`] to a power of two, members at distance 1, 2, 4... each give away half of what they
//! still hold and reduce the other half, until each holds 1/n of the result. They then retrace those
//! steps to share the result. That is 2 log n rounds, and 2B(n - 1)/n bytes sent by each rank. A rank in
//! a folded pair sends B more.
//!
//! Every element is added in the same order as by recursive doubling, so the two give the same
//! bits.

use super::Algorithm;
use super::fold::Fold;
use super::step::{Round, Span};
use super::team::Team;

pub(super) struct HalvingDoubling {
    fold: Fold,
    span: Span,
    unit: usize,
    state: State,
}

enum State {
    FoldIn,
    Halve { place: usize, level: u32 },
    Double { place: usize, level: u32 },
    FoldOut,
    Done,
}

impl HalvingDoubling {
    /// `unit` is the size of an element, which must not be cut in two.
    pub fn new(team: Team, span: Span, unit: usize) -> Self {
        Self { fold: Fold::new(team), span, unit, state: State::FoldIn }
    }

    /// The partner at `level`, the half that we keep there and the half that it keeps.
    fn split(&self, place: usize, level: u32) -> (usize, Span, Span) {
        let (mut ours, mut theirs) = (self.span, self.span);
        for bit in 0..=level {
            let half = ours.len / self.unit / 2 * self.unit;
            let (low, high) = (ours.window(0, half), ours.from(half));
            (ours, theirs) = if place >> bit & 1 == 0 { (low, high) } else { (high, low) };
        }
        (self.fold.rank_at(place ^ (1 << level)), ours, theirs)
    }
}

impl Algorithm for HalvingDoubling {
    fn advance(&mut self, round: &mut Round<'_>) -> bool {
        let levels = self.fold.core_size.ilog2();
        self.state = match self.state {
            State::FoldIn => {
                self.fold.fold_in(round, self.span);
                match self.fold.place() {
                    Some(place) if levels > 0 => State::Halve { place, level: 0 },
                    _ => State::FoldOut,
                }
            }
            State::Halve { place, level } => {
                let (partner, ours, theirs) = self.split(place, level);
                round.send(partner, theirs);
                round.reduce(partner, ours);
                match level + 1 {
                    next if next < levels => State::Halve { place, level: next },
                    _ => State::Double { place, level },
                }
            }
            State::Double { place, level } => {
                let (partner, ours, theirs) = self.split(place, level);
                round.send(partner, ours);
                round.receive(partner, theirs);
                level.checked_sub(1).map_or(State::FoldOut, |level| State::Double { place, level })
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
