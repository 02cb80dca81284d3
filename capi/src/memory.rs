//! Turns a caller's pointers into values and slices.

use std::ffi::c_void;
use std::ptr::{NonNull, null_mut};
use std::slice;

use allhands::Element;
use allhands::blocking::Communicator;

use crate::error::Failure;
use crate::types::{allhands_datatype_t, with_type};

#[inline(always)]
pub fn required<T>(name: &str, pointee: Option<T>) -> Result<T, String> {
    pointee.ok_or_else(|| format!("{name} is NULL"))
}

/// Writes the result of `make` to `place`. If `place` is null, `make` is not called.
#[inline(always)]
pub unsafe fn store<T>(
    name: &str,
    place: *mut T,
    make: impl FnOnce() -> Result<T, Failure>,
) -> Result<(), Failure> {
    required(name, NonNull::new(place))?.write(make()?);
    Ok(())
}

/// Stores a pointer to a new object, which the caller must free. If `make` fails, null is stored.
pub unsafe fn create<T>(
    name: &str,
    place: *mut *mut T,
    make: impl FnOnce() -> Result<T, Failure>,
) -> Result<(), Failure> {
    store(name, place, || Ok(null_mut()))?;
    store(name, place, || Ok(Box::into_raw(Box::new(make()?))))
}

/// Aligned elements that the caller has lent for one call.
pub struct Region {
    start: NonNull<u8>,
    bytes: usize,
    pub datatype: allhands_datatype_t,
}

impl Region {
    /// # Safety
    ///
    /// Unless it is null, `start` must be valid for `count` elements until the region is dropped. If
    /// the region is used as an output, `start` must be valid for writing too. Meanwhile no other code
    /// may write to the region, or read a region that is an output.
    #[inline(always)]
    pub unsafe fn new(
        name: &str,
        start: *const c_void,
        count: usize,
        datatype: allhands_datatype_t,
    ) -> Result<Self, String> {
        let (size, dangling) =
            with_type!(datatype, T => (size_of::<T>(), NonNull::<T>::dangling().cast()));
        let bytes = count.checked_mul(size).filter(|&bytes| isize::try_from(bytes).is_ok());
        let bytes = bytes.ok_or_else(|| format!("{name} cannot have {count} elements"))?;
        let start = match NonNull::new(start.cast_mut()) {
            _ if bytes == 0 => dangling,
            Some(start) if start.addr().get().is_multiple_of(size) => start.cast(),
            Some(_) => return Err(format!("{name} is not aligned to {size} bytes")),
            None => return Err(format!("{name} is NULL")),
        };
        Ok(Self { start, bytes, datatype })
    }

    #[inline]
    pub fn overlaps(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.start.addr().get(), other.start.addr().get());
        ours.max(theirs) < ours.saturating_add(self.bytes).min(theirs.saturating_add(other.bytes))
    }

    #[inline]
    pub fn has_same_start(&self, other: &Self) -> bool {
        self.start == other.start
    }

    /// Whether the span of the inputs overlaps the span of the outputs.
    #[inline(always)]
    pub fn any_overlap(inputs: &[Self], outputs: &[Self]) -> bool {
        match (inputs, outputs) {
            ([], _) | (_, []) => false,
            ([input], [output]) => input.overlaps(output),
            _ => extent(inputs).zip(extent(outputs)).is_some_and(|(a, b)| a.overlaps(&b)),
        }
    }

    /// Joins these regions in new memory that is aligned for any datatype.
    ///
    /// # Safety
    ///
    /// The vector must be kept for as long as the region is used.
    #[cold]
    pub unsafe fn copy_of(regions: &[Self], datatype: allhands_datatype_t) -> (Vec<u64>, Self) {
        let bytes = regions.iter().map(|region| region.bytes).sum::<usize>();
        let mut copy = vec![0u64; bytes.div_ceil(size_of::<u64>())];
        let start = NonNull::new_unchecked(copy.as_mut_ptr()).cast::<u8>();
        regions.iter().fold(start, |next, region| {
            next.copy_from(region.start, region.bytes);
            next.add(region.bytes)
        });
        (copy, Self { start, bytes, datatype })
    }

    /// The elements, for a call that is left running.
    ///
    /// # Safety
    ///
    /// The promise made to [`new`](Self::new) must hold until that call has finished.
    #[inline]
    pub unsafe fn lend<T: Element>(&self) -> &'static [T] {
        self.elements().as_ref()
    }

    /// As [`lend`](Self::lend), for an output.
    #[inline]
    pub unsafe fn lend_mut<T: Element>(&mut self) -> &'static mut [T] {
        self.elements().as_mut()
    }

    /// `T` must be the type of the region's datatype. The start may not be aligned for another type.
    #[inline]
    fn elements<T>(&self) -> NonNull<[T]> {
        assert!(self.start.cast::<T>().is_aligned(), "a region is used as its own datatype");
        NonNull::slice_from_raw_parts(self.start.cast(), self.bytes / size_of::<T>())
    }
}

impl<T: Element> AsRef<[T]> for Region {
    #[inline]
    fn as_ref(&self) -> &[T] {
        // SAFETY: the caller of `new` has promised that the memory is valid, and any bits are valid
        // elements.
        unsafe { self.elements().as_ref() }
    }
}

impl<T: Element> AsMut<[T]> for Region {
    #[inline]
    fn as_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `as_ref`. No call uses an output together with a region that it overlaps.
        unsafe { self.elements().as_mut() }
    }
}

/// A buffer with one part for each rank.
#[derive(Default)]
pub struct Parts {
    pub counts: Vec<usize>,
    pub regions: Vec<Region>,
}

impl Parts {
    /// Without `displs`, the parts lie end to end.
    ///
    /// # Safety
    ///
    /// As for [`Region::new`], for each part. Unless they are null, `counts` and `displs` must have an
    /// entry for each rank of `comm`.
    pub unsafe fn new(
        name: &str,
        start: *const c_void,
        counts: *const usize,
        displs: *const usize,
        comm: &Communicator,
        datatype: allhands_datatype_t,
    ) -> Result<Self, String> {
        let size = comm.world_size();
        let list = |it: *const usize| (!it.is_null()).then(|| slice::from_raw_parts(it, size));
        let counts = list(counts).ok_or_else(|| format!("the counts of {name} are NULL"))?.to_vec();
        let (displs, unit, mut end) = (list(displs), with_type!(datatype, T => size_of::<T>()), 0);
        let part = |(rank, &count): (usize, &usize)| {
            let first = displs.map_or(end, |displs| displs[rank]);
            end = first.saturating_add(count);
            // This checks the buffer as far as the part's end, so that the offset cannot overflow.
            Region::new(name, start, if count == 0 { 0 } else { end }, datatype)?;
            Region::new(name, start.wrapping_byte_add(first.wrapping_mul(unit)), count, datatype)
        };
        Ok(Self { regions: counts.iter().enumerate().map(part).collect::<Result<_, _>>()?, counts })
    }

    /// Checks that no two parts overlap, as an output requires.
    pub fn disjoint(self) -> Result<Self, String> {
        let mut sorted: Vec<&Region> = self.regions.iter().filter(|it| it.bytes > 0).collect();
        sorted.sort_by_key(|region| region.start);
        match sorted.windows(2).any(|pair| pair[0].overlaps(pair[1])) {
            true => Err("the parts of recvbuf overlap".to_owned()),
            false => Ok(self),
        }
    }
}

/// The span from the lowest byte of the regions to their highest byte. It includes the gaps between the
/// regions, so it may be tested for overlap but must never be read.
#[inline]
fn extent(regions: &[Region]) -> Option<Region> {
    let used = regions.iter().filter(|region| region.bytes > 0);
    let first = used.clone().min_by_key(|region| region.start)?;
    let reach =
        |it: &Region| (it.start.addr().get() - first.start.addr().get()).saturating_add(it.bytes);
    Some(Region { bytes: used.map(reach).max()?, ..*first })
}
