//! Turns the ranks' gathered outcomes into an error on every rank, without failing the group.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{name_ranks, printable};
use crate::vote::Vote;
use crate::{Communicator, Error, ErrorKind, Result};

/// Returns every rank's value. If any ranks had a fault, the error blames all of them and quotes the
/// fault of the lowest rank.
pub(crate) fn gather_outcomes<T>(outcomes: Vec<Result<T, String>>) -> Result<Vec<T>> {
    let faulty: Vec<usize> = (0..outcomes.len()).filter(|&rank| outcomes[rank].is_err()).collect();
    outcomes.into_iter().collect::<Result<_, String>>().map_err(|cause| {
        let text = format!("on rank {}, {}", faulty[0], printable(&cause));
        Error::blaming(ErrorKind::InvalidInput, faulty, text)
    })
}

/// As [`gather_outcomes`], for a federated party whose fault may quote its rows. That party's error has
/// the fault, and the other parties' errors have only the `public_cause`.
pub(crate) async fn exchange_privately<T>(
    comm: &Communicator,
    outcome: Result<T, String>,
    public_cause: &str,
) -> Result<Vec<T>>
where
    T: Serialize + DeserializeOwned + Send + 'static,
{
    let own_fault = outcome.as_ref().err().cloned();
    let values = comm.all_gather_value(outcome.ok()).await?;
    let cause = format!("{public_cause}; only that party is shown the details");
    let outcomes = values.into_iter().map(|value| value.ok_or_else(|| cause.clone()));
    gather_outcomes(outcomes.collect()).map_err(|error| match own_fault {
        Some(fault) => {
            let text = format!("on rank {}, {}", comm.rank(), printable(&fault));
            Error::blaming(ErrorKind::InvalidInput, error.ranks().to_vec(), text)
        }
        None => error,
    })
}

/// The highest `federated_min_rows` that any party has, or `None` if the group is not federated.
pub(crate) async fn agree_on_min_rows(comm: &Communicator) -> Result<Option<u64>> {
    let Some(own) = comm.federated_min_rows() else { return Ok(None) };
    let all = comm.all_gather_value(own as u64).await?;
    Ok(Some(all.into_iter().fold(own as u64, u64::max)))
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
