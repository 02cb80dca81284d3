//! What ranks must agree on for their calls to be the same call.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::collective::{Data, Kind};
use crate::compress::Compression;
use crate::reduce::{ElementType, Op};

/// The arguments of a collective that must be equal on all ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Signature {
    pub kind: Kind,
    pub element: ElementType,
    pub op: Option<Op>,
    pub compression: Option<Compression>,
    /// 0 for a call without a root.
    pub root: u32,
    /// The number of elements that each rank passes, or 0 if the ranks may pass different numbers. For
    /// a serde value, it is the fingerprint of the value's type.
    pub len: u64,
}

/// A signature in two words, which fit in registers. Different signatures have different keys.
pub(crate) type Key = (u64, u64);

impl Signature {
    pub fn new(kind: Kind, element: ElementType, len: u64) -> Self {
        Self { kind, element, op: None, compression: None, root: 0, len }
    }

    /// Everything but the length, in one word.
    #[inline]
    pub fn shape(&self) -> u64 {
        let op = self.op.map_or(0, |op| op as u64 + 1);
        let compression = self.compression.map_or(0, |it| it as u64 + 1);
        let (element, root) = (self.element as u64, u64::from(self.root));
        self.kind as u64 | element << 8 | op << 16 | compression << 24 | root << 32
    }

    #[inline]
    pub fn key(&self) -> Key {
        (self.shape(), self.len)
    }

    /// Adds this signature to `hash`, the running hash of a group's calls, and returns the new hash.
    #[inline]
    pub fn extend(&self, hash: u64) -> u64 {
        mix(mix(hash, self.shape()), self.len)
    }
}

/// Folds `word` into `hash` with the SplitMix64 finaliser. It is one-to-one in each argument, so
/// two histories that differ in one word never collide.
#[inline]
pub(crate) fn mix(hash: u64, word: u64) -> u64 {
    let mut x = (hash ^ word).wrapping_add(0x9e37_79b9_7f4a_7c15);
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

pub(crate) fn hash<'a>(bytes: impl IntoIterator<Item = &'a u8>) -> u64 {
    bytes.into_iter().fold(0, |hash, &byte| mix(hash, byte.into()))
}

/// As in `reduce(1024 x f32, Sum, root 0)`.
impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}(", self.kind)?;
        match self.kind.describe().data {
            Data::Internal => return f.write_str(")"),
            Data::EqualArrays => write!(f, "{} x {}", self.len, self.element)?,
            Data::UnequalArrays => write!(f, "{}", self.element)?,
            Data::Values => write!(f, "type {:x}", self.len)?,
        }
        if let Some(op) = self.op {
            write!(f, ", {op:?}")?;
        }
        if let Some(compression) = self.compression {
            write!(f, ", as {compression}")?;
        }
        if self.kind.is_rooted() {
            write!(f, ", root {}", self.root)?;
        }
        f.write_str(")")
    }
}
