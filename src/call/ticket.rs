//! A *ticket* is what a caller keeps of a call that it has left running. The back end puts the call's outcome there.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures::channel::oneshot::Canceled;
use parking_lot::Mutex;

use super::{Buffers, Pattern, Site};
use crate::error::{Error, Result};
use crate::runtime::block_until;

pub(crate) struct Ticket {
    pub site: Site,
    pub is_message: bool,
    /// Whether the call is a blocking call, whose thread does nothing but wait for it.
    pub is_blocking: bool,
    /// The number that the engine has given a send or receive, and until then `u64::MAX`.
    pub serial: AtomicU64,
    /// How many threads and tasks wait for a send or receive.
    pub(super) awaiters: AtomicUsize,
    /// The rank's count of calls when the latest of those waits began.
    pub(super) began: AtomicU64,
    is_finished: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    outcome: Option<Result<Box<Buffers>>>,
    wakers: Vec<Waker>,
    guard: Option<Arc<()>>,
}

impl Ticket {
    #[inline]
    pub fn new(site: Site, is_message: bool, is_blocking: bool) -> Arc<Self> {
        let (awaiters, began, is_finished, state) = Default::default();
        let serial = u64::MAX.into();
        Arc::new(Self {
            site,
            is_message,
            is_blocking,
            serial,
            awaiters,
            began,
            is_finished,
            state,
        })
    }

    /// Once this is true, the back end no longer touches the call's buffers.
    #[inline]
    pub fn is_finished(&self) -> bool {
        self.is_finished.load(Acquire)
    }

    #[inline]
    pub fn finish(&self, mut outcome: Result<Box<Buffers>>) {
        outcome.iter_mut().for_each(|buffers| buffers.release());
        let mut state = self.state.lock();
        (state.outcome, state.guard) = (Some(outcome), None);
        self.is_finished.store(true, Release);
        let wakers = std::mem::take(&mut state.wakers);
        drop(state);
        wakers.into_iter().for_each(Waker::wake);
    }

    /// Keeps a clone of `guard` until the call has finished.
    pub fn keep(&self, guard: &Arc<()>) {
        let mut state = self.state.lock();
        if !self.is_finished() {
            state.guard.get_or_insert_with(|| guard.clone());
        }
    }

    /// Is ready once the call has finished. This does no work on the call.
    #[inline]
    pub fn poll(&self, cx: &mut Context<'_>) -> Poll<()> {
        if !self.is_finished() {
            let wakers = &mut self.state.lock().wakers;
            if !self.is_finished() {
                if !wakers.iter().any(|known| known.will_wake(cx.waker())) {
                    wakers.push(cx.waker().clone());
                }
                return Poll::Pending;
            }
        }
        Poll::Ready(())
    }

    /// Blocks until someone else has finished one of these calls, or until `limit` has passed.
    pub fn sleep_until_any(tickets: &[&Arc<Self>], limit: Option<Duration>) {
        let any = poll_fn(|cx| match tickets.iter().any(|it| it.poll(cx).is_ready()) {
            true => Poll::Ready(()),
            false => Poll::Pending,
        });
        block_until(limit, any);
    }

    /// Takes the outcome of a finished call.
    #[inline]
    pub fn take(&self) -> Result<Box<Buffers>> {
        self.state.lock().outcome.take().expect("an outcome is taken once, after it has come")
    }

    /// Looks at the outcome of a finished call, and leaves it there.
    #[inline]
    pub fn read<T>(&self, read: impl FnOnce(&mut Buffers) -> T) -> Result<T> {
        match self.state.lock().outcome.as_mut().expect("the outcome has come, and is not taken") {
            Ok(buffers) => Ok(read(buffers)),
            Err(error) => Err(error.clone()),
        }
    }

    /// If the program is waiting for this send or receive, the rank's count of calls when it began to wait.
    pub fn awaited_since(&self) -> Option<u64> {
        (self.awaiters.load(Relaxed) > 0).then(|| self.began.load(Relaxed))
    }
}

/// The back end's share of a ticket. If a panic or the end of a thread drops it, the call fails.
pub(crate) struct Stub(pub Arc<Ticket>);

impl Stub {
    #[inline]
    pub fn of(ticket: &Arc<Ticket>) -> Self {
        Self(ticket.clone())
    }

    #[inline]
    pub fn finish(self, outcome: Result<Box<Buffers>>) {
        self.0.finish(outcome);
    }
}

impl Drop for Stub {
    #[inline]
    fn drop(&mut self) {
        if !self.0.is_finished() {
            self.0.finish(Err(Error::unanswered(Canceled)));
        }
    }
}

/// Which unmatched receives to cancel: all with this pattern, or only the receive that has this ticket.
pub(crate) struct Withdrawal {
    pub pattern: Pattern,
    pub ticket: Option<Arc<Ticket>>,
}
