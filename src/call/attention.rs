//! Tracks whether the program is waiting for a send or receive, or has only posted it. The coordinator
//! needs to know that to find deadlocks and to blame the right rank for a timeout.
//!
//! A wait is *overtaken* when the rank makes another call during it. The rank then has another thread or
//! task, so the wait need not be what holds the rank up. For example, one task may wait for a "stop"
//! message while another task goes on making calls.

use std::collections::BTreeSet;
use std::future::poll_fn;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};

use futures::FutureExt;
use parking_lot::Mutex;

use super::site::Site;

/// What all the threads and tasks of one rank have called, in all its groups.
#[derive(Default)]
pub(crate) struct Callers {
    count: AtomicU64,
    /// The source lines at which a wait for a message has been overtaken. Later waits at such a line
    /// count as overtaken from the start, so a task that receives in a loop is still recognised after its
    /// next message.
    overtaken_sites: Mutex<BTreeSet<(usize, Option<usize>)>>,
}

impl Callers {
    /// Counts a call, and returns the new count. If two threads race, one of their updates may be lost.
    /// That does no harm, since readers only ask whether the count has changed, and it spares every
    /// call a locked instruction.
    #[inline]
    pub fn note_call(&self) -> u64 {
        let count = self.count() + 1;
        self.count.store(count, Relaxed);
        count
    }

    #[inline]
    pub fn count(&self) -> u64 {
        self.count.load(Relaxed)
    }

    /// Notes the end of a wait for a message. `began` is the count of calls when the wait began.
    #[inline]
    pub fn end_wait(&self, began: u64, site: Site) {
        if self.count() != began {
            self.overtaken_sites.lock().insert(site.key());
        }
    }

    pub fn is_overtaken(&self, began: u64, site: Site) -> bool {
        self.count() != began || self.overtaken_sites.lock().contains(&site.key())
    }
}

/// What the engine and the program share about one send or receive that runs in the background.
#[derive(Default)]
pub(crate) struct Ticket {
    /// The number that the engine has given the call. It lets this call be cancelled without other
    /// receives that have the same pattern.
    pub serial: OnceLock<u64>,
    /// The back end sets this when it is handed the call.
    pub origin: OnceLock<(Arc<Callers>, Site)>,
    /// Set if a binding calls [`awaiting`](Self::awaiting) itself. Polling the future then does not count
    /// as waiting.
    pub ignores_polls: AtomicBool,
    awaiters: AtomicUsize,
    /// The rank's count of calls when the latest wait began.
    began: AtomicU64,
}

impl Ticket {
    /// Returns a guard. The program counts as waiting for the call for as long as it keeps the guard.
    pub fn awaiting(self: &Arc<Self>) -> Awaiting {
        self.began.store(self.origin.get().map_or(0, |(callers, _)| callers.count()), Relaxed);
        self.awaiters.fetch_add(1, Relaxed);
        Awaiting(self.clone())
    }

    /// If the program is waiting for the call, the rank's count of calls when it began to wait.
    pub fn awaited_since(&self) -> Option<u64> {
        (self.awaiters.load(Relaxed) > 0).then(|| self.began.load(Relaxed))
    }
}

pub(crate) struct Awaiting(Arc<Ticket>);

impl Drop for Awaiting {
    fn drop(&mut self) {
        self.0.awaiters.fetch_sub(1, Relaxed);
        if let Some((callers, site)) = self.0.origin.get() {
            callers.end_wait(self.0.began.load(Relaxed), *site);
        }
    }
}

/// Awaits `outcome`, and keeps the guard that `begin_wait` returns while a task waits to be woken by it.
pub(crate) fn await_with<F: Future + Unpin, G>(
    mut outcome: F,
    begin_wait: impl Fn() -> G,
) -> impl Future<Output = F::Output> {
    let mut guard = None;
    poll_fn(move |cx| {
        let poll = outcome.poll_unpin(cx);
        // A caller that polls once without waiting, as `now_or_never` does, passes a waker whose data
        // pointer is null, because there is no task to wake.
        if poll.is_ready() || cx.waker().data().is_null() {
            guard = None;
        } else {
            guard.get_or_insert_with(&begin_wait);
        }
        poll
    })
}
