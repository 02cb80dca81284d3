//! The heartbeats that an allhands party and the hub send each other.
//!
//! HTTP/2 pings are not enough, because a ping needs both directions of the connection. On a slow tunnel,
//! either the ping or its answer may wait for long behind a large message. A heartbeat needs no answer,
//! so it gets through in whichever direction is free.

use std::time::Duration;

use futures::{Stream, stream};
use tonic::{Status, Streaming};

use crate::protocol::grpc::membership::Beat;

/// The number of heartbeats that each end sends within one liveness timeout. The hub pings a quiet
/// connection at the same rate.
pub(super) const BEATS_PER_LIVENESS_TIMEOUT: u32 = 8;

pub(super) fn period(liveness_timeout: Duration) -> Duration {
    (liveness_timeout / BEATS_PER_LIVENESS_TIMEOUT).max(Duration::from_millis(1))
}

pub(super) fn beats(liveness_timeout: Duration) -> impl Stream<Item = Beat> {
    let period = period(liveness_timeout);
    stream::unfold((), move |()| async move {
        tokio::time::sleep(period).await;
        Some((Beat {}, ()))
    })
}

/// Discards the other end's heartbeats until they stop. The socket has already counted them as
/// signs of life.
pub(super) async fn drain(mut beats: Streaming<Beat>) -> Result<(), Status> {
    while beats.message().await?.is_some() {}
    Ok(())
}
