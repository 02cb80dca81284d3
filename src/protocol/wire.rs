//! The version of the wire format, and the forms in which public types are sent.
//!
//! A variant's position in these enums is its number on the wire, so a new variant goes last. The public
//! types may thus change their order and their serde form without changing the wire format. `golden.txt`
//! pins the bytes.

use serde::{Deserialize, Serialize};

use super::status::{RankState, RankStatus, Status};
use crate::compress::Compression;
use crate::config::Algorithm;
use crate::error::{ErrorKind, printable};
use crate::reduce::Op;

/// Changes whenever ranks of two releases could misunderstand each other: with the bytes of any
/// message or header, and with the planner's choices, which every rank must make alike.
pub(super) const VERSION: u32 = 3;

/// Defines `$wire`, with the variants of a public enum in the wire's order.
macro_rules! wire_enum {
    ($wire:ident for $public:ident: $($variant:ident),*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        pub(crate) enum $wire { $($variant),* }

        impl From<$public> for $wire {
            fn from(public: $public) -> Self {
                match public { $($public::$variant => Self::$variant),* }
            }
        }

        impl From<$wire> for $public {
            fn from(wire: $wire) -> Self {
                match wire { $($wire::$variant => Self::$variant),* }
            }
        }
    };
}

wire_enum!(WireOp for Op: Sum, Product, Min, Max, BitAnd, BitOr, BitXor, Average);
wire_enum!(WireCompression for Compression: Bf16, Int8, Int4);
wire_enum!(WireAlgorithm for Algorithm:
    Auto, RecursiveDoubling, HalvingDoubling, Ring, TwoLevel, Tree, ScatterGather, Bruck);
wire_enum!(WireErrorKind for ErrorKind:
    Config, InvalidInput, Join, RankLost, RankLeft, LinkLost, CoordinatorLost, Aborted, Mismatch,
    Timeout, Unsupported, Cancelled);
wire_enum!(WireRankState for RankState:
    Joining, Newcomer, Computing, InCall, Closing, Failed, Recovering, Left, Lost);

/// The present call and then the last, each with its seconds.
type WireRankStatus =
    ([Option<usize>; 2], String, u32, WireRankState, u64, [Option<String>; 2], [Option<f64>; 2]);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct WireStatus(Vec<WireRankStatus>, [Option<String>; 2]);

impl From<Status> for WireStatus {
    fn from(Status { ranks, failure, cause }: Status) -> Self {
        let convert = |it: RankStatus| {
            let (numbers, seconds) =
                ([it.rank, it.asked_for], [it.waited_seconds, it.idle_seconds]);
            (
                numbers,
                it.host,
                it.process,
                it.state.into(),
                it.finished,
                [it.call, it.last_call],
                seconds,
            )
        };
        Self(ranks.into_iter().map(convert).collect(), [failure, cause])
    }
}

impl From<WireStatus> for Status {
    fn from(WireStatus(ranks, texts): WireStatus) -> Self {
        let escape = |texts: [Option<String>; 2]| texts.map(|it| it.as_deref().map(printable));
        let convert = |wire: WireRankStatus| {
            let (
                [rank, asked_for],
                host,
                process,
                state,
                finished,
                calls,
                [waited_seconds, idle_seconds],
            ) = wire;
            let (host, state, [call, last_call]) = (printable(&host), state.into(), escape(calls));
            RankStatus {
                rank,
                asked_for,
                host,
                process,
                state,
                finished,
                call,
                waited_seconds,
                last_call,
                idle_seconds,
            }
        };
        let [failure, cause] = escape(texts);
        Self { ranks: ranks.into_iter().map(convert).collect(), failure, cause }
    }
}
