//! Notices ranks whose states have drifted apart, as they do if the program saves only a part of its state.

use super::state::Snapshot;
use crate::communicator::blocking::Communicator;
use crate::error::{Error, ErrorKind, Result, printable};
use crate::vote::Vote;

/// A collective, which fails on all ranks if a tensor of floats differs between them, or if they disagree on
/// whether the step `is_last`.
pub(super) fn compare(
    comm: &Communicator,
    snapshot: &Snapshot,
    step: u64,
    is_last: bool,
) -> Result<()> {
    let ours = snapshot.summaries();
    let first = comm.broadcast_value((comm.rank() == 0).then(|| ours.clone()), 0)?;
    let unlike =
        first.iter().find(|&(name, it)| !ours.get(name).is_some_and(|ours| it.is_like(ours)));
    let (unlike, ends): (Vec<Option<String>>, Vec<bool>) =
        comm.all_gather_value((unlike.map(|it| it.0.clone()), is_last))?.into_iter().unzip();
    let (text, camps) = if ends.contains(&!is_last) {
        (format!("only some ranks have called stop() in step {step}"), ends)
    } else if let Some((rank, Some(name))) = unlike.iter().enumerate().find(|it| it.1.is_some()) {
        let text = format!(
            "the ranks' states have drifted apart by step {step}: {name:?} differs between rank 0 and \
             rank {rank}; only update and after_step may change the state, they must do so alike on all \
             ranks, and save must save all that they change"
        );
        (text, unlike.iter().map(Option::is_some).collect())
    } else {
        return Ok(());
    };
    let vote = Vote::count(camps.into_iter().enumerate());
    Err(Error::blaming(ErrorKind::Mismatch, vote.culprits(), printable(&text)))
}
