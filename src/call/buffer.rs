//! A caller's memory as plain bytes, so that one engine serves every element type and handle.
#![allow(unsafe_code)]

use std::any::Any;
use std::marker::PhantomData;
use std::ptr::NonNull;

#[cfg(doc)]
use super::Backend;
use super::Buffers;
use crate::error::Result;
use crate::reduce::Element;

/// Bytes that a call reads or writes: a container that it owns, or slices on [`Loan`].
pub(crate) struct Buffer {
    len: usize,
    memory: Memory,
}

enum Memory {
    /// A container that the buffer owns, whose bytes start at `start`.
    Owned { start: NonNull<u8>, owner: Owner, allocate: Option<Allocate>, writable: bool },
    /// One borrowed slice.
    Lent { start: NonNull<u8>, writable: bool },
    /// Borrowed slices that count as one buffer, each with the offset at which it ends.
    LentPieces { pieces: Vec<(NonNull<[u8]>, usize)>, writable: bool },
}

/// Makes a zeroed `Vec` of this many bytes, of the element type that the caller expects.
type Allocate = fn(usize) -> Option<Buffer>;

/// A box kept as a pointer, since moving a `Box` would invalidate pointers into it.
struct Owner(NonNull<dyn Any + Send>);

// SAFETY: the pointers stand for a `Box` of a `Send` value or for slices of plain numbers, all of
// which may move between threads.
unsafe impl Send for Buffer {}

impl Owner {
    fn into_box(self) -> Box<dyn Any + Send> {
        let owner = std::mem::ManuallyDrop::new(self);
        // SAFETY: the pointer came from a leaked box, and `drop` will not free it again.
        unsafe { Box::from_raw(owner.0.as_ptr()) }
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        // SAFETY: the pointer came from a leaked box, and `into_box` has not taken it.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

impl Default for Buffer {
    fn default() -> Self {
        Self { len: 0, memory: Memory::Lent { start: NonNull::dangling(), writable: true } }
    }
}

impl Buffer {
    /// Takes a caller's container, to be handed back by [`into_inner`](Self::into_inner).
    pub fn owned<T: Element, B: AsMut<[T]> + Send + 'static>(container: B) -> Self {
        Self::owning(container, None)
    }

    /// A `Vec<T>` that [`resize`](Self::resize) may replace.
    pub fn resizable<T: Element>(values: Vec<T>) -> Self {
        let allocate: Allocate =
            |bytes| bytemuck::try_zeroed_vec::<T>(bytes / size_of::<T>()).ok().map(Self::resizable);
        Self::owning(values, Some(allocate))
    }

    fn owning<T: Element, B: AsMut<[T]> + Send + 'static>(
        container: B,
        allocate: Option<Allocate>,
    ) -> Self {
        let mut container = NonNull::from(Box::leak(Box::new(container)));
        let owner = Owner(container);
        // SAFETY: the box is live, and nothing else touches it until `owner` is taken or dropped.
        // `as_mut` is asked only once, so the slice stays borrowed for all that time.
        let values: &mut [T] = unsafe { container.as_mut() }.as_mut();
        let len = size_of_val(values);
        let start = NonNull::from(values).cast();
        Self { len, memory: Memory::Owned { start, owner, allocate, writable: true } }
    }

    /// As [`owned`](Self::owned), for an input that others may be reading too.
    pub fn read_only<T: Element, B: AsRef<[T]> + Send + 'static>(container: B) -> Self {
        let container = NonNull::from(Box::leak(Box::new(container)));
        let owner = Owner(container);
        // SAFETY: as in `owning`.
        let values: &[T] = unsafe { container.as_ref() }.as_ref();
        let (len, start) = (size_of_val(values), NonNull::from(values).cast());
        Self { len, memory: Memory::Owned { start, owner, allocate: None, writable: false } }
    }

    #[inline]
    fn lent(mut pieces: impl ExactSizeIterator<Item = NonNull<[u8]>>, writable: bool) -> Self {
        if pieces.len() <= 1 {
            let whole = |it: NonNull<[u8]>| Self {
                len: it.len(),
                memory: Memory::Lent { start: it.cast(), writable },
            };
            return pieces.next().map_or_else(Self::default, whole);
        }
        let mut len = 0;
        let with_end = |piece: NonNull<[u8]>| {
            len += piece.len();
            (piece, len)
        };
        let memory = Memory::LentPieces { pieces: pieces.map(with_end).collect(), writable };
        Self { len, memory }
    }

    /// The container that this buffer was made from.
    pub fn into_inner<B: 'static>(self) -> B {
        let Memory::Owned { owner, .. } = self.memory else {
            unreachable!("handles unwrap only the buffers that they gave away");
        };
        *owner.into_box().downcast().expect("handles ask for the type that they put in")
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn is_resizable(&self) -> bool {
        matches!(self.memory, Memory::Owned { allocate: Some(_), .. })
    }

    #[inline]
    pub fn is_writable(&self) -> bool {
        let (Memory::Owned { writable, .. }
        | Memory::Lent { writable, .. }
        | Memory::LentPieces { writable, .. }) = self.memory;
        writable
    }

    /// All the bytes, if they are in one piece.
    #[inline]
    pub fn whole(&self) -> Option<&[u8]> {
        Some(self.piece(0, self.len)).filter(|piece| piece.len() == self.len)
    }

    #[inline]
    pub fn whole_mut(&mut self) -> Option<&mut [u8]> {
        let len = self.len;
        Some(self.piece_mut(0, len)).filter(|piece| piece.len() == len)
    }

    /// Makes room for a result of `len` bytes. A resizable buffer is replaced if its length differs,
    /// and then loses its contents. The caller's own memory cannot grow, so it must be long enough
    /// already.
    pub fn resize(&mut self, len: usize) -> Result<(), String> {
        match self.memory {
            _ if len == self.len => {}
            Memory::Owned { allocate: Some(allocate), .. } => {
                *self = allocate(len).ok_or_else(|| format!("cannot allocate {len} bytes"))?;
            }
            _ if len < self.len => {}
            _ => {
                return Err(format!("the result has {len} bytes but its buffer only {}", self.len));
            }
        }
        if self.len < len { Err(format!("{len} bytes are not whole elements")) } else { Ok(()) }
    }

    /// Returns the `len` bytes from offset `start`, or fewer bytes if a lent slice ends sooner.
    #[inline]
    pub fn piece(&self, start: usize, len: usize) -> &[u8] {
        // SAFETY: the piece lies in live memory, which only `&mut self` can change.
        unsafe { self.locate(start, len).as_ref() }
    }

    /// As [`piece`](Self::piece), for writing.
    #[inline]
    pub fn piece_mut(&mut self, start: usize, len: usize) -> &mut [u8] {
        assert!(self.is_writable(), "no call writes to its input");
        // SAFETY: the piece lies in live memory that this buffer alone may use, and every bit
        // pattern is a valid element.
        unsafe { self.locate(start, len).as_mut() }
    }

    /// The pieces that make up the bytes in `range`, in order.
    #[cfg(feature = "federated")]
    pub fn pieces(&self, mut range: std::ops::Range<usize>) -> impl Iterator<Item = &[u8]> {
        std::iter::from_fn(move || {
            let piece = (!range.is_empty()).then(|| self.piece(range.start, range.len()))?;
            range.start += piece.len();
            Some(piece)
        })
    }

    /// The bytes in `range`. They are copied only if they lie in several pieces.
    #[cfg(feature = "federated")]
    pub fn joined(&self, range: std::ops::Range<usize>) -> std::borrow::Cow<'_, [u8]> {
        match Vec::from_iter(self.pieces(range))[..] {
            [only] => only.into(),
            ref pieces => pieces.concat().into(),
        }
    }

    #[cfg(feature = "federated")]
    pub fn write_at(&mut self, mut start: usize, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let piece = self.piece_mut(start, bytes.len());
            let (now, later) = bytes.split_at(piece.len());
            piece.copy_from_slice(now);
            (start, bytes) = (start + now.len(), later);
        }
    }

    /// Calls `change` with each piece of the first `len` bytes, and its offset.
    pub fn change_pieces(&mut self, len: usize, mut change: impl FnMut(&mut [u8], usize)) {
        let mut done = 0;
        while done < len {
            let piece = self.piece_mut(done, len - done);
            change(piece, done);
            done += piece.len();
        }
    }

    #[inline]
    fn locate(&self, offset: usize, len: usize) -> NonNull<[u8]> {
        assert!(offset <= self.len && len <= self.len - offset, "steps stay within their buffer");
        let (start, offset, len) = match &self.memory {
            Memory::Owned { start, .. } | Memory::Lent { start, .. } => (*start, offset, len),
            Memory::LentPieces { .. } if len == 0 => (NonNull::dangling(), 0, 0),
            Memory::LentPieces { pieces, .. } => {
                let (piece, end) = pieces[pieces.partition_point(|&(_, end)| end <= offset)];
                (piece.cast(), piece.len() - (end - offset), len.min(end - offset))
            }
        };
        // SAFETY: `offset` is within the allocation at `start`, by the assertion above.
        NonNull::slice_from_raw_parts(unsafe { start.add(offset) }, len)
    }
}

/// Slices borrowed for one blocking call.
///
/// A [`Buffer`] has no lifetime, since the engine outlives any borrow. This type holds the borrow
/// instead. Its buffers are in use only inside [`run`](Self::run), and [`Backend::run`] releases them
/// before it returns. Only a loan that never ends gives its buffers away.
#[derive(Default)]
pub(crate) struct Loan<'a> {
    input: Buffer,
    output: Buffer,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> Loan<'a> {
    #[inline]
    pub fn input<T: Element>(self, values: &'a [T]) -> Self {
        let memory = Memory::Lent { start: NonNull::from(values).cast(), writable: false };
        Self { input: Buffer { len: size_of_val(values), memory }, ..self }
    }

    #[inline]
    pub fn output<T: Element>(self, values: &'a mut [T]) -> Self {
        let len = size_of_val(values);
        let memory = Memory::Lent { start: NonNull::from(values).cast(), writable: true };
        Self { output: Buffer { len, memory }, ..self }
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
        let pieces = slices.map(|values| NonNull::from(bytemuck::cast_slice(values)));
        Self { input: Buffer::lent(pieces, false), ..self }
    }

    #[inline]
    pub fn outputs<T: Element>(self, slices: impl ExactSizeIterator<Item = &'a mut [T]>) -> Self {
        let pieces = slices.map(|values| NonNull::from(bytemuck::cast_slice_mut(values)));
        Self { output: Buffer::lent(pieces, true), ..self }
    }

    /// Gives the input and the output to `run`, which must pass them on to a call like [`Backend::run`],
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
            if !matches!(buffer.memory, Memory::Owned { .. }) {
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
