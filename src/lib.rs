//! Collective communication for threads and processes: all-reduce, broadcast and their kin, fast,
//! and with every failure turned into an error that names the rank at fault.
//!
//! A *group* is some *ranks*, numbered from 0, that all make the same calls in the same order. Each
//! rank holds a [`Communicator`]:
//!
//! ```
//! use allhands::{Communicator, Config, Op};
//!
//! # futures::executor::block_on(async {
//! // Under `allhands run -n 4 -- PROGRAM` this joins the other three. Otherwise it is alone.
//! let comm = Communicator::join(Config::from_env()?).await?;
//!
//! let seed: [u64; 1] = comm.broadcast([7], 0).await?;
//! let sums: Vec<f32> = comm.all_reduce(vec![1.0; 1024], Op::Sum).await?;
//! assert_eq!((seed, sums[0]), ([7], comm.world_size() as f32));
//!
//! comm.close().await
//! # }).unwrap();
//! ```
//!
//! # Handles
//!
//! | Handle | Calls run | Buffers | For |
//! |---|---|---|---|
//! | [`Communicator::join`] | on the polling thread if small, or else on a thread of their own | owned, handed back | any async program |
//! | [`Communicator::join_local`] | on the caller's `LocalSet` | owned, handed back | no thread hop |
//! | [`blocking::Communicator::join`] | on the caller's thread | borrowed slices | lowest latency |
//!
//! A service uses the actor [`actors::Group`] in place of a handle. It recovers and admits newcomers by
//! itself, matches collectives by name, and carries messages between your own actors.
//! [`training::Training`] recovers and admits for a data-parallel training loop.
//!
//! # Promises
//!
//! 1. **No wrong answer.** Ranks that disagree on a call get an error that shows both calls. A rank
//!    that only had to send may learn of it at a later call, at the latest [`Communicator::close`].
//! 2. **No hang.** A rank that dies, freezes or leaves becomes an error on every other rank. A rank
//!    that is only busy is not dead.
//! 3. **Same bits.** A reduction gives the same bits on every rank, and on every run with the same
//!    inputs, settings, host layout and release.
//! 4. **In step.** A call whose future is dropped still runs and counts.
//!
//! ```
//! use allhands::{Communicator, ErrorKind, Op};
//!
//! # futures::executor::block_on(async {
//! let group = Communicator::in_memory(3).await?;
//! let calls = [Op::Sum, Op::Max, Op::Sum].into_iter().zip(&group);
//! let calls: Vec<_> = calls.map(|(op, comm)| comm.all_reduce([1.0f64], op)).collect();
//! for call in calls {
//!     let error = call.await.unwrap_err();
//!     assert_eq!((error.kind(), error.ranks()), (ErrorKind::Mismatch, &[1][..]));
//! }
//! # Ok::<(), allhands::Error>(()) }).unwrap();
//! ```

#[cfg(not(all(unix, target_pointer_width = "64", target_endian = "little")))]
compile_error!("allhands needs a 64-bit, little-endian Unix system");

pub mod actors;
pub mod aggregate;
mod algorithms;
#[doc(hidden)]
pub mod binding;
mod call;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod communicator;
mod compress;
mod config;
mod engine;
mod error;
#[cfg(feature = "federated")]
pub mod federated;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod member_id;
mod net;
mod protocol;
mod quantity;
mod reduce;
mod runtime;
#[cfg(feature = "sim")]
pub mod sim;
#[cfg(feature = "sketch")]
pub mod sketch;
mod succession;
#[cfg(feature = "table")]
pub mod table;
#[cfg_attr(
    not(feature = "sim"),
    allow(dead_code, reason = "only the simulator has every kind of entry")
)]
mod timeline;
mod trace;
pub mod training;
mod transport;
mod vote;

pub use actors::coordinator::Coordinator;
pub use call::{CallRecord, MessageStatus, Stats};
pub use communicator::{Communicator, Ragged, blocking};
pub use compress::{Compression, Compressor};
pub use config::{Algorithm, Config, Transport};
pub use error::{Error, ErrorKind, Result};
pub use protocol::control::Origin;
pub use protocol::event::Event;
pub use protocol::status::{RankState, RankStatus, Status};
pub use reduce::{Element, Op};

#[cfg(doctest)]
#[cfg_attr(feature = "sim", doc = include_str!("../README.md"))]
#[doc = include_str!("../docs/failures.md")]
#[doc = include_str!("../docs/training-in-rust.md")]
#[doc = include_str!("../docs/aggregate.md")]
#[cfg_attr(feature = "sim", doc = include_str!("../docs/services.md"))]
#[doc = include_str!("../docs/between-sites.md")]
#[cfg_attr(feature = "sketch", doc = include_str!("../docs/sketch.md"))]
#[cfg_attr(feature = "sim", doc = include_str!("../docs/simulation.md"))]
#[cfg_attr(feature = "sim", doc = include_str!("../docs/timeline.md"))]
#[cfg_attr(feature = "sim", doc = include_str!("../docs/exploring.md"))]
struct DocExamples;
