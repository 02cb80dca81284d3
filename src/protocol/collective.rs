//! The collectives, each described once.
//!
//! The handles, the engine, the hub's client and the bindings read a collective's [`Description`] to
//! learn which arguments it takes and which buffers it uses. Only the code that carries a collective
//! out matches on its [`Kind`].
#![allow(missing_docs, reason = "each kind is the handles' method of that name")]

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, IntoStaticStr, VariantArray};

/// Which collective a call is. It displays as the method that makes such a call.
///
/// The wire carries a kind's position in this list, so a new kind goes at the end.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    Display,
    EnumString,
    IntoStaticStr,
    VariantArray,
)]
#[strum(serialize_all = "snake_case")]
pub enum Kind {
    AllReduce,
    Reduce,
    ReduceScatter,
    Broadcast,
    AllGather,
    AllGatherV,
    Gather,
    Scatter,
    AllToAll,
    AllToAllV,
    Barrier,
    BroadcastValue,
    AllGatherValue,
    AllReduceValue,
    Split,
    Duplicate,
    Newcomers,
    Admit,
    Scan,
    ExclusiveScan,
    GatherV,
    ScatterV,
    GatherValue,
    ScatterValue,
}

impl Kind {
    #[inline(always)]
    pub const fn describe(self) -> Description {
        use {Cut::*, Data::*, Flow::*, Operator::*, Shape::*};
        let (flow, data, shape, operator) = match self {
            Self::AllReduce => (AmongAll, EqualArrays, InPlace, OverAll),
            Self::Reduce => (ToRoot, EqualArrays, InPlace, OverAll),
            Self::ReduceScatter => (AmongAll, EqualArrays, Scatter(Evenly), OverAll),
            Self::Scan => (AmongAll, EqualArrays, InPlace, UpToOwnRank),
            Self::ExclusiveScan => (AmongAll, EqualArrays, InPlace, BelowOwnRank),
            Self::Broadcast => (FromRoot, EqualArrays, InPlace, Unused),
            Self::AllGather => (AmongAll, EqualArrays, Gather, Unused),
            Self::AllGatherV => (AmongAll, UnequalArrays, Gather, Unused),
            Self::Gather => (ToRoot, EqualArrays, Gather, Unused),
            Self::GatherV => (ToRoot, UnequalArrays, Gather, Unused),
            Self::Scatter => (FromRoot, UnequalArrays, Scatter(Evenly), Unused),
            Self::ScatterV => (FromRoot, UnequalArrays, Scatter(ByCounts), Unused),
            Self::AllToAll => (AmongAll, EqualArrays, Exchange(Evenly), Unused),
            Self::AllToAllV => (AmongAll, UnequalArrays, Exchange(ByCounts), Unused),
            Self::BroadcastValue => (FromRoot, Values, InPlace, Unused),
            Self::AllGatherValue => (AmongAll, Values, Gather, Unused),
            Self::GatherValue => (ToRoot, Values, Gather, Unused),
            Self::ScatterValue => (FromRoot, Values, Scatter(ByCounts), Unused),
            Self::AllReduceValue => (AmongAll, Values, InPlace, Unused),
            Self::Barrier | Self::Admit => (AmongAll, Internal, InPlace, Unused),
            Self::Newcomers => (AmongAll, Internal, InPlace, OverAll),
            Self::Split | Self::Duplicate => (AmongAll, Internal, Gather, Unused),
        };
        Description { flow, data, shape, operator }
    }

    /// Whether the call has a root. A call without a root synchronises: no rank finishes it before
    /// every rank has begun it.
    #[inline]
    pub fn is_rooted(self) -> bool {
        self.describe().flow != Flow::AmongAll
    }
}

/// What a collective takes, reads and writes.
#[derive(Clone, Copy)]
pub struct Description {
    pub flow: Flow,
    pub data: Data,
    pub shape: Shape,
    pub operator: Operator,
}

impl Description {
    /// Whether a rank's own data takes part in the call.
    #[inline]
    pub fn reads(self, is_root: bool) -> bool {
        is_root || self.flow != Flow::FromRoot
    }

    /// Whether the call writes to a rank's output.
    #[inline]
    pub fn writes(self, is_root: bool) -> bool {
        match self.flow {
            Flow::AmongAll => true,
            Flow::ToRoot => is_root,
            Flow::FromRoot => !is_root || self.shape != Shape::InPlace,
        }
    }

    /// How a rank's input is cut into a part for each rank, if it is cut.
    #[inline]
    pub fn cut(self, is_root: bool) -> Option<Cut> {
        match self.shape {
            Shape::Scatter(cut) | Shape::Exchange(cut) => self.reads(is_root).then_some(cut),
            Shape::InPlace | Shape::Gather => None,
        }
    }
}

/// Whether a collective has a root, and which way the data moves.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Flow {
    AmongAll,
    FromRoot,
    ToRoot,
}

/// What the ranks pass to a collective.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Data {
    /// Arrays whose length is the same on every rank, and is part of the signature.
    EqualArrays,
    /// Arrays of any lengths, which the ranks tell each other during the call.
    UnequalArrays,
    /// Encoded serde values of any lengths. The signature has the fingerprint of their type.
    Values,
    /// The caller passes no data. The library may pass a few numbers, and the same count on every rank.
    Internal,
}

/// How a collective's output is made from the ranks' data.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    /// The output holds the rank's data before the call, and its result after. A binding may instead give
    /// the data in an input of the same length.
    InPlace,
    /// The output is every rank's input, joined in rank order.
    Gather,
    /// The output is this rank's part of one array, which is the root's input or the reduced inputs.
    Scatter(Cut),
    /// The output is this rank's part of every rank's input, joined in rank order.
    Exchange(Cut),
}

/// How an input is cut into a part for each rank.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cut {
    Evenly,
    /// The caller gives the length of each part.
    ByCounts,
}

/// Whether a collective takes an [`Op`](crate::Op), and over which ranks' data it applies it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Operator {
    Unused,
    OverAll,
    UpToOwnRank,
    /// Rank 0 has no ranks below it, so it gets the operator's identity.
    BelowOwnRank,
}
