//! Turning what every rank reported into the same error on all, without failing the group.

use crate::error::{name_ranks, printable};
use crate::{Error, ErrorKind, Result};

/// Every rank's value, or an error that blames all that had a fault and quotes the first.
pub(crate) fn gather_outcomes<T>(outcomes: Vec<Result<T, String>>) -> Result<Vec<T>> {
    let faulty: Vec<usize> = (0..outcomes.len()).filter(|&rank| outcomes[rank].is_err()).collect();
    outcomes.into_iter().collect::<Result<_, String>>().map_err(|cause| {
        let text = format!("on rank {}, {}", faulty[0], printable(&cause));
        Error::blaming(ErrorKind::InvalidInput, faulty, text)
    })
}

/// Fails unless all ranks' `values` are equal, blaming those outside the majority, or all if there
/// is none. `describe(odd, usual)` says what the rank `odd` has that the rank `usual` has not.
pub(crate) fn check_equal<T: PartialEq>(
    values: &[T],
    describe: impl FnOnce(usize, usize) -> String,
) -> Result<()> {
    let ranks = 0..values.len();
    let has_majority = |&rank: &usize| {
        2 * values.iter().filter(|&value| *value == values[rank]).count() > values.len()
    };
    let majority = ranks.clone().find(has_majority);
    let usual = majority.unwrap_or(0);
    let odd: Vec<usize> = ranks.clone().filter(|&rank| values[rank] != values[usual]).collect();
    let Some(&first) = odd.first() else { return Ok(()) };

    let mut text = format!("unlike rank {usual}, rank {first} has {}", describe(first, usual));
    if odd.len() > 1 {
        text += &format!(" (also unlike it: {})", name_ranks(&odd[1..]));
    }
    let blamed = if majority.is_some() { odd } else { ranks.collect() };
    Err(Error::blaming(ErrorKind::Mismatch, blamed, printable(&text)))
}
