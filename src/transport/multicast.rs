//! Lets the links of one group share the work of sending the same payload. Links in shared memory use it
//! to write the payload once for all peers.

use std::any::Any;

pub(crate) struct Multicast<'a> {
    /// The payload's number, counted from 1. Multicasts with the same number have the same payload.
    pub number: u64,
    pub common: &'a mut Common,
}

/// State that the links of a group share. Only the links know its type.
#[derive(Default)]
pub(crate) struct Common(Option<Box<dyn Any + Send>>);

impl Common {
    /// Returns the shared state, and makes it on first use. Returns `None` if a link of another
    /// kind has already made state of another type.
    #[inline]
    pub(super) fn get_or_make<T: Any + Send>(
        &mut self,
        make: impl FnOnce() -> T,
    ) -> Option<&mut T> {
        self.0.get_or_insert_with(|| Box::new(make())).downcast_mut()
    }
}
