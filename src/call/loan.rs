//! Lends a caller's slices to a back end. The soundness of a lent [`Buffer`] rests on this file.

use std::marker::PhantomData;
use std::ptr::NonNull;

use bytemuck::{cast_slice, cast_slice_mut};

use super::buffer::Buffer;
use super::buffers::Buffers;
use crate::error::Result;
use crate::reduce::Element;

/// Slices borrowed for one blocking call.
///
/// A [`Buffer`] has no lifetime, since the engine outlives any borrow. This type holds the borrow
/// instead. Its buffers are in use only inside [`run`](Self::run), and the back end lets go of them
/// before that returns. Only a loan that never ends gives its buffers away.
#[derive(Default)]
pub(crate) struct Loan<'a> {
    input: Buffer,
    output: Buffer,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> Loan<'a> {
    #[inline]
    pub fn input<T: Element>(self, values: &'a [T]) -> Self {
        Self { input: Buffer::lent_whole(NonNull::from(cast_slice(values)), false), ..self }
    }

    #[inline]
    pub fn output<T: Element>(self, values: &'a mut [T]) -> Self {
        Self { output: Buffer::lent_whole(NonNull::from(cast_slice_mut(values)), true), ..self }
    }

    /// The buffer of a call that works in place, on a rank where the call only reads it.
    pub fn unwritten_output<T: Element>(self, values: &'a [T]) -> Self {
        Self { output: Self::default().input(values).input, ..self }
    }

    /// An input that the call also writes.
    pub fn residual<T: Element>(self, values: &'a mut [T]) -> Self {
        Self { input: Self::default().output(values).output, ..self }
    }

    /// An input in several slices, as if they were joined end to end.
    #[inline]
    pub fn inputs<T: Element>(self, slices: impl ExactSizeIterator<Item = &'a [T]>) -> Self {
        let pieces = slices.map(|values| NonNull::from(cast_slice(values)));
        Self { input: Buffer::lent(pieces, false), ..self }
    }

    #[inline]
    pub fn outputs<T: Element>(self, slices: impl ExactSizeIterator<Item = &'a mut [T]>) -> Self {
        let pieces = slices.map(|values| NonNull::from(cast_slice_mut(values)));
        Self { output: Buffer::lent(pieces, true), ..self }
    }

    /// Gives the input and the output to `run`, which must pass them on to a call like [`Backend::run`](super::Backend::run),
    /// and must not keep them. The returned buffers hold no borrowed memory.
    ///
    /// Inlining this and `run` lets the compiler keep only the checks of one kind of collective.
    #[inline(always)]
    pub fn run(
        self,
        run: impl FnOnce(Buffer, Buffer) -> Result<Box<Buffers>>,
    ) -> Result<Box<Buffers>> {
        let mut buffers = run(self.input, self.output)?;
        for buffer in [&mut buffers.input, &mut buffers.output] {
            if buffer.is_lent() {
                *buffer = Buffer::default();
            }
        }
        Ok(buffers)
    }
}

impl Loan<'static> {
    /// The input and the output.
    #[inline]
    pub fn into_buffers(self) -> (Buffer, Buffer) {
        (self.input, self.output)
    }
}
