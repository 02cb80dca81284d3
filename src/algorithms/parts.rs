//! A buffer cut into one part for each member.

use std::ops::Range;

use super::step::{Area, Span};

#[derive(Clone, Debug)]
pub(super) enum Parts {
    /// Each part has `units` units of `unit` bytes, and the first `longer` parts have one unit more.
    Even { whole: Span, unit: usize, units: usize, longer: usize },
    /// Part i is the bytes `bounds[i]..bounds[i + 1]`.
    Listed { area: Area, bounds: Vec<usize> },
}

impl Parts {
    /// `count` parts, as equal as whole units allow.
    pub fn even(whole: Span, count: usize, unit: usize) -> Self {
        let units = whole.len / unit;
        Self::Even { whole, unit, units: units / count, longer: units % count }
    }

    /// Parts with these byte counts. The counts come from peers, so an absurd total saturates, and
    /// is refused when the buffer is resized.
    pub fn listed(area: Area, sizes: &[u64]) -> Self {
        let ends = sizes.iter().scan(0usize, |end, &size| {
            *end = end.saturating_add(size as usize);
            Some(*end)
        });
        Self::Listed { area, bounds: [0].into_iter().chain(ends).collect() }
    }

    pub fn part(&self, index: usize) -> Span {
        self.run(index..index + 1)
    }

    /// Consecutive parts as one span.
    pub fn run(&self, indices: Range<usize>) -> Span {
        let (start, end) = (self.bound(indices.start), self.bound(indices.end));
        Span { area: self.whole().area, start, len: end - start }
    }

    pub fn whole(&self) -> Span {
        match self {
            Self::Even { whole, .. } => *whole,
            Self::Listed { area, bounds } => Span::of(*area, bounds[bounds.len() - 1]),
        }
    }

    /// The length of the longest part.
    pub fn longest(&self) -> usize {
        match self {
            Self::Even { .. } => self.part(0).len,
            Self::Listed { bounds, .. } => {
                bounds.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or(0)
            }
        }
    }

    fn bound(&self, index: usize) -> usize {
        match *self {
            Self::Even { whole, unit, units, longer } => {
                whole.start + (index * units + index.min(longer)) * unit
            }
            Self::Listed { ref bounds, .. } => bounds[index],
        }
    }
}
