//! The sends and receives that the Python package leaves running.

use futures::channel::oneshot;

use super::Communicator;
use crate::call::{Buffer, Buffers};
use crate::error::{Error, Result};
use crate::reduce::Element;

pub(crate) enum Message {
    To(usize),
    From(usize),
    FromAny,
}

impl Communicator {
    /// A send, or a receive from one rank or any, that drops its buffer the moment it ends and not
    /// when it is awaited. Returns the sender's rank.
    #[track_caller]
    pub(crate) fn transfer<T: Element>(
        &self,
        message: Message,
        buffer: Buffer,
        tag: u64,
    ) -> impl Future<Output = Result<usize>> + Send + use<T> {
        let (call, sender) = match message {
            Message::To(peer) => (self.calls::<T>().send(buffer, peer, tag), Some(self.rank())),
            Message::From(peer) => (self.calls::<T>().receive(buffer, peer, tag), Some(peer)),
            Message::FromAny => (self.calls::<T>().receive_any(buffer, tag), None),
        };
        let ((reply, outcome), backend) = (oneshot::channel(), self.backend.clone());
        let sender =
            move |buffers: Box<Buffers>| sender.unwrap_or_else(|| buffers.sizes[0] as usize);
        backend.submit(call, Box::new(move |outcome| drop(reply.send(outcome.map(sender)))));
        async move {
            let _keeps_the_rank_in_its_group = backend;
            outcome.await.map_err(Error::unanswered)?
        }
    }
}
