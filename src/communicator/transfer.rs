//! Sends and receives for the Python and C bindings.
//!
//! A call that is left running in the background drops its buffer the moment it ends, and not when it is
//! awaited.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures::channel::oneshot;
use futures::future::BoxFuture;

use super::calls::{into_vec, new_vec};
use super::{Communicator, blocking};
use crate::call::{
    Buffer, Buffers, Call, Intake, Loan, MessageStatus, Pattern, Request, Ticket, Withdrawal,
    await_with,
};
use crate::error::{Error, Result};
use crate::reduce::Element;

/// A call that has been left running.
pub type Transfer<T = MessageStatus> = BoxFuture<'static, Result<T>>;

/// As [`Communicator::send`], for a send that is left running.
pub fn send<T: Element, B: AsRef<[T]> + Send + 'static>(
    comm: &Communicator,
    buffer: B,
    to: usize,
    tag: u64,
) -> (Transfer, MessageId) {
    let (source, buffer) = (comm.rank(), Buffer::read_only(buffer));
    let status =
        MessageStatus { source, tag, len: buffer.len() / size_of::<T>(), bytes: buffer.len() };
    start_message(comm, comm.calls::<T>().send(buffer, to, tag), move |_| status)
}

/// Names one send or receive.
#[derive(Clone)]
pub struct MessageId {
    ticket: Arc<Ticket>,
    /// A receive's source and tag. A send has no pattern.
    pattern: Option<Pattern>,
}

impl MessageId {
    /// Only a receive can be cancelled.
    pub fn is_receive(&self) -> bool {
        self.pattern.is_some()
    }

    /// From now on only [`awaiting`](Self::awaiting) makes the call count as awaited, and polling its
    /// [`Transfer`] does not. This is for a binding that keeps the future after a wait has given up.
    pub fn ignore_polls(&self) {
        self.ticket.ignores_polls.store(true, Relaxed);
    }

    /// Returns a guard. The program counts as awaiting this call for as long as it keeps the guard.
    pub fn awaiting(&self) -> impl Send + use<> {
        self.ticket.awaiting()
    }
}

/// As [`Communicator::receive_any`], into `buffer`.
pub fn receive<T: Element, B: AsMut<[T]> + Send + 'static>(
    comm: &Communicator,
    buffer: B,
    pattern: Pattern,
    intake: Intake,
) -> (Transfer, MessageId) {
    let call = comm.calls::<T>().receive_any(Buffer::owned(buffer), pattern, intake);
    start_message(comm, call, |buffers| buffers.status())
}

/// As [`Communicator::receive_any`], for bytes.
pub fn receive_bytes(
    comm: &Communicator,
    pattern: Pattern,
) -> (Transfer<(MessageStatus, Vec<u8>)>, MessageId) {
    let call = comm.calls::<u8>().receive_any(new_vec::<u8>(), pattern, Intake::Exact);
    start_message(comm, call, |buffers| (buffers.status(), into_vec(*buffers)))
}

/// As [`receive`], on this thread.
pub fn receive_now<T: Element>(
    comm: &blocking::Communicator,
    buffer: &mut [T],
    pattern: Pattern,
    intake: Intake,
) -> Result<MessageStatus> {
    let describe = |_, output| comm.0.calls::<T>().receive_any(output, pattern, intake);
    let buffers = Loan::default().output(buffer).run(comm.backend(), describe)?;
    Ok(buffers.status())
}

/// As [`Communicator::cancel_receives`], for one receive. It has no effect on a send.
pub fn cancel(comm: &Communicator, MessageId { ticket, pattern }: MessageId) {
    if let Some(pattern) = pattern {
        comm.backend.withdraw(Withdrawal { pattern, ticket: Some(ticket) });
    }
}

fn start_message<R: Send + 'static>(
    comm: &Communicator,
    mut call: Call,
    finish: impl FnOnce(Box<Buffers>) -> R + Send + 'static,
) -> (Transfer<R>, MessageId) {
    let pattern = if let Request::ReceiveAny(it) = &call.request { Some(it.pattern) } else { None };
    let ticket = call.ticket().expect("it is a send or receive").insert(Arc::default()).clone();
    (start(comm, call, finish), MessageId { ticket, pattern })
}

pub(super) fn start<R: Send + 'static>(
    comm: &Communicator,
    mut call: Call,
    finish: impl FnOnce(Box<Buffers>) -> R + Send + 'static,
) -> Transfer<R> {
    let ((reply, outcome), backend) = (oneshot::channel(), comm.backend.clone());
    let ticket = call.ticket().and_then(|ticket| ticket.clone());
    backend.submit(call, Box::new(move |outcome| drop(reply.send(outcome.map(finish)))));
    Box::pin(async move {
        let _keeps_the_rank_in_its_group = backend;
        let ticket = ticket.filter(|ticket| !ticket.ignores_polls.load(Relaxed));
        let begin_wait = || ticket.as_ref().map(Ticket::awaiting);
        await_with(outcome, begin_wait).await.map_err(Error::unanswered)?
    })
}
