//! Federated mode: parties that cannot reach each other each dial one gRPC server, the [`Hub`].
//!
//! A party is an ordinary communicator, joined with the `federated_*` settings of
//! [`Config`](crate::Config), or one of XGBoost's own federated workers. Among allhands parties the
//! hub can read nothing, and sums are masked. `docs/federated.md` covers certificates and what differs
//! from other groups, and `docs/who-sees-what.md` says what each side can learn.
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
mod privacy;
mod socket;
mod tls;
mod unary;

pub use hub::{Hub, HubConfig};

/// A certificate names its rank with a subject alternative name of type URI that is this prefix
/// and the rank, as in `urn:allhands:rank:2`. Its holder can act only as that rank.
pub const RANK_URI_PREFIX: &str = "urn:allhands:rank:";
