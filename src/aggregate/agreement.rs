//! Turns the ranks' gathered outcomes into an error that is the same on every rank, without failing the
//! group.

use crate::error::{name_ranks, printable};
use crate::vote::Vote;
use crate::{Error, ErrorKind, Result};

/// Returns every rank's value. If any ranks had a fault, the error blames all of them and quotes the
/// fault of the lowest rank.
pub(crate) fn gather_outcomes<T>(outcomes: Vec<Result<T, String>>) -> Result<Vec<T>> {
    let faulty: Vec<usize> = (0..outcomes.len()).filter(|&rank| outcomes[rank].is_err()).collect();
    outcomes.into_iter().collect::<Result<_, String>>().map_err(|cause| {
        let text = format!("on rank {}, {}", faulty[0], printable(&cause));
        Error::blaming(ErrorKind::InvalidInput, faulty, text)
    })
}

/// Fails unless all ranks' `values` are equal. A [`Vote`] chooses the ranks to blame.
/// `describe(odd, usual)` says how the value of rank `odd` differs from the value of rank `usual`.
pub(crate) fn check_equal<T: PartialEq>(
    values: &[T],
    describe: impl FnOnce(usize, usize) -> String,
) -> Result<()> {
    let vote = Vote::count(values.iter().enumerate());
    let usual = vote.0.first().map_or(0, |(_, ranks)| ranks[0]);
    let odd: Vec<usize> = (0..values.len()).filter(|&rank| values[rank] != values[usual]).collect();
    let Some(&first) = odd.first() else { return Ok(()) };

    let mut text = format!("unlike rank {usual}, rank {first} has {}", describe(first, usual));
    if odd.len() > 1 {
        text += &format!(" (also unlike it: {})", name_ranks(&odd[1..]));
    }
    Err(Error::blaming(ErrorKind::Mismatch, vote.culprits(), printable(&text)))
}
