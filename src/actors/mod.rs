//! The [`Group`] actor, which makes a service's replicas a *fleet*, and the messages that it takes.
//!
//! | To | Send |
//! |---|---|
//! | Offer one of your actors to the other members | [`Register`] |
//! | Send a message to such an actor | [`Tell`], [`Ask`], [`AskAll`] |
//! | Combine numbers | [`AllReduce`], [`Reduce`], [`ReduceScatter`], [`Scan`], [`ExclusiveScan`] |
//! | Move numbers | [`Broadcast`], [`AllGather`], [`Gather`], [`Scatter`], [`AllToAll`] |
//! | Share serde values | [`BroadcastValue`], [`AllGatherValue`], [`AllReduceValue`] |
//! | Wait for all members | [`Barrier`] |
//! | Follow the fleet | [`Subscribe`], [`GetState`] |
//! | Stop | [`Leave`] |
//!
//! ```
//! use allhands::actors::{AllReduce, Group, Leave};
//! use allhands::{Config, Op};
//!
//! # futures::executor::block_on(async {
//! let group = Group::join(Config::from_env()?).await?;
//! let sums: Vec<u64> = group.send(AllReduce::new("requests", vec![1u64], Op::Sum)).await??;
//! group.send(Leave).await??;
//! # assert_eq!(sums, [1]);
//! # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
//! ```

// Each rank is an actor too, and so are each group's coordinator and the federated hub. An actor passes its
// messages to plain logic that does no I/O, and carries out what that logic returns.
pub(crate) mod coordinator;
pub(crate) mod group;
#[cfg(feature = "federated")]
pub(crate) mod hub;
pub(crate) mod rank;

pub(crate) use coordinator::Coordinator;
pub use group::actor::Group;
pub use group::messages::collectives::{
    AllGather, AllGatherValue, AllReduce, AllReduceValue, AllToAll, Barrier, Broadcast,
    BroadcastValue, ExclusiveScan, Gather, Parts, Reduce, ReduceScatter, Scan, Scatter,
};
pub use group::messages::membership::{GetState, Leave, Subscribe};
pub use group::messages::requests::{Ask, AskAll, AskAllMerged, Register, Tell};
pub use group::state::{GroupState, Member, Phase};

pub use crate::member_id::MemberId;
