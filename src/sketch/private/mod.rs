//! The sketch of a federated group. No summary leaves a party. The parties only add up numbers in masked
//! sums, and every value in the result stands for at least `min_rows` rows.
//!
//! The parties sum their counts of rows, and then find where the rows of all columns lie, in one
//! [`descent`]. Last come the names of the common [`categories`], the weights between the edges that were
//! found for [`numbers`], and the means and deviations.

mod categories;
mod descent;
mod numbers;
mod pool;

pub(crate) use self::categories::Categories;
use self::categories::Counted;
use self::descent::{Interval, Keys, descend};
use self::numbers::{Numbers, has_enough_unknown_rows, summarise};
pub(crate) use self::pool::Pool;
use self::pool::impossible_sums;
use super::column::{Census, Precision};
use super::digest::Digest;
use super::statistics::{Moments, Statistics};
use super::summary::Summary;
use crate::Result;

/// Takes this party's `rows` and `columns`, and gives what may be known of the pool's columns.
pub(super) async fn sketch(
    pool: Pool<'_>,
    rows: u64,
    columns: &[(Digest, Census)],
    precision: Precision,
) -> Result<Vec<(Digest, Option<Statistics>)>> {
    let counts = columns.iter().flat_map(|(digest, census)| {
        [census.count, matches!(digest, Digest::Numbers { is_wide: true, .. }).into()]
    });
    let counts = pool.sum(counts.chain([rows]).collect()).await?;
    let (rows, counts) = (counts[2 * columns.len()], counts.as_chunks().0);

    let (mut numeric, mut categorical) = (Vec::new(), Vec::new());
    for ((digest, census), &[_, wide_parties]) in columns.iter().zip(counts) {
        match digest {
            Digest::Numbers { summary, .. } => numeric.push(Numbers {
                weights: summary,
                rows: census.unweighted.as_ref().unwrap_or(summary),
                moments: census.moments,
                is_wide: wide_parties > 0,
                bins: precision.bins(),
            }),
            _ => categorical.push(Categories::new(census.categories())),
        }
    }
    let keys = numeric.iter().map(|it| it as &dyn Keys);
    let keys = Vec::from_iter(keys.chain(categorical.iter().map(|it| it as &dyn Keys)));
    let found = descend(pool, &keys).await?;
    let (of_numbers, of_categories) = found.split_at(numeric.len());
    let mut common = Categories::spell(pool, &categorical, of_categories).await?.into_iter();
    let mut described = describe_numbers(pool, &numeric, of_numbers).await?.into_iter();

    let column = |((own, _), &[count, wide_parties]): (&(Digest, _), &[u64; 2])| {
        let (digest, count, moments) = match *own {
            Digest::Numbers { content, .. } => {
                let (summary, moments) = described.next()?;
                (Digest::Numbers { content, summary, is_wide: wide_parties > 0 }, count, moments)
            }
            _ => {
                let common = common.next()?;
                let count = common.iter().map(|(_, rows)| *rows).fold(0, u64::saturating_add);
                (digest_of(own, common)?, count, Moments::default())
            }
        };
        let statistics = Statistics { count, missing: rows.saturating_sub(count), moments };
        digest.is_valid().then_some((digest, Some(statistics)))
    };
    columns.iter().zip(counts).map(column).collect::<Option<_>>().ok_or_else(impossible_sums)
}

/// A categorical digest of the same kind as `own`. The names of codes are their decimal digits.
fn digest_of(own: &Digest, common: Counted) -> Option<Digest> {
    let mut names = common.into_iter().map(|(name, _)| name);
    if let Digest::Labels(_) = own {
        return Some(Digest::Labels(names.collect()));
    }
    let include =
        |count: u32, code: String| Some(count.max(code.parse::<u32>().ok()?.checked_add(1)?));
    names.try_fold(0, include).map(|count| Digest::Codes { count })
}

async fn describe_numbers(
    pool: Pool<'_>,
    columns: &[Numbers<'_>],
    found: &[Vec<Interval>],
) -> Result<Vec<(Summary, Moments)>> {
    let (mut cells, mut weights) = (Vec::new(), Vec::new());
    for (column, intervals) in columns.iter().zip(found) {
        let ours = column.cells(intervals, pool.min_rows);
        let has_moments = has_enough_unknown_rows(intervals, pool.min_rows);
        weights.extend(column.weights_in(&ours));
        weights.extend(has_moments.then_some(column.moments.squared_weight));
        cells.push((ours, has_moments));
    }
    let mut weights = pool.sum_magnitudes(weights).await?.into_iter();

    let (mut described, mut wanted) = (Vec::new(), Vec::new());
    for (index, (cells, has_moments)) in cells.into_iter().enumerate() {
        let in_cells = Vec::from_iter(weights.by_ref().take(cells.len()));
        let (summary, weight) = (summarise(&cells, &in_cells), in_cells.iter().sum::<f64>());
        let squared_weight = if has_moments { weights.next() } else { None };
        // Rows of unequal weights count as fewer rows: this is Kish's effective sample size.
        let is_spread = |squares: &f64| (weight * weight / squares).round() >= pool.min_rows as f64;
        if let Some(squared_weight) = squared_weight.filter(is_spread) {
            let (column, mut values) = (&columns[index], summary.values());
            let mean = summary.value_at(weight / 2.0).unwrap_or(column.inner_point(&found[index]));
            let range =
                values.next().zip(values.next_back()).map(|(low, high)| high / 2.0 - low / 2.0);
            let deviation = range.filter(|range| range.is_normal()).unwrap_or(1.0);
            let guess = Moments { weight, squared_weight, mean, mean_error: 0.0, deviation };
            wanted.push((index, (column.moments, guess)));
        }
        described.push((summary, Moments::default()));
    }
    let (indices, moments): (Vec<_>, Vec<_>) = wanted.into_iter().unzip();
    for (index, moments) in indices.into_iter().zip(pool_moments(pool, &moments).await?) {
        described[index].1 = moments;
    }
    Ok(described)
}

/// Takes this party's moments of each column, with a guess at the pool's moments that all parties share
/// and whose weights are right. Distances are measured from the guessed mean and in guessed deviations,
/// so that the sums of all columns are alike in magnitude and nothing cancels.
async fn pool_moments(pool: Pool<'_>, columns: &[(Moments, Moments)]) -> Result<Vec<Moments>> {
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
