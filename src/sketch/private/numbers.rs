//! The private summary of a column of numbers.
//!
//! A number's key is its bits as a float, arranged so that keys ascend with the numbers. The intervals that
//! the [descent](super::descent) finds are joined into *cells* of at least `min_rows` rows. The summary
//! holds only the edges between cells, and weights are summed only over whole cells. The outermost cells
//! have no outer edges, so the summary's smallest and largest values have enough rows beyond them.

use super::descent::{Bounds, Interval, Keys};
use crate::sketch::statistics::Moments;
use crate::sketch::summary::Summary;

/// One party's numbers in one column.
pub(super) struct Numbers<'a> {
    pub weights: &'a Summary,
    /// The same numbers, each with a weight of 1.
    pub rows: &'a Summary,
    pub moments: Moments,
    /// Whether the column is wide at any party.
    pub is_wide: bool,
    pub bins: usize,
}

#[derive(Clone, Copy)]
pub(super) enum Cell {
    /// The lowest cell, unless that is a `Value`.
    Lowest,
    /// A cell that starts at this boundary of an interval.
    From(f64),
    /// A value that has enough rows by itself. Too few rows beside it to make a cell count as that value.
    Value(f64),
}

impl Cell {
    fn edge(self) -> Option<f64> {
        match self {
            Self::Lowest => None,
            Self::From(edge) | Self::Value(edge) => Some(edge),
        }
    }
}

impl Numbers<'_> {
    /// The number with this key. Zero has the middle key, so boundaries are round on both sides of it.
    pub fn number(&self, key: u64) -> f64 {
        let zero = 1 << (self.bits() - 1);
        let magnitude = match (self.is_wide, key.abs_diff(zero)) {
            (true, bits) => f64::from_bits(bits),
            (false, bits) => f32::from_bits(bits.min(i32::MAX as u64) as u32).into(),
        };
        // The outermost keys have the bits of NaN, or one bit too many.
        let magnitude = if key == 0 { f64::INFINITY } else { magnitude.min(f64::INFINITY) };
        if key < zero { -magnitude } else { magnitude }
    }

    /// Joins the intervals into cells. Rows that are too few for another cell belong to the cell before them.
    pub fn cells(&self, intervals: &[Interval], min_rows: u64) -> Vec<Cell> {
        let (mut cells, mut first) = (Vec::new(), 0);
        for (index, interval) in intervals.iter().enumerate() {
            cells.push(if interval.is_common(min_rows) {
                Cell::Value(self.number(interval.start))
            } else if intervals[first].rows_through(interval)[0] < min_rows {
                continue;
            } else if first == 0 {
                Cell::Lowest
            } else {
                let empty = [intervals[first - 1].last_key() + 1, intervals[first].start];
                Cell::From(roundest(empty.map(|key| self.number(key))))
            });
            first = index + 1;
        }
        cells
    }

    /// This party's weight in each cell.
    pub fn weights_in(&self, cells: &[Cell]) -> Vec<f64> {
        let edges = cells.iter().skip(1).filter_map(|cell| cell.edge());
        let ends = edges.chain([f64::INFINITY]).take(cells.len());
        let mut below = 0.0;
        let weight_to = |end| {
            let through = self.weights.weight_below(end).max(below);
            through - std::mem::replace(&mut below, through)
        };
        ends.map(weight_to).collect()
    }
}

impl Keys for Numbers<'_> {
    fn bits(&self) -> u32 {
        if self.is_wide { u64::BITS } else { u32::BITS }
    }

    fn rows(&self) -> u64 {
        self.rows.total_weight() as u64
    }

    fn rows_below(&self, key: u64) -> Bounds {
        self.rows.bounds_below(self.number(key)).map(|rows| rows as u64)
    }

    fn bins(&self) -> Option<usize> {
        Some(self.bins)
    }
}

/// The summary of cells that have these weights at all parties together.
pub(super) fn summarise(cells: &[Cell], weights: &[f64]) -> Summary {
    let mut passed = 0.0;
    let entries = cells.iter().zip(weights).enumerate().filter_map(|(index, (cell, &weight))| {
        let below = passed;
        passed += weight;
        let is_on_edge = matches!(cell, Cell::Value(_)) || index + 1 == cells.len();
        Some([cell.edge()?, if is_on_edge { weight } else { 0.0 }, below, below])
    });
    Summary::from_rows(entries)
}

/// The number with the fewest significant bits from `low` to `high`. No row lies between the two, so any
/// number there would do as an edge, and the roundest says the least about the rows beside it.
fn roundest([low, high]: [f64; 2]) -> f64 {
    if high < 0.0 {
        return -roundest([-high, -low]);
    } else if low <= 0.0 {
        return 0.0;
    }
    let shortened = |dropped| f64::from_bits(high.to_bits() >> dropped << dropped);
    (0..f64::MANTISSA_DIGITS).rev().map(shortened).find(|&number| number >= low).unwrap_or(high)
}
