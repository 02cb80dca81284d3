//! Starts a send that borrows its array. Most small sends finish at once, and giving the crate
//! ownership of their arrays would double their cost.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::task::Wake;

use allhands::Communicator;
use allhands::binding::Started;
use parking_lot::Mutex;

use super::{Array, with_type};

/// The array of a send that is still running. The send holds this as a waker, and so keeps the array
/// until it has finished, even if nobody waits for it.
pub struct Lent(Mutex<Option<Array>>);

impl Lent {
    /// Drops the array if the send has finished. The send does so too, but a waiter may come first.
    pub fn release_after(&self, send: &Started) {
        if send.is_finished() {
            self.release();
        }
    }

    fn release(&self) {
        let mut slot = self.0.lock();
        // The claim ends under the lock, so that a waiter that comes second finds the array free. Dropping
        // the rest can run Python code, which must not happen under the lock.
        let array = slot.take().map(|array| Array { _claim: None, ..array });
        drop((slot, array));
    }
}

impl Wake for Lent {
    fn wake(self: Arc<Self>) {
        self.release();
    }
}

impl Array {
    /// Returns `None` if the send has finished already.
    #[inline(always)]
    pub fn start_send(
        self,
        comm: &Communicator,
        to: usize,
        tag: u64,
    ) -> Option<(Started, Arc<Lent>)> {
        // A panic must not free an array that the send may be reading.
        let array = ManuallyDrop::new(self);
        let started = with_type!(array.number, T => {
            // SAFETY: the numbers do not move, and the array is dropped only once the send has finished.
            let values = unsafe { &*std::ptr::from_ref::<[T]>((*array).as_ref()) };
            Started::send_slice(comm, values, to, tag)
        });
        let array = ManuallyDrop::into_inner(array);
        started.map(|started| {
            let lent = Arc::new(Lent(Mutex::new(Some(array))));
            started.notify(lent.clone().into());
            (started, lent)
        })
    }
}
