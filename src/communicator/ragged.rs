//! Parts of unequal length, one from each rank.

/// One part from each rank, joined in rank order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ragged<T> {
    values: Vec<T>,
    /// Part r is `values[bounds[r]..bounds[r + 1]]`.
    bounds: Vec<usize>,
}

impl<T> Ragged<T> {
    pub(super) fn new(values: Vec<T>, counts: &[usize]) -> Self {
        let ends = counts.iter().scan(0, |end, count| {
            *end += count;
            Some(*end)
        });
        Self { values, bounds: [0].into_iter().chain(ends).collect() }
    }

    /// All the parts as one slice.
    pub fn values(&self) -> &[T] {
        &self.values
    }

    /// The part that came from `rank`.
    ///
    /// # Panics
    ///
    /// If the group has no such rank.
    #[track_caller]
    pub fn part(&self, rank: usize) -> &[T] {
        &self.values[self.bounds[rank]..self.bounds[rank + 1]]
    }

    /// The parts in rank order.
    pub fn parts(&self) -> impl ExactSizeIterator<Item = &[T]> {
        self.bounds.windows(2).map(|bounds| &self.values[bounds[0]..bounds[1]])
    }

    /// All the parts as one vector.
    pub fn into_values(self) -> Vec<T> {
        self.values
    }
}
