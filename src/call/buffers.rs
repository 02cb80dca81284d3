//! All the memory of one call, and what the finished call tells its caller about that memory.

use std::panic::{AssertUnwindSafe, catch_unwind};

use tracing::Span;

use super::Buffer;
use super::message::MessageStatus;
use super::own_fault::OwnFault;
use crate::error::{Result, panic_text};
use crate::protocol::collective::{Operator, Shape};
use crate::protocol::signature::Signature;
use crate::reduce::{self, Op};

/// The memory of one call. A back end hands it back with the result in it.
///
/// A collective's [`Shape`](crate::protocol::collective::Shape) says how it uses the input and the
/// output. A send has only an input, and a receive only an output. The back end gives a result its
/// length, with [`Buffer::resize`].
#[derive(Default)]
pub(crate) struct Buffers {
    /// For a compressed sum, this is the residual, and is written.
    pub input: Buffer,
    pub output: Buffer,
    /// The bytes of each rank's part of the input, if the caller has cut it by counts.
    pub part_bytes: Vec<u64>,
    pub merge: Option<Merge>,
    pub received: Received,
    /// The span in which an async call was made, if calls are traced. The call may start on another thread.
    pub caller: Option<Box<Span>>,
    /// Whether to drop the caller's containers the moment the call ends, and not to hand them back.
    pub are_released: bool,
}

/// What a finished call tells the caller about its output.
#[derive(Debug, Default, PartialEq)]
pub(crate) enum Received {
    /// The caller's own arguments say all there is to know.
    #[default]
    AsAgreed,
    /// The bytes of each part of the output. A scatter's output has one part, and the output of a
    /// gather or an all-to-all has a part from each rank.
    Parts(Vec<u64>),
    Message(MessageStatus),
}

impl Buffers {
    /// Lets go of the caller's memory, if that was asked for. A result in a new vector stays.
    #[inline]
    pub fn release(&mut self) {
        if self.are_released {
            self.input = Buffer::default();
            if !self.output.is_resizable() {
                self.output = Buffer::default();
            }
        }
    }

    /// Whether a call that usually works in place has been given its data in an input.
    #[inline]
    pub fn is_out_of_place(&self, signature: &Signature) -> bool {
        self.input.len() > 0
            && signature.kind.describe().shape == Shape::InPlace
            && signature.compression.is_none()
    }

    /// The number of elements in each part of the output, if the ranks' parts may differ.
    #[inline]
    pub fn counts<T>(&self) -> Vec<usize> {
        let Received::Parts(parts) = &self.received else { return Vec::new() };
        parts.iter().map(|&bytes| bytes as usize / size_of::<T>()).collect()
    }

    pub fn status(&self) -> MessageStatus {
        let Received::Message(status) = self.received else {
            unreachable!("a receive or a probe that succeeds leaves its status");
        };
        status
    }

    /// Applies the [`last_step`] of a reduction to the output.
    #[inline]
    pub fn finish_reduction(&mut self, signature: &Signature, rank: usize, size: usize) {
        if let Some(step) = last_step(signature, rank, size) {
            self.output.change_pieces(self.output.len(), |piece, _| step(piece));
        }
    }

    /// The bytes that a call may only read, and those that it may write, if each buffer is in one piece.
    /// An output that the call does not write, such as the root's in a broadcast, may count as the former.
    #[inline(always)]
    pub fn as_slices(&mut self) -> Option<(&[u8], &mut [u8])> {
        if self.output.is_writable() {
            self.input.whole().zip(self.output.whole_mut())
        } else {
            self.output.whole().zip(Some(&mut [][..]))
        }
    }
}

/// What a reduction must still do to a rank's output, if anything. It turns a sum into an average if that
/// was asked for, and gives the operator's identity to a rank that had no data to reduce.
#[inline]
pub(crate) fn last_step(
    signature: &Signature,
    rank: usize,
    size: usize,
) -> Option<impl Fn(&mut [u8]) + use<>> {
    let (element, op, description) =
        (signature.element, signature.op?, || signature.kind.describe());
    let is_needed = match op {
        Op::Average => description().writes(signature.root as usize == rank),
        _ => rank == 0 && description().operator == Operator::BelowOwnRank,
    };
    is_needed.then_some(move |piece: &mut [u8]| match op {
        // An empty slice need not be aligned.
        _ if piece.is_empty() => {}
        Op::Average => reduce::divide(element, piece, size),
        _ => reduce::fill_with_identity(element, op, piece),
    })
}

type MergeFn = dyn FnMut(&[u8], &[u8]) -> Result<Vec<u8>, String> + Send;

/// The caller's merge function, on encoded values.
pub(crate) struct Merge(pub Box<MergeFn>);

impl Merge {
    /// Merges the value of some lower ranks with that of the ranks just above them.
    pub fn apply(&mut self, lower: &[u8], higher: &[u8]) -> Result<Vec<u8>, OwnFault> {
        match catch_unwind(AssertUnwindSafe(|| (self.0)(lower, higher))) {
            Ok(merged) => merged.map_err(OwnFault::invalid),
            Err(panic) => Err(OwnFault::aborted(format!(
                "its merge function panicked: {}",
                panic_text(&*panic)
            ))),
        }
    }
}
