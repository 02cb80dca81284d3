//! How the future of an async call waits for that call.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use crate::call::{Backend, Ticket, will_wait};

/// Ends once the call has finished. If the call `is_small`, the first poll drives it for a moment.
#[inline]
pub(super) fn until_finished(
    backend: &dyn Backend,
    ticket: &Arc<Ticket>,
    is_small: bool,
) -> impl Future<Output = ()> + Send {
    let (mut must_yield, mut must_assist) = (backend.must_yield(), is_small);
    let mut awaiting = None;
    poll_fn(move |cx| {
        if !will_wait(cx) {
            awaiting = None;
            return ticket.poll(cx);
        }
        if !must_yield && std::mem::take(&mut must_assist) && !ticket.is_finished() {
            backend.assist(ticket);
        }
        // The wait begins before the yield, so that other tasks' calls overtake it.
        if awaiting.is_none() && !ticket.is_finished() {
            awaiting = backend.awaiting(Some(ticket));
        }
        if std::mem::take(&mut must_yield) {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        ticket.poll(cx)
    })
}
