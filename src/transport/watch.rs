//! Wakes a parked engine when a socket is ready.

use std::io;
use std::os::fd::AsRawFd;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use tokio::io::unix::AsyncFd;
use tokio::runtime::Handle;

use super::Interest;

/// A non-blocking socket that is registered with the reactor only while someone sleeps on it. If it
/// stayed registered, every packet would wake the reactor's thread, on a core that a rank needs.
pub(super) struct Watched<S: AsRawFd> {
    pub socket: Arc<S>,
    reactor: Handle,
    registration: Option<AsyncFd<Arc<S>>>,
}

impl<S: AsRawFd> Watched<S> {
    /// Uses the reactor of the runtime that calls this, whichever thread waits later.
    pub fn new(socket: S) -> Self {
        Self { socket: Arc::new(socket), reactor: Handle::current(), registration: None }
    }

    pub fn arm(&mut self, cx: &mut Context<'_>, interest: Interest) -> Poll<io::Result<()>> {
        use tokio::io::Interest as Wanted;
        let wanted = match interest {
            Interest { data: true, room: true } => Wanted::READABLE | Wanted::WRITABLE,
            Interest { data: true, .. } => Wanted::READABLE,
            Interest { .. } => Wanted::WRITABLE,
        };
        self.disarm();
        let registration = {
            let _reactor = self.reactor.enter();
            // SAFETY: the registration owns a share of the socket, and nothing can change a socket
            // behind an `Arc`, so its descriptor stays open and the same until it is dropped.
            #[allow(unsafe_code)]
            let registration =
                unsafe { AsyncFd::register_with_interest(self.socket.clone(), wanted) };
            self.registration.insert(registration?)
        };
        let ready = std::future::poll_fn(|cx| {
            let is_ready = interest.data && registration.poll_read_ready(cx)?.is_ready()
                || interest.room && registration.poll_write_ready(cx)?.is_ready();
            if is_ready { Poll::Ready(Ok(())) } else { Poll::Pending }
        });
        // A blocking call inside a tokio task never yields, so the task's budget would never refill.
        pin!(tokio::task::coop::unconstrained(ready)).poll(cx)
    }

    pub fn disarm(&mut self) {
        self.registration = None;
    }
}
