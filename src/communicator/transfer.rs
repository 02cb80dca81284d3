//! Sends and receives as the bindings make them. One that is left running drops its buffer the moment it
//! ends, and not when it is awaited.

use futures::channel::oneshot;
use futures::future::BoxFuture;

use super::calls::{into_vec, new_vec};
use super::{Communicator, blocking};
use crate::call::{
    Buffer, Buffers, Call, Intake, Loan, MessageStatus, Pattern, Request, Withdrawal,
};
use crate::error::{Error, Result};
use crate::reduce::Element;

/// A call that has been left running.
pub type Transfer<T = MessageStatus> = BoxFuture<'static, Result<T>>;

/// As [`Communicator::send`], but it only reads `buffer`.
pub fn send<T: Element, B: AsRef<[T]> + Send + 'static>(
    comm: &Communicator,
    buffer: B,
    to: usize,
    tag: u64,
) -> Transfer {
    let (source, buffer) = (comm.rank(), Buffer::read_only(buffer));
    let status =
        MessageStatus { source, tag, len: buffer.len() / size_of::<T>(), bytes: buffer.len() };
    start(comm, comm.calls::<T>().send(buffer, to, tag), move |_| status)
}

/// Names one receive for [`cancel`].
#[derive(Clone)]
pub struct ReceiveId(Withdrawal);

/// As [`Communicator::receive_any`], into `buffer`.
pub fn receive<T: Element, B: AsMut<[T]> + Send + 'static>(
    comm: &Communicator,
    buffer: B,
    pattern: Pattern,
    intake: Intake,
) -> (Transfer, ReceiveId) {
    let mut call = comm.calls::<T>().receive_any(Buffer::owned(buffer), pattern, intake);
    let id = identify(&mut call);
    (start(comm, call, |buffers| MessageStatus::from_sizes(&buffers.sizes)), id)
}

/// As [`Communicator::receive_any`], for bytes.
pub fn receive_bytes(
    comm: &Communicator,
    pattern: Pattern,
) -> (Transfer<(MessageStatus, Vec<u8>)>, ReceiveId) {
    let mut call = comm.calls::<u8>().receive_any(new_vec::<u8>(), pattern, Intake::Exact);
    let id = identify(&mut call);
    (
        start(comm, call, |buffers| {
            (MessageStatus::from_sizes(&buffers.sizes), into_vec(*buffers))
        }),
        id,
    )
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
    Ok(MessageStatus::from_sizes(&buffers.sizes))
}

/// As [`Communicator::cancel_receives`], for one receive.
pub fn cancel(comm: &Communicator, id: ReceiveId) {
    comm.backend.withdraw(id.0);
}

fn identify(call: &mut Call) -> ReceiveId {
    let Request::ReceiveAny(selector) = &mut call.request else {
        unreachable!("only such receives are left running");
    };
    let serial = Some(selector.serial.insert(Default::default()).clone());
    ReceiveId(Withdrawal { pattern: selector.pattern, serial })
}

pub(super) fn start<R: Send + 'static>(
    comm: &Communicator,
    call: Call,
    finish: impl FnOnce(Box<Buffers>) -> R + Send + 'static,
) -> Transfer<R> {
    let ((reply, outcome), backend) = (oneshot::channel(), comm.backend.clone());
    backend.submit(call, Box::new(move |outcome| drop(reply.send(outcome.map(finish)))));
    Box::pin(async move {
        let _keeps_the_rank_in_its_group = backend;
        outcome.await.map_err(Error::unanswered)?
    })
}
