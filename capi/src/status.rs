//! What a receive may ask for, and what it tells about its message.

use std::ffi::c_int;

use allhands::MessageStatus;

/// As a source: whichever rank sends first. It is not -1, so `rank - 1` is never mistaken for it.
pub const ALLHANDS_ANY_SOURCE: c_int = -1000;
/// As a source or a destination: nobody, as at the edge of a grid. Such a call ends at once.
pub const ALLHANDS_PROC_NULL: c_int = -1001;
/// As a receive's tag: any tag. The receive takes the sender's earliest message.
pub const ALLHANDS_ANY_TAG: u64 = u64::MAX;

/// Where a message came from, and how long it is. Pass NULL if you do not need the status.
#[repr(C)]
pub struct allhands_status_t {
    pub source: c_int,
    pub tag: u64,
    /// In elements, of the datatype that was sent.
    pub count: usize,
}

#[inline]
pub unsafe fn tell(status: *mut allhands_status_t, found: Option<MessageStatus>) {
    let (source, tag, count) = found.map_or((ALLHANDS_PROC_NULL, ALLHANDS_ANY_TAG, 0), |it| {
        (it.source as c_int, it.tag, it.len)
    });
    if !status.is_null() {
        status.write(allhands_status_t { source, tag, count });
    }
}
