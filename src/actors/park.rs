//! Waits for a future on the calling thread.
//!
//! The usual executors panic when nested, but blocking calls and destructors must work anywhere.

use std::cell::Cell;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Instant;

/// Each wait has a flag of its own, since a nested one may use up the thread's one wake-up token.
struct Signal {
    thread: Thread,
    is_raised: AtomicBool,
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.is_raised.store(true, Ordering::Release);
        self.thread.unpark();
    }
}

thread_local! {
    /// Kept from the last wait, so that a blocking call allocates nothing for it.
    static SPARE: Cell<Option<(Arc<Signal>, Waker)>> = const { Cell::new(None) };
}

/// Blocks until `future` is done.
#[inline]
pub(crate) fn block_on<T>(future: impl Future<Output = T>) -> T {
    block_until(None, future).expect("there is no deadline to pass")
}

/// Blocks until `future` is done, or gives up at `deadline`.
#[inline]
pub(crate) fn block_until<T>(
    deadline: Option<Instant>,
    future: impl Future<Output = T>,
) -> Option<T> {
    let (signal, waker) = SPARE.try_with(Cell::take).ok().flatten().unwrap_or_else(|| {
        let signal =
            Arc::new(Signal { thread: thread::current(), is_raised: AtomicBool::new(false) });
        (signal.clone(), signal.into())
    });
    let mut future = pin!(future);
    let output = loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            break output;
        }
        while !signal.is_raised.swap(false, Ordering::Acquire) {
            match deadline {
                Some(deadline) => {
                    thread::park_timeout(deadline.checked_duration_since(Instant::now())?)
                }
                None => thread::park(),
            }
        }
    };
    // This fails only while the thread is being torn down.
    let _ = SPARE.try_with(|spare| spare.set(Some((signal, waker))));
    Some(output)
}
