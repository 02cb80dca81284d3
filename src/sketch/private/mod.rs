//! The sketch of a federated group. No summary leaves a party. The parties only add up numbers in masked
//! sums, and every value in the result stands for at least `min_rows` rows.
//!
//! The parties sum their counts of rows, and then find where the rows of all columns lie, in one
//! [`descent`]. Last come the names of the common [`categories`], the weights between the edges that were
//! found for [`numbers`], and the [`moments`](mod@moments).

mod categories;
mod descent;
mod moments;
mod numbers;
mod pool;

pub(crate) use self::categories::Categories;
use self::categories::Counted;
use self::descent::{Interval, Keys, descend};
use self::moments::{Known, moments};
use self::numbers::{Numbers, summarise};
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
    let cells = columns.iter().zip(found).map(|(column, found)| column.cells(found, pool.min_rows));
    let cells = Vec::from_iter(cells);
    let weights = columns.iter().zip(&cells).flat_map(|(column, cells)| column.weights_in(cells));
    let mut weights = pool.sum_magnitudes(weights.collect()).await?.into_iter();
    let mut known = Vec::new();
    for ((ours, intervals), cells) in columns.iter().zip(found).zip(cells) {
        let weights = Vec::from_iter(weights.by_ref().take(cells.len()));
        let (summary, weight) = (summarise(&cells, &weights), weights.iter().sum());
        known.push(Known { ours, intervals, summary, weight });
    }
    let moments = moments(pool, &known).await?;
    Ok(known.into_iter().map(|column| column.summary).zip(moments).collect())
}
