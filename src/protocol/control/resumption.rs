//! The messages that let a rank's conversation with its coordinator continue on another connection.
//!
//! The rank begins each connection with a [`Resumption`]. After that, both ends send only
//! [`Sequenced`] messages.

use serde::{Deserialize, Serialize};

/// Says which conversation a connection carries.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Resumption {
    /// A random number, which the rank draws for each application.
    pub conversation: u64,
    /// Counts the rank's connections from 0, so that a delayed one cannot replace a newer one.
    pub serial: u64,
    /// The coordinator has already answered in this conversation, so it cannot begin afresh.
    pub is_known: bool,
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
