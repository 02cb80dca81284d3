//! Sums, and computations on labels, that take into account how a table is split among the ranks.
//!
//! With these functions, one training loop serves every [`Split`]. All ranks must make the same calls
//! with the same split. Unlike a communicator's methods, these functions do nothing until they are
//! awaited, and must then be run to their end.
//!
//! ```
//! use allhands::aggregate::{self, Split};
//! use allhands::{Communicator, Config};
//!
//! # futures::executor::block_on(async {
//! let comm = Communicator::join(Config::from_env()?).await?;
//! let (split, labels) = (Split::Rows, vec![1.0, 0.0, 1.0, 1.0]);
//!
//! let count = || Ok::<_, String>((labels.iter().sum::<f64>(), labels.len() as f64));
//! let (positives, rows) = aggregate::apply_with_labels(&comm, split, count).await?;
//! assert_eq!(aggregate::ratio(&comm, split, positives, rows).await?, 0.75);
//! # Ok::<(), allhands::Error>(()) }).unwrap();
//! ```

#[cfg(feature = "sketch")]
pub(crate) mod agreement;
mod labels;

use serde::{Deserialize, Serialize};

pub use self::labels::{apply_with_labels, apply_with_labels_into};
use crate::{Communicator, Element, Op, Result};

/// How a table is divided among the ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Split {
    /// Each rank has some of the rows, with all their columns and labels.
    #[default]
    Rows,
    /// Each rank has some of the columns of all rows, and all labels.
    Columns,
    /// Like `Columns`, but only rank 0 has the labels: vertical federation.
    Vertical,
}

/// Takes the maximum over this rank's rows, and returns the maximum over all rows.
///
/// A maximum cannot be masked, so a federated party's `value` is shown to the other parties.
pub async fn max<T: Element>(comm: &Communicator, split: Split, value: T) -> Result<T> {
    let [largest] = over_rows(comm, split, [value], Op::Max).await?;
    Ok(largest)
}

/// Takes sums over this rank's rows, and returns the sums over all rows.
pub async fn sum<T: Element, B>(comm: &Communicator, split: Split, sums: B) -> Result<B>
where
    B: AsMut<[T]> + Send + 'static,
{
    over_rows(comm, split, sums, Op::Sum).await
}

/// The ratio of two sums over all rows, or NaN if the divisor's sum is 0 or less.
pub async fn ratio(comm: &Communicator, split: Split, dividend: f64, divisor: f64) -> Result<f64> {
    let [dividend, divisor] = if comm.federated_min_rows().is_some() {
        // A masked sum rounds a value that is tiny beside its neighbour, as the divisor may be.
        [sum(comm, split, [dividend]).await?[0], sum(comm, split, [divisor]).await?[0]]
    } else {
        sum(comm, split, [dividend, divisor]).await?
    };
    Ok(if divisor > 0.0 { dividend / divisor } else { f64::NAN })
}

async fn over_rows<T: Element, B>(comm: &Communicator, split: Split, local: B, op: Op) -> Result<B>
where
    B: AsMut<[T]> + Send + 'static,
{
    match split {
        Split::Rows => comm.all_reduce(local, op).await,
        Split::Columns | Split::Vertical => Ok(local),
    }
}
