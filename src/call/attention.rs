//! Tracks whether the program is waiting for a send or receive, or has only posted it. The coordinator
//! needs to know that to find deadlocks and to blame the right rank for a timeout.
//!
//! A wait is *overtaken* when the rank makes another call during it. The rank then has another thread or
//! task, so the wait need not be what holds the rank up. For example, one task may wait for a "stop"
//! message while another task goes on making calls.

use std::collections::BTreeSet;
use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Context;

use futures::FutureExt;
use parking_lot::Mutex;

use super::site::Site;
use super::ticket::Ticket;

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
    /// Counts a call. If two threads race, one of their updates may be lost.
    /// That does no harm, since readers only ask whether the count has changed, and it spares every
    /// call a locked instruction.
    #[inline]
    pub fn note_call(&self) {
        self.count.store(self.count() + 1, Relaxed);
    }

    #[inline]
    pub fn count(&self) -> u64 {
        self.count.load(Relaxed)
    }

    pub fn is_overtaken(&self, began: u64, site: Site) -> bool {
        self.count() != began || self.overtaken_sites.lock().contains(&site.key())
    }
}

/// The program counts as waiting for a call for as long as it keeps this.
pub(crate) enum Awaiting {
    /// A clone that the group's data plane counts.
    Collective(#[expect(dead_code, reason = "it is only counted")] Arc<()>),
    Message(Arc<Ticket>, Arc<Callers>),
}

impl Awaiting {
    #[inline]
    pub fn message(ticket: &Arc<Ticket>, callers: &Arc<Callers>) -> Self {
        ticket.began.store(callers.count(), Relaxed);
        ticket.awaiters.fetch_add(1, Relaxed);
        Self::Message(ticket.clone(), callers.clone())
    }
}

impl Drop for Awaiting {
    #[inline]
    fn drop(&mut self) {
        let Self::Message(ticket, callers) = self else { return };
        ticket.awaiters.fetch_sub(1, Relaxed);
        if callers.count() != ticket.began.load(Relaxed) {
            callers.overtaken_sites.lock().insert(ticket.site.key());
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
        if poll.is_ready() || !will_wait(cx) {
            guard = None;
        } else {
            guard.get_or_insert_with(&begin_wait);
        }
        poll
    })
}

/// A caller that polls once without waiting, as `now_or_never` does, passes a waker whose data pointer is
/// null, because there is no task to wake.
#[inline]
pub(crate) fn will_wait(cx: &Context<'_>) -> bool {
    !cx.waker().data().is_null()
}
