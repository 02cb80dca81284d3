//! Adapts an in-place algorithm to a call whose data starts in the input and whose result goes to the
//! output. The frames and the order of addition stay the same, so other ranks may still work in place.
//!
//! Copying the input to the output first would cost a pass over all the memory. Instead, a step reads the
//! input wherever the output has not been written yet. Only the bytes that a step reduces into are
//! copied, just before that step, so it finds them in the cache.

use std::collections::BTreeMap;

use super::Algorithm;
use super::sequence::Boxed;
use super::step::{Area, Direction, Landing, Local, Round, Span, Step};

/// `in_place` must not compress, and the input and the output must both have `len` bytes.
pub(super) fn out_of_place(in_place: Boxed, len: usize) -> Boxed {
    Box::new(OutOfPlace { in_place: Some(in_place), unwritten: BTreeMap::from([(0, len)]) })
}

struct OutOfPlace {
    in_place: Option<Boxed>,
    /// The start and the end of each range of the output that no step has written.
    unwritten: BTreeMap<usize, usize>,
}

impl Algorithm for OutOfPlace {
    fn advance(&mut self, round: &mut Round<'_>) -> bool {
        let Some(in_place) = &mut self.in_place else { return false };
        let listed_before = round.steps.len();
        if !in_place.advance(round) {
            self.in_place = None;
            self.load(round, Span::of(Area::Output, usize::MAX));
        }
        for mut step in round.steps.split_off(listed_before) {
            match &mut step {
                Step::Transfer(transfer) => match transfer.direction {
                    Direction::Send => self.read(round, &mut transfer.span),
                    Direction::Receive(Landing::Copy) => self.write(transfer.span, drop),
                    Direction::Receive(_) => self.load(round, transfer.span),
                },
                Step::Local(Local::Copy { from, to }) => {
                    self.read(round, from);
                    self.write(*to, drop);
                }
                Step::Local(_) | Step::Wait => {}
            }
            round.steps.push_back(step);
        }
        true
    }
}

impl OutOfPlace {
    /// Makes `span` name the place where its bytes are now.
    fn read(&mut self, round: &mut Round<'_>, span: &mut Span) {
        let range = self.unwritten.range(..=span.start).next_back();
        if span.area == Area::Output && range.is_some_and(|(_, &end)| span.end() <= end) {
            span.area = Area::Input;
        } else {
            self.load(round, *span);
        }
    }

    /// Copies the unwritten bytes of `span` from the input.
    fn load(&mut self, round: &mut Round<'_>, span: Span) {
        self.write(span, |to| round.copy(Span { area: Area::Input, ..to }, to));
    }

    /// Counts `span` as written, and calls `each` with every piece of `span` that was unwritten until now.
    fn write(&mut self, span: Span, mut each: impl FnMut(Span)) {
        while span.area == Area::Output
            && span.len > 0
            && let Some((&start, &end)) = self.unwritten.range(..span.end()).next_back()
            && end > span.start
        {
            let piece = span.intersection(Span { area: Area::Output, start, len: end - start });
            self.unwritten.remove(&start);
            let rest = [(start, piece.start), (piece.end(), end)];
            self.unwritten.extend(rest.into_iter().filter(|(start, end)| start < end));
            each(piece);
        }
    }
}
