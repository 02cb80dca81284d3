//! Lets the links of one group share the work of sending the same payload. Links in shared memory use it
//! to write the payload once for all peers.

use std::any::Any;

pub(crate) struct Multicast<'a> {
    /// It counts from 1, and equal numbers have equal payloads.
    pub number: u64,
    pub common: &'a mut Common,
}

/// What a group's links keep between them. Only the links know its type.
#[derive(Default)]
pub(crate) struct Common(Option<Box<dyn Any + Send>>);

impl Common {
    /// `None` if a link of another kind came first.
    #[inline]
    pub(super) fn get_or_make<T: Any + Send>(
        &mut self,
        make: impl FnOnce() -> T,
    ) -> Option<&mut T> {
        self.0.get_or_insert_with(|| Box::new(make())).downcast_mut()
    }
}
