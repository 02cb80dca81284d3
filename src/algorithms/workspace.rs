//! The memory that a machine's spans refer to.

use bytemuck::{cast_slice, cast_slice_mut};

use super::step::{Area, Local, Span};
use crate::call::{Buffer, Buffers, OwnFault, Received};
use crate::protocol::collective::{Kind, Shape};
use crate::reduce;

#[derive(Default)]
pub(crate) struct Workspace {
    pub buffers: Box<Buffers>,
    pub scratch: Option<Box<Buffer>>,
    /// The byte counts that the ranks exchange before their parts, if the parts may differ in length.
    /// In a gather or an all-to-all, the last entries end up as the bytes that came from each rank.
    pub sizes: Vec<u64>,
    /// The length that the algorithm has given the result. The caller's own output may be longer.
    result_bytes: usize,
    /// Whether to write the output past the caches. We do so if it is too large for them, and the call
    /// does not read it again.
    pub bypasses_cache: bool,
}

impl Workspace {
    pub fn new(buffers: Box<Buffers>) -> Self {
        Self { buffers, scratch: None, sizes: Vec::new(), result_bytes: 0, bypasses_cache: false }
    }

    /// Hands back the buffers of a finished call among `size` ranks, with the lengths that it has learnt.
    #[inline]
    pub fn finish(mut self, kind: Kind, size: usize) -> Box<Buffers> {
        if !self.sizes.is_empty() {
            self.buffers.received = match kind.describe().shape {
                Shape::InPlace => Received::AsAgreed,
                Shape::Scatter(_) => Received::Parts(vec![self.result_bytes as u64]),
                Shape::Gather | Shape::Exchange(_) => {
                    Received::Parts(self.sizes.split_off(self.sizes.len() - size))
                }
            };
        }
        self.buffers
    }

    /// The start of `span`: all of it, unless the caller's buffer is in several slices.
    #[inline(always)]
    pub fn piece(&self, Span { area, start, len }: Span) -> &[u8] {
        match area {
            Area::Input => self.buffers.input.piece(start, len),
            Area::Output => self.buffers.output.piece(start, len),
            Area::Scratch => self.scratch.as_ref().map_or(&[], |area| area.piece(start, len)),
            Area::Sizes => &cast_slice(&self.sizes)[start..start + len],
        }
    }

    /// As [`piece`](Self::piece), for writing.
    #[inline(always)]
    pub fn piece_mut(&mut self, Span { area, start, len }: Span) -> &mut [u8] {
        match area {
            Area::Sizes => &mut cast_slice_mut(&mut self.sizes)[start..start + len],
            _ => self.buffer(area).piece_mut(start, len),
        }
    }

    /// Does a local step, and returns how many bytes it moved.
    #[inline]
    pub fn perform(&mut self, local: Local) -> Result<usize, OwnFault> {
        match local {
            Local::Copy { from, to } => {
                let mut target = std::mem::take(self.buffer(to.area));
                let mut done = 0;
                while done < to.len {
                    let source = self.piece(from.from(done));
                    let piece = target.piece_mut(to.start + done, source.len());
                    match self.bypasses_cache {
                        true => reduce::copy_past_cache(piece, &source[..piece.len()]),
                        false => reduce::copy(piece, &source[..piece.len()]),
                    }
                    done += piece.len();
                }
                *self.buffer(to.area) = target;
                Ok(to.len)
            }
            Local::Resize { area, len } => {
                if area == Area::Output {
                    self.result_bytes = len;
                }
                self.buffer(area).resize(len).map(|()| 0).map_err(OwnFault::invalid)
            }
            Local::Encode { from, to, compression } => {
                let Buffers { input, output, .. } = &mut *self.buffers;
                let scratch = self.scratch.as_mut().expect("it is resized first");
                let residual = cast_slice_mut(input.piece_mut(from.start, from.len));
                let values = cast_slice(output.piece(from.start, from.len));
                compression.encode(values, residual, scratch.piece_mut(to.start, to.len));
                Ok(from.len)
            }
            Local::Decode { from, to, compression, adds } => {
                let scratch = self.scratch.as_ref().expect("it is resized first");
                let values = cast_slice_mut(self.buffers.output.piece_mut(to.start, to.len));
                compression.decode(scratch.piece(from.start, from.len), values, adds);
                Ok(to.len)
            }
            Local::Combine { operands, len, element, op } => {
                let (first, others) = self.piece_mut(operands).split_at_mut(len);
                reduce::combine(element, op, first, others);
                Ok(operands.len)
            }
            Local::Merge => {
                let Buffers { output, merge, .. } = &mut *self.buffers;
                let merge = merge.as_mut().expect("only calls with a merge function merge");
                let theirs = self.scratch.take().unwrap_or_default();
                let merged =
                    merge.apply(output.piece(0, output.len()), theirs.piece(0, theirs.len()))?;
                self.sizes[0] = merged.len() as u64;
                *output = Buffer::resizable(merged);
                Ok(output.len())
            }
        }
    }

    #[inline(always)]
    fn buffer(&mut self, area: Area) -> &mut Buffer {
        match area {
            Area::Output => &mut self.buffers.output,
            Area::Scratch => {
                self.scratch.get_or_insert_with(|| Box::new(Buffer::resizable::<u8>(Vec::new())))
            }
            Area::Input | Area::Sizes => unreachable!("steps write only to output and scratch"),
        }
    }
}
