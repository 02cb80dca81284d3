//! Cuts, merges and limits the parts of a call, whether they travel sealed or in the clear.

use std::ops::Range;

use bytes::Bytes;

use crate::call::{Merge, OwnFault};
use crate::protocol::grpc::MAX_PAYLOAD_BYTES;

/// Cuts `len` items into `count` parts, and returns part `index`. The parts are as equal as possible,
/// and the longer parts come first.
pub(super) fn even_range(len: usize, index: usize, count: usize) -> Range<usize> {
    let bound = |index: usize| index * (len / count) + index.min(len % count);
    bound(index)..bound(index + 1)
}

/// Merges neighbours level by level, which is the order of the tree that other groups use. The
/// merges run on another thread, since the driver's thread must answer the hub's pings however long
/// a merge takes.
pub(super) async fn merge_all(mut values: Vec<Bytes>, mut merge: Merge) -> Result<Bytes, OwnFault> {
    let merged = tokio::task::spawn_blocking(move || {
        while values.len() > 1 {
            let level = values.chunks(2).map(|pair| match pair {
                [lower, higher] => merge.apply(lower, higher).map(Bytes::from),
                _ => Ok(pair[0].clone()),
            });
            values = level.collect::<Result<_, _>>()?;
        }
        Ok(values.swap_remove(0))
    });
    merged
        .await
        .unwrap_or_else(|error| Err(OwnFault::invalid(format!("it could not merge: {error}"))))
}

pub(super) fn check_len(len: usize) -> Result<(), OwnFault> {
    if len <= MAX_PAYLOAD_BYTES {
        return Ok(());
    }
    Err(OwnFault::invalid(format!(
        "{len} bytes exceed the {MAX_PAYLOAD_BYTES} that a message can hold"
    )))
}
