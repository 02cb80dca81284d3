//! What lets a member's conversation with its coordinator continue on another connection.
//!
//! The coordinator sends [`Sequenced`] messages after its welcome, and the rank after its
//! [`Resumption`].

use serde::{Deserialize, Serialize};

/// Says which member's conversation a connection carries from here on.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Resumption {
    pub job: u64,
    pub rank: usize,
    /// Counts the rank's connections from 0, so that a delayed one cannot replace a newer one.
    pub serial: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Sequenced<T> {
    Message {
        /// Each direction counts from 0. A message that is sent again keeps its number.
        number: u64,
        /// How many messages the sender has received, which it need never be sent again.
        received: u64,
        message: T,
    },
    /// The sender has ended the conversation. A connection that closes without this may have been
    /// closed by a proxy.
    End,
    /// The coordinator does not know the conversation, since it has ended it or has been restarted.
    Unknown,
}
