//! The memory that the two ends of a ring share, and the only code that touches it.
//!
//! Each end has a *side*. Only that end writes to its side, except that the other end clears its wishes:
//!
//! | Bytes | Holds |
//! |---|---|
//! | 64 | its receipt: how much of the other side it has consumed |
//! | 64 | how many slots of the other end's segment it has returned |
//! | 128 | its wishes: what it is asleep for |
//! | [`CELLS`] x 64 | cells, each a label and a few bytes of data |
//! | [`BULK_BYTES`] | data too long for a cell |
//!
//! After the sides come [`BUFFERS`] buffers, each written by whichever end holds it.
//!
//! A [segment](super::segment) is a region too, of which only the first side's bulk area is used.
//!
//! Every index is checked here, so nothing that a peer writes can lead outside the mapping. The ring's
//! protocol gives data bytes to one end at a time. A peer that broke the protocol could change bytes
//! while we read them, but those bytes are only ever copied or added up, and never used as an index.
#![allow(unsafe_code)]

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use memmap2::{MmapOptions, MmapRaw};

use super::stores::Way;
use crate::reduce;

pub(super) const LINE_BYTES: usize = 64;
pub(super) const CELLS: usize = 512;
pub(super) const INLINE_BYTES: usize = LINE_BYTES - size_of::<u64>();
/// The size of a ring's bulk area. The speed hardly depends on it, from 64 KiB to 4 MiB.
pub(super) const BULK_BYTES: usize = 512 * 1024;
/// The most bulk bytes in a record, so that the reader can start while the writer goes on. The speed
/// hardly depends on this size either, from 8 to 128 KiB.
pub(super) const RECORD_BYTES: usize = 32 * 1024;
/// The number of buffers that the two ends swap. Each buffer holds one record, and each end starts
/// with half of the buffers.
pub(super) const BUFFERS: usize = 16;
/// The number of slots in a segment.
pub(super) const SLOTS: usize = 8;

const RECEIPT_AT: usize = 0;
const RETURNED_AT: usize = LINE_BYTES;
// The wishes are not in the same pair of cache lines as the receipt, because processors fetch lines
// in pairs.
const WISHES_AT: usize = 2 * LINE_BYTES;
const CELLS_AT: usize = 4 * LINE_BYTES;
const BULK_AT: usize = (CELLS_AT + CELLS * LINE_BYTES).next_multiple_of(4096);
const SIDE_BYTES: usize = BULK_AT + BULK_BYTES;
const BUFFERS_AT: usize = 2 * SIDE_BYTES;
pub(in crate::transport) const REGION_BYTES: usize = BUFFERS_AT + BUFFERS * RECORD_BYTES;

/// A zeroed mapping of [`REGION_BYTES`]. Its pages cost nothing until they are used.
#[derive(Clone)]
pub(in crate::transport) struct Region(Arc<MmapRaw>);

impl Region {
    /// For two ends in this process.
    pub fn private() -> io::Result<Self> {
        Ok(Self(Arc::new(MmapOptions::new().len(REGION_BYTES).map_anon()?.into())))
    }

    /// Maps a memory file, which must be sealed so that nobody can cut it short under us.
    #[cfg(target_os = "linux")]
    pub fn shared(file: &std::fs::File) -> io::Result<Self> {
        let is_sealed = rustix::fs::fcntl_get_seals(file)?.contains(rustix::fs::SealFlags::SHRINK);
        if !is_sealed || file.metadata()?.len() != REGION_BYTES as u64 {
            return Err(io::Error::other("the shared memory has the wrong size or is not sealed"));
        }
        Ok(Self(Arc::new(MmapOptions::new().len(REGION_BYTES).map_raw(file)?)))
    }

    pub(super) fn sides(self) -> [Side; 2] {
        [Side { region: self.clone(), start: 0 }, Side { region: self, start: SIDE_BYTES }]
    }
}

#[derive(Clone)]
pub(super) struct Side {
    region: Region,
    start: usize,
}

impl Side {
    #[inline]
    pub fn receipt(&self) -> &AtomicU64 {
        self.word(RECEIPT_AT)
    }

    #[inline]
    pub fn returned(&self) -> &AtomicU64 {
        self.word(RETURNED_AT)
    }

    #[inline]
    pub fn wishes(&self) -> &AtomicU64 {
        self.word(WISHES_AT)
    }

    #[inline]
    pub fn label(&self, cell: u32) -> &AtomicU64 {
        self.word(cell_at(cell))
    }

    /// Has this core take a cell's cache line for writing, without waiting for it.
    #[inline]
    pub fn prefetch_for_write(&self, cell: u32) {
        let _line = self.pointer(self.start + cell_at(cell));
        // SAFETY: a prefetch changes no memory, and a processor that lacks this instruction ignores
        // it.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) _line, options(readonly, nostack, preserves_flags));
        }
    }

    #[inline]
    pub fn inline(&self, cell: u32, offset: usize, len: usize) -> &[u8] {
        self.bytes(self.start + inline_at(cell, offset, len), len)
    }

    #[inline]
    pub fn bulk(&self, offset: usize, len: usize) -> &[u8] {
        self.bytes(self.start + bulk_at(offset, len), len)
    }

    #[inline]
    pub fn buffer(&self, buffer: usize, offset: usize, len: usize) -> &[u8] {
        self.bytes(buffer_at(buffer, offset, len), len)
    }

    #[inline]
    pub fn write_inline(&mut self, cell: u32, offset: usize, bytes: &[u8]) {
        self.write(self.start + inline_at(cell, offset, bytes.len()), bytes, Way::Cached);
    }

    #[inline]
    pub fn write_bulk(&mut self, offset: usize, bytes: &[u8], way: Way) {
        self.write(self.start + bulk_at(offset, bytes.len()), bytes, way);
    }

    #[inline]
    pub fn write_buffer(&mut self, buffer: usize, bytes: &[u8], way: Way) {
        self.write(buffer_at(buffer, 0, bytes.len()), bytes, way);
    }

    #[inline]
    fn pointer(&self, at: usize) -> *mut u8 {
        self.region.0.as_mut_ptr().wrapping_add(at)
    }

    #[inline]
    fn word(&self, at: usize) -> &AtomicU64 {
        // SAFETY: callers pass the start of a line within the side. The mapping lives as long as
        // `self`, and these words are only ever accessed as atomics.
        unsafe { AtomicU64::from_ptr(self.pointer(self.start + at).cast()) }
    }

    #[inline]
    fn bytes(&self, at: usize, len: usize) -> &[u8] {
        // SAFETY: the range was checked to lie in the region's data bytes. Their writer published
        // them, and they are not written again until we consume them, which takes `&mut` of the link.
        unsafe { std::slice::from_raw_parts(self.pointer(at), len) }
    }

    #[inline(always)]
    fn write(&mut self, at: usize, bytes: &[u8], way: Way) {
        // SAFETY: the range was checked to lie in the region's data bytes, which the readers have given
        // up and will not look at again before we publish them.
        let target = unsafe { std::slice::from_raw_parts_mut(self.pointer(at), bytes.len()) };
        match way {
            Way::Cached => reduce::copy(target, bytes),
            Way::Streamed => reduce::copy_past_cache(target, bytes),
        }
    }
}

#[inline]
fn cell_at(cell: u32) -> usize {
    CELLS_AT + cell as usize % CELLS * LINE_BYTES
}

#[inline]
fn inline_at(cell: u32, offset: usize, len: usize) -> usize {
    assert!(offset <= INLINE_BYTES && len <= INLINE_BYTES - offset);
    cell_at(cell) + size_of::<u64>() + offset
}

#[inline]
fn bulk_at(offset: usize, len: usize) -> usize {
    assert!(offset <= BULK_BYTES && len <= BULK_BYTES - offset);
    BULK_AT + offset
}

#[inline]
fn buffer_at(buffer: usize, offset: usize, len: usize) -> usize {
    assert!(buffer < BUFFERS && offset <= RECORD_BYTES && len <= RECORD_BYTES - offset);
    BUFFERS_AT + buffer * RECORD_BYTES + offset
}
