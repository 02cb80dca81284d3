//! All-reduce for middle sizes (Rabenseifner's algorithm).
//!
//! After a [`Fold`] to a power of two, members at distance 1, 2, 4... each give away half of what they
//! still hold and reduce the other half, until each holds 1/n of the result. They then retrace those
//! steps to share the result. That is 2 log n rounds, and 2B(n - 1)/n bytes sent by each rank. A rank in
//! a folded pair sends B more.
//!
//! Every element is added in the same order as by recursive doubling, so the two give the same
//! bits.

use super::fold::Fold;
use super::sequence::{Boxed, once};
use super::step::{Round, Span};
use super::team::Team;

/// `unit` is the size of an element, which must not be cut in two.
pub(super) fn halving_doubling(team: Team, span: Span, unit: usize) -> Boxed {
    once(move |round| {
        let fold = Fold::new(team);
        fold.fold_in(round, span);
        halve_and_double(round, &fold, 0, span, unit);
        fold.fold_out(round, span);
        None
    })
}

/// Gives half of `span` to our partner at `level`, and has the later levels finish the half that we
/// keep. The partners then swap their finished halves. A member outside the core does nothing.
fn halve_and_double(round: &mut Round<'_>, fold: &Fold, level: u32, span: Span, unit: usize) {
    let Some(place) = fold.place().filter(|_| level < fold.levels) else { return };
    let partner = fold.rank_at(place ^ (1 << level));
    let half = span.len / unit / 2 * unit;
    let (low, high) = (span.window(0, half), span.from(half));
    let (ours, theirs) = if place >> level & 1 == 0 { (low, high) } else { (high, low) };
    round.send(partner, theirs);
    round.reduce(partner, ours);
    halve_and_double(round, fold, level + 1, ours, unit);
    round.send(partner, ours);
    round.receive(partner, theirs);
}
