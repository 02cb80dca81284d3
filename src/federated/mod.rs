//! Federated mode: parties that cannot reach each other each dial one gRPC server, the [`Hub`].
//!
//! A party is an ordinary communicator, joined with the `federated_*` settings of
//! [`Config`](crate::Config), or one of XGBoost's own federated workers. `docs/federated.md` covers
//! certificates, what each side can see, and what differs from other groups.
//!
//! ```
//! use allhands::federated::{Hub, HubConfig};
//! use allhands::{Communicator, Config, Op};
//!
//! # futures::executor::block_on(async {
//! let hub = Hub::start(HubConfig::new(2))?;
//! let party = |rank| {
//!     let config = Config::default().federated_server_address(hub.address().to_string());
//!     Communicator::join(config.federated_world_size(2).federated_rank(rank))
//! };
//! let (bank, insurer) = (party(0).await?, party(1).await?);
//! let (ours, theirs) = (bank.all_reduce([1u32], Op::Sum), insurer.all_reduce([2u32], Op::Sum));
//! assert_eq!((ours.await?, theirs.await?), ([3], [3]));
//! # Ok::<(), allhands::Error>(())
//! # }).unwrap();
//! ```

pub(crate) mod client;
mod heartbeat;
mod hub;
mod socket;
mod tls;

use futures::FutureExt;

pub use hub::{Hub, HubConfig};

use crate::call::OwnFault;
use crate::error::{Error, ErrorKind, Result, printable};
use crate::runtime::{Spawner, Thread, Threads};

/// A certificate names its rank with a subject alternative name of type URI that is this prefix
/// and the rank, as in `urn:allhands:rank:2`. See [`HubConfig::tie_ranks`].
pub const RANK_URI_PREFIX: &str = "urn:allhands:rank:";

/// The group's error for a fault of one party, in the same words at that party and at the hub.
fn blame(rank: usize, OwnFault { kind, reason }: &OwnFault) -> Error {
    let deed = match kind {
        ErrorKind::InvalidInput => "made an invalid call",
        ErrorKind::Mismatch => "is out of step",
        _ => "aborted",
    };
    Error::blaming(*kind, [rank], printable(&format!("rank {rank} {deed}: {reason}")))
}

/// Runs `task` on a new thread, with a `LocalSet` and a reactor.
fn spawn_thread(name: &str, task: impl AsyncFnOnce() + Send + 'static) -> Result<Thread> {
    let make = Box::new(|| async { task().await }.boxed_local());
    let thread = Threads { have_sockets: true }.spawn_apart(name, true, make);
    thread.map_err(Error::no_thread)
}
