//! Notices ranks whose states have drifted apart, as they do if the program saves only a part of its state.

use super::state::Snapshot;
use crate::communicator::blocking::Communicator;
use crate::error::{Error, ErrorKind, Result, printable};

/// Ranks on unlike processors may round an update differently, so states are not compared bit by bit.
const ROUNDING: f64 = 1e-3;

/// A collective, which fails on all ranks if a tensor of floats differs in size between them.
pub(super) fn compare(comm: &Communicator, snapshot: &Snapshot, step: u64) -> Result<()> {
    let all = comm.all_gather_value(snapshot.norms())?;
    for (rank, norms) in all.iter().enumerate().skip(1) {
        for (name, &first) in &all[0] {
            let theirs = norms.get(name).copied().unwrap_or_default();
            if (first - theirs).abs() > ROUNDING * first.max(theirs) {
                let text = format!(
                    "the ranks' states have drifted apart by step {step}: the absolute values of {name:?} \
                     add up to {first} on rank 0, and to {theirs} on rank {rank}; all ranks must update \
                     alike, and save all that a step changes"
                );
                return Err(Error::blaming(ErrorKind::Mismatch, [rank], printable(&text)));
            }
        }
    }
    Ok(())
}
