//! The sends and receives that the Python package leaves running. Each drops its buffer the moment it
//! ends, and not when it is awaited.

use futures::channel::oneshot;
use futures::future::BoxFuture;

use super::Communicator;
use crate::call::{Buffer, Buffers, Call, Request, Withdrawal};
use crate::error::{Error, Result};
use crate::reduce::Element;

/// Gives the rank that sent the message.
pub type Transfer = BoxFuture<'static, Result<usize>>;

/// As [`Communicator::send`], but it only reads `buffer`.
pub fn send<T: Element, B: AsRef<[T]> + Send + 'static>(
    comm: &Communicator,
    buffer: B,
    to: usize,
    tag: u64,
) -> Transfer {
    let rank = comm.rank();
    start(comm, comm.calls::<T>().send(Buffer::read_only(buffer), to, tag), move |_| rank)
}

/// Names one receive for [`cancel`].
#[derive(Clone)]
pub struct ReceiveId(Withdrawal);

/// With no `source`, it takes the first message from any rank, and cannot be cancelled.
pub fn receive<T: Element, B: AsMut<[T]> + Send + 'static>(
    comm: &Communicator,
    buffer: B,
    source: Option<usize>,
    tag: u64,
) -> (Transfer, Option<ReceiveId>) {
    let (mut call, mut id) = (comm.calls::<T>().receive(Buffer::owned(buffer), source, tag), None);
    if let Request::Receive(envelope) = &mut call.request {
        let serial = Some(envelope.serial.insert(Default::default()).clone());
        id = Some(ReceiveId(Withdrawal { from: envelope.peer, tag, serial }));
    }
    (start(comm, call, move |buffers| source.unwrap_or_else(|| buffers.sizes[0] as usize)), id)
}

/// As [`Communicator::cancel_receives`], for one receive.
pub fn cancel(comm: &Communicator, id: ReceiveId) {
    comm.backend.withdraw(id.0);
}

pub(super) fn start<R: Send + 'static>(
    comm: &Communicator,
    call: Call,
    finish: impl FnOnce(Box<Buffers>) -> R + Send + 'static,
) -> BoxFuture<'static, Result<R>> {
    let ((reply, outcome), backend) = (oneshot::channel(), comm.backend.clone());
    backend.submit(call, Box::new(move |outcome| drop(reply.send(outcome.map(finish)))));
    Box::pin(async move {
        let _keeps_the_rank_in_its_group = backend;
        outcome.await.map_err(Error::unanswered)?
    })
}
