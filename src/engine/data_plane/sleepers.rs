//! The drivers of one data plane that are asleep.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Wake, Waker};

use super::super::sync::{AtomicBool, Mutex};

/// A link wakes all the sleepers, since any of them may have armed that link.
#[derive(Default)]
pub(super) struct Sleepers {
    wakers: Mutex<Vec<Waker>>,
    is_occupied: AtomicBool,
}

impl Sleepers {
    #[inline]
    pub fn is_occupied(&self) -> bool {
        self.is_occupied.load(Ordering::SeqCst)
    }

    pub fn add(&self, waker: &Waker) {
        let mut wakers = self.wakers.lock();
        if !wakers.iter().any(|known| known.will_wake(waker)) {
            wakers.push(waker.clone());
        }
        self.is_occupied.store(true, Ordering::SeqCst);
    }

    #[inline]
    pub fn wake_all(&self) {
        if self.is_occupied() {
            let mut wakers = self.wakers.lock();
            self.is_occupied.store(false, Ordering::SeqCst);
            wakers.drain(..).for_each(Waker::wake);
        }
    }
}

impl Wake for Sleepers {
    fn wake(self: Arc<Self>) {
        self.wake_all();
    }
}
