//! The mean and the deviation of the parties' numbers. They are summed only for a column in which they
//! would describe at least `min_rows` rows.

use super::descent::Interval;
use super::numbers::Numbers;
use super::pool::Pool;
use crate::Result;
use crate::sketch::statistics::Moments;
use crate::sketch::summary::Summary;

/// A column of numbers, and what all parties know of it so far.
pub(super) struct Known<'a> {
    pub ours: &'a Numbers<'a>,
    pub intervals: &'a [Interval],
    pub summary: Summary,
    pub weight: f64,
}

impl Known<'_> {
    fn rows(&self) -> u64 {
        let ends = self.intervals.first().zip(self.intervals.last());
        ends.map_or(0, |(first, last)| first.rows_through(last)[0])
    }

    /// The common values and their counts are known, so they could be subtracted. For example, the mean of
    /// 299 zeros and one other value gives that value away.
    fn has_enough_unknown_rows(&self, min_rows: u64) -> bool {
        let common = self.intervals.iter().filter(|interval| interval.is_common(min_rows));
        let [most, least] = common.fold([self.rows(); 2], |rest, interval| {
            [0, 1].map(|end| rest[end].saturating_sub(interval.rows()[end]))
        });
        self.rows() >= min_rows && (most == 0 || least >= min_rows)
    }

    /// The smallest and the largest value that the summary shows, if it shows two.
    fn range(&self) -> Option<(f64, f64)> {
        let mut values = self.summary.values();
        values.next().zip(values.next_back())
    }

    /// This party's rows that lie so far outside the range that each would make most of the variance.
    fn outliers(&self) -> u64 {
        let Some((low, high)) = self.range() else { return 0 };
        let (rows, margin) = (self.ours.rows, (high - low) * (self.rows() as f64).sqrt());
        let above = rows.total_weight() - rows.bounds_below((high + margin).next_up())[0];
        (rows.bounds_below(low - margin)[1] + above) as u64
    }

    /// A rough mean and deviation that are the same on all parties.
    fn guess(&self, squared_weight: f64) -> Moments {
        // The last interval starts among the rows, since an interval that held them all has been divided.
        let inner = || self.intervals.last().map_or(0.0, |last| self.ours.number(last.start));
        let mean = self.summary.value_at(self.weight / 2.0).unwrap_or_else(inner);
        let half_range = self.range().map(|(low, high)| high / 2.0 - low / 2.0);
        let deviation = half_range.into_iter().chain([mean.abs()]).find(|it| it.is_normal());
        let deviation = deviation.unwrap_or(1.0);
        Moments { weight: self.weight, squared_weight, mean, mean_error: 0.0, deviation }
    }
}

/// The moments of each column. Withheld moments have no weight.
pub(super) async fn moments(pool: Pool<'_>, columns: &[Known<'_>]) -> Result<Vec<Moments>> {
    let mut wanted = Vec::from_iter(columns.iter().enumerate());
    wanted.retain(|(_, column)| column.has_enough_unknown_rows(pool.min_rows));

    let outliers = wanted.iter().map(|(_, column)| column.outliers());
    let mut outliers = pool.sum(outliers.collect()).await?.into_iter();
    wanted.retain(|_| outliers.next().is_some_and(|rows| !(1..pool.min_rows).contains(&rows)));

    let squares = wanted.iter().map(|(_, column)| column.ours.moments.squared_weight);
    let squares = pool.sum_magnitudes(squares.collect()).await?;
    let (mut indices, mut guesses) = (Vec::new(), Vec::new());
    for ((index, column), squared_weight) in wanted.into_iter().zip(squares) {
        // Rows of unequal weights count as fewer rows: this is Kish's effective sample size.
        if (column.weight.powi(2) / squared_weight).round() >= pool.min_rows as f64 {
            indices.push(index);
            guesses.push((column.ours.moments, column.guess(squared_weight)));
        }
    }
    let mut all = vec![Moments::default(); columns.len()];
    for (index, moments) in indices.into_iter().zip(correct_guesses(pool, &guesses).await?) {
        all[index] = moments;
    }
    Ok(all)
}

/// Takes this party's moments of each column, each with the guess at the pool's moments. Distances are
/// measured from the guessed mean and in guessed deviations, so that the sums of all columns are alike in
/// magnitude and little cancels.
async fn correct_guesses(pool: Pool<'_>, columns: &[(Moments, Moments)]) -> Result<Vec<Moments>> {
    let standardise = |(ours, guess): &(Moments, Moments)| {
        let distance = (ours.mean - guess.mean + ours.mean_error) / guess.deviation;
        let square = distance.powi(2) + (ours.deviation / guess.deviation).powi(2);
        let share = ours.weight / guess.weight;
        if share > 0.0 { (share * distance, share * square) } else { (0.0, 0.0) }
    };
    let (mut distances, squares): (Vec<_>, _) = columns.iter().map(standardise).unzip();
    let mut spreads = pool.sum_magnitudes(squares).await?;
    for (distance, spread) in distances.iter_mut().zip(&mut spreads) {
        *spread = spread.sqrt();
        *distance = if spread.is_normal() { *distance / *spread } else { 0.0 };
    }
    let distances = pool.sum(distances).await?;
    let correct = |((&(_, guess), spread), distance): ((&(Moments, Moments), f64), f64)| {
        let unit = spread * guess.deviation;
        let deviation = unit * (1.0 - distance * distance).max(0.0).sqrt();
        let moments = Moments { mean: guess.mean + unit * distance, deviation, ..guess };
        // A square overflows if a value lies more than about 1e154 times the column's range away.
        if moments.is_valid() { moments } else { Moments::default() }
    };
    Ok(columns.iter().zip(spreads).zip(distances).map(correct).collect())
}
