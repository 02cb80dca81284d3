//! The calls that the Python and C bindings leave running, and wait for on a thread.
//!
//! Such a call drops its buffers the moment it ends, and not when it is waited for.

use std::sync::Arc;
use std::task::{Context, Waker};
use std::time::Duration;

use bytemuck::{cast_slice, cast_slice_mut};

use super::Communicator;
use super::calls::new_vec;
use crate::call::{
    Buffer, Call, Intake, Loan, MessageStatus, Pattern, Posting, Received, Request, Ticket,
    Withdrawal,
};
use crate::error::Result;
use crate::reduce::Element;

/// A call that has been left running. It does not keep the rank in its group.
///
/// Its methods take a handle to the group in which the call was made.
pub struct Started {
    pub(super) ticket: Arc<Ticket>,
    /// A receive's source and tag.
    pattern: Option<Pattern>,
}

impl Started {
    /// As [`Communicator::send`].
    #[inline]
    pub fn send<T: Element>(
        comm: &Communicator,
        buffer: impl AsRef<[T]> + Send + 'static,
        to: usize,
        tag: u64,
    ) -> Self {
        let (source, input) = (comm.rank(), Buffer::read_only(buffer));
        let status =
            MessageStatus { source, tag, len: input.len() / size_of::<T>(), bytes: input.len() };
        let mut call = comm.calls::<T>().send(input, to, tag);
        call.buffers.received = Received::Message(status);
        Self::new(comm, call)
    }

    /// As [`send`](Self::send), and quicker, for memory that needs no owner. Returns `None` if the send has
    /// finished already. The call has no status.
    #[inline(always)]
    pub fn send_slice<T: Element>(
        comm: &Communicator,
        values: &'static [T],
        to: usize,
        tag: u64,
    ) -> Option<Self> {
        let calls = comm.calls::<T>();
        let ticket =
            comm.backend.start_send(&calls.envelope(to, tag), cast_slice(values), calls.site)?;
        Some(Self { ticket, pattern: None })
    }

    /// As [`Communicator::receive_any`], into `buffer`.
    #[inline]
    pub fn receive<T: Element>(
        comm: &Communicator,
        buffer: impl AsMut<[T]> + Send + 'static,
        pattern: Pattern,
        intake: Intake,
    ) -> Self {
        Self::new(comm, comm.calls::<T>().receive_any(Buffer::owned(buffer), pattern, intake))
    }

    /// As [`Communicator::receive_any`], for bytes. They are the values of its [`outcome`](Self::outcome).
    pub fn receive_bytes(comm: &Communicator, pattern: Pattern) -> Self {
        Self::new(comm, comm.calls::<u8>().receive_any(new_vec::<u8>(), pattern, Intake::Exact))
    }

    #[inline]
    pub(super) fn new(comm: &Communicator, mut call: Call) -> Self {
        call.buffers.are_released = true;
        let pattern =
            if let Request::Receive(it) = &call.request { Some(it.pattern) } else { None };
        Self { ticket: comm.backend.start(call), pattern }
    }

    /// Whether the call has succeeded or failed. This does no work on it.
    #[inline]
    pub fn is_finished(&self) -> bool {
        self.ticket.is_finished()
    }

    /// Wakes `waker` just after the call has finished, or at once if it has. This does no work on the call.
    pub fn notify(&self, waker: Waker) {
        if self.ticket.poll(&mut Context::from_waker(&waker)).is_ready() {
            waker.wake();
        }
    }

    /// Does the work that needs no waiting, and says whether the call has finished. The program does not
    /// count as waiting for the call.
    #[inline]
    pub fn test(&self, comm: &Communicator) -> bool {
        if !self.is_finished() {
            comm.backend.advance();
        }
        self.is_finished()
    }

    /// Runs the call on this thread until it has finished or `limit` has passed, and says whether it has
    /// finished.
    #[inline]
    pub fn wait(&self, comm: &Communicator, limit: Option<Duration>) -> bool {
        if !self.is_finished() {
            comm.backend.wait(&[&self.ticket], limit);
        }
        self.is_finished()
    }

    /// Waits until one of these calls has finished, and returns the index of the first that has. The calls
    /// may belong to different groups. Returns `None` if there are none.
    pub fn wait_any(calls: &[(&Self, &Communicator)]) -> Option<usize> {
        let finished = || calls.iter().position(|(call, _)| call.is_finished());
        let backend = &calls.first()?.1.backend;
        if finished().is_none() {
            let tickets = Vec::from_iter(calls.iter().map(|(call, _)| &call.ticket));
            if calls.iter().all(|(_, comm)| Arc::ptr_eq(&comm.backend, backend)) {
                backend.wait(&tickets, None);
            } else {
                // A thread can sleep on the links of only one group.
                let hand_over = |(call, comm): &(&Self, &Communicator)| {
                    comm.backend.hand_over(&call.ticket);
                    comm.backend.awaiting(Some(&call.ticket))
                };
                let _awaiting = Vec::from_iter(calls.iter().map(hand_over));
                Ticket::sleep_until_any(&tickets, None);
            }
        }
        finished()
    }

    /// If this is a receive, cancels it as [`Communicator::cancel_receives`] does, and returns true.
    pub fn cancel(&self, comm: &Communicator) -> bool {
        let withdrawal = |pattern| Withdrawal { pattern, ticket: Some(self.ticket.clone()) };
        self.pattern.map(|pattern| comm.backend.withdraw(withdrawal(pattern))).is_some()
    }

    /// The error of a finished call, or else the status of its message. A collective has no status.
    #[inline]
    pub fn status(&self) -> Result<Option<MessageStatus>> {
        self.ticket.read(|buffers| match buffers.received {
            Received::Message(status) => Some(status),
            _ => None,
        })
    }
}

/// A receive that has been left running, in a form that is quicker than [`Started`] if it is soon waited for.
/// It must be [collected](Self::collect) once, with a handle to its group.
#[derive(Clone, Copy)]
pub struct Posted {
    number: u64,
    source: usize,
    tag: u64,
    element_bytes: usize,
}

impl Posted {
    /// As [`Started::receive`], for memory that needs no owner. The message may be shorter than `values`.
    #[inline(always)]
    pub fn receive<T: Element>(
        comm: &Communicator,
        values: &'static mut [T],
        pattern: Pattern,
    ) -> Result<Self, Started> {
        let (calls, intake) = (comm.calls::<T>(), Intake::AtMost);
        let mut bytes = cast_slice_mut(values);
        if let (Some(source), Some(tag)) = pattern {
            match comm.backend.post(
                &Posting { envelope: calls.envelope(source, tag), intake },
                bytes,
                calls.site,
            ) {
                Ok(number) => {
                    return Ok(Self { number, source, tag, element_bytes: size_of::<T>() });
                }
                Err(returned) => bytes = returned,
            }
        }
        let (_, output) = Loan::default().output(bytes).into_buffers();
        Err(Started::new(comm, calls.receive_any(output, pattern, intake)))
    }

    /// Finishes the receive if that is quick, and otherwise returns it in the general form. It waits for a
    /// moment if it `may_wait`.
    #[inline(always)]
    pub fn collect(&self, comm: &Communicator, may_wait: bool) -> Result<MessageStatus, Started> {
        let Self { number, source, tag, element_bytes } = *self;
        match comm.backend.collect(number, may_wait) {
            Ok(bytes) => Ok(MessageStatus {
                source,
                tag,
                len: bytes >> element_bytes.trailing_zeros(),
                bytes,
            }),
            Err(ticket) => Err(Started { ticket, pattern: Some((Some(source), Some(tag))) }),
        }
    }
}
