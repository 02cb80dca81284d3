//! Runs a function on the ranks that hold the labels. In a vertical split only rank 0 holds them, so it
//! shares the result.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Split;
use crate::error::{panic_text, printable};
use crate::{Communicator, Element, Error, ErrorKind, Result};

/// The rank that holds the labels in vertical federation.
const LABEL_RANK: usize = 0;

/// Runs `work` where the labels are, and returns its result, which may have any size.
///
/// With [`Split::Vertical`] only rank 0 runs it, and every rank gets what it returned. Otherwise
/// each rank runs it for itself, and nothing is sent.
///
/// # Errors
///
/// If `work` fails or panics, the ranks that would have got its result get `InvalidInput` with its
/// text. The group stays usable.
pub async fn apply_with_labels<T, E>(
    comm: &Communicator,
    split: Split,
    work: impl FnOnce() -> Result<T, E>,
) -> Result<T>
where
    T: Serialize + DeserializeOwned + Send + 'static,
    E: Display,
{
    let (rank, outcome) = match split {
        Split::Rows | Split::Columns => (comm.rank(), attempt(work)),
        Split::Vertical => {
            let outcome = (comm.rank() == LABEL_RANK).then(|| attempt(work));
            (LABEL_RANK, comm.broadcast_value(outcome, LABEL_RANK).await?)
        }
    };
    outcome.map_err(|cause| {
        let text = format!("the work on rank {rank}'s labels {}", printable(&cause));
        Error::blaming(ErrorKind::InvalidInput, [rank], text)
    })
}

/// Like [`apply_with_labels`], for work that fills a buffer whose length all ranks know, such as
/// one gradient a row. The buffer travels as it is, without serde.
pub async fn apply_with_labels_into<T: Element, B, E>(
    comm: &Communicator,
    split: Split,
    mut buffer: B,
    work: impl FnOnce(&mut [T]) -> Result<(), E>,
) -> Result<B>
where
    B: AsMut<[T]> + Send + 'static,
    E: Display,
{
    apply_with_labels(comm, split, || work(buffer.as_mut())).await?;
    match split {
        Split::Rows | Split::Columns => Ok(buffer),
        Split::Vertical => comm.broadcast(buffer, LABEL_RANK).await,
    }
}

/// Runs `work`, and turns its error or panic into text. A panic may leave the caller's data half changed.
/// Catching it is still acceptable, because the caller gets an error and can decide what to do with the data.
fn attempt<T, E: Display>(work: impl FnOnce() -> Result<T, E>) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(|| work().map_err(|cause| format!("failed: {cause}"))))
        .unwrap_or_else(|panic| Err(format!("panicked: {}", panic_text(&*panic))))
}
