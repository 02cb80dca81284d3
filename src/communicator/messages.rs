//! Point-to-point calls, on both handles.

use bytemuck::{cast_slice, cast_slice_mut};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::asynchronous::output;
use super::calls::{into_vec, new_vec};
use super::{Communicator, blocking};
use crate::call::{
    Buffer, Buffers, Call, Intake, Loan, MessageStatus, OwnFault, Posting, Withdrawal,
};
use crate::error::{Error, ErrorKind, Result, printable};
use crate::protocol::value;
use crate::reduce::Element;

impl Communicator {
    /// Sends a message to rank `to`, which may be this one, and hands the buffer back.
    ///
    /// Messages with the same tag arrive in order, and are independent of collectives.
    ///
    /// A message of up to 64 KiB is sent without waiting for the matching [`receive`](Self::receive),
    /// whatever the receiver is doing. That holds until 4 MiB of such messages are unreceived, where each
    /// counts for at least 8 bytes. If the link has no room for such a message, it is copied and sent in
    /// the background. A longer message waits for its receive.
    #[track_caller]
    pub fn send<T: Element, B: AsRef<[T]> + Send + 'static>(
        &self,
        buffer: B,
        to: usize,
        tag: u64,
    ) -> impl Future<Output = Result<B>> + Send + use<T, B> {
        let call = self.calls::<T>().send(Buffer::read_only(buffer), to, tag);
        self.submit(call, |buffers, _| Ok(buffers.input.into_inner()))
    }

    /// Receives the next message with this tag from rank `from`, whatever its length. If the future
    /// is dropped, the call still takes that message, unless it is [cancelled](Self::cancel_receives).
    #[track_caller]
    pub fn receive<T: Element>(
        &self,
        from: usize,
        tag: u64,
    ) -> impl Future<Output = Result<Vec<T>>> + Send + use<T> {
        self.submit(self.calls::<T>().receive(new_vec::<T>(), from, tag), output)
    }

    /// As [`receive`](Self::receive), into a `buffer` of exactly the message's length. Any other
    /// length fails the group with [`ErrorKind::Mismatch`].
    #[track_caller]
    pub fn receive_into<T: Element, B: AsMut<[T]> + Send + 'static>(
        &self,
        buffer: B,
        from: usize,
        tag: u64,
    ) -> impl Future<Output = Result<B>> + Send + use<T, B> {
        self.submit(self.calls::<T>().receive(Buffer::owned(buffer), from, tag), output)
    }

    /// As [`receive`](Self::receive), where `None` stands for any rank or any tag. Also says which
    /// message it took.
    ///
    /// One sender's messages are taken in the order that they were sent, and senders take turns. A
    /// message goes first to a receive that names both its source and its tag. A receive from any
    /// rank fails once all the others have left.
    ///
    /// ```
    /// # futures::executor::block_on(async {
    /// let group = allhands::Communicator::in_memory(3).await?;
    /// group[2].send([1.5, 2.5], 0, 7).await?;
    /// let (values, status) = group[0].receive_any::<f64>(None, None).await?;
    /// assert_eq!((values, status.source, status.tag), (vec![1.5, 2.5], 2, 7));
    /// # Ok::<(), allhands::Error>(()) }).unwrap();
    /// ```
    #[track_caller]
    pub fn receive_any<T: Element>(
        &self,
        from: Option<usize>,
        tag: Option<u64>,
    ) -> impl Future<Output = Result<(Vec<T>, MessageStatus)>> + Send + use<T> {
        let call = self.calls::<T>().receive_any(new_vec::<T>(), (from, tag), Intake::Exact);
        self.submit(call, |buffers, _| Ok(into_message(buffers)))
    }

    /// Waits for a message that [`receive_any`](Self::receive_any) would take, and leaves it. The next
    /// receive with its source and tag gets it.
    #[track_caller]
    pub fn probe(
        &self,
        from: Option<usize>,
        tag: Option<u64>,
    ) -> impl Future<Output = Result<MessageStatus>> + Send + use<> {
        let call = self.calls::<u8>().receive_any(Buffer::default(), (from, tag), Intake::Probe);
        self.submit(call, |buffers, _| Ok(buffers.status()))
    }

    /// As [`send`](Self::send), for any serde value of up to 2 GiB once encoded. A value that cannot be
    /// encoded fails the group.
    #[track_caller]
    pub fn send_value<V: Serialize + DeserializeOwned>(
        &self,
        value: &V,
        to: usize,
        tag: u64,
    ) -> impl Future<Output = Result<()>> + Send + use<V> {
        let sent = self.value_message(value, to, tag).map(|call| self.submit(call, |_, _| Ok(())));
        async { sent?.await }
    }

    /// As [`receive_any`](Self::receive_any), for what [`send_value`](Self::send_value) has sent.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Mismatch`] if the value's type has another name, and [`ErrorKind::InvalidInput`] if
    /// the value cannot be read as a `V`, as when its sender runs another version of the program. Either
    /// is this receive's error alone: the message is used up, no rank is blamed, and the group goes on.
    #[track_caller]
    pub fn receive_value<V: DeserializeOwned + 'static>(
        &self,
        from: Option<usize>,
        tag: Option<u64>,
    ) -> impl Future<Output = Result<(V, MessageStatus)>> + Send + use<V> {
        let call = self.calls::<u8>().receive_any(new_vec::<u8>(), (from, tag), Intake::Exact);
        self.submit(call, |buffers, _| into_value(buffers))
    }

    /// Cancels the receives from rank `from` with this tag that no message has matched yet.
    ///
    /// Such receives fail with [`Cancelled`](crate::ErrorKind::Cancelled), and the next message from
    /// that rank with that tag goes to a later receive. A receive that has been matched finishes as
    /// usual.
    ///
    /// ```
    /// # futures::executor::block_on(async {
    /// # let comm = allhands::Communicator::join(Default::default()).await?;
    /// let receive = comm.receive::<u8>(0, 7);
    /// comm.cancel_receives(0, 7);
    /// assert_eq!(receive.await.unwrap_err().kind(), allhands::ErrorKind::Cancelled);
    /// # Ok::<(), allhands::Error>(()) }).unwrap();
    /// ```
    pub fn cancel_receives(&self, from: usize, tag: u64) {
        self.cancel_any(Some(from), Some(tag));
    }

    /// As [`cancel_receives`](Self::cancel_receives), for the receives and probes that were made with
    /// exactly these arguments.
    pub fn cancel_any(&self, from: Option<usize>, tag: Option<u64>) {
        self.backend.withdraw(Withdrawal { pattern: (from, tag), ticket: None });
    }

    /// Builds the call that sends a value. The message is the encoded value and then the fingerprint of
    /// its type.
    #[track_caller]
    fn value_message<V: Serialize + DeserializeOwned>(
        &self,
        value: &V,
        to: usize,
        tag: u64,
    ) -> Result<Call> {
        let mut bytes =
            value::encode(value).map_err(|reason| self.backend.fail(OwnFault::invalid(reason)))?;
        bytes.extend(value::fingerprint::<V>().to_le_bytes());
        Ok(self.calls::<u8>().send(Buffer::owned(bytes), to, tag))
    }
}

impl blocking::Communicator {
    /// Sends a message to rank `to`. A message longer than 64 KiB waits for the matching
    /// [`receive`](Self::receive), so two ranks that swap such messages should use
    /// [`block_on`](Self::block_on).
    #[track_caller]
    #[inline]
    pub fn send<T: Element>(&self, buffer: &[T], to: usize, tag: u64) -> Result<()> {
        let calls = self.0.calls::<T>();
        self.backend().send(&calls.envelope(to, tag), cast_slice(buffer), calls.site)
    }

    /// Receives the next message with this tag from rank `from`, whatever its length.
    #[track_caller]
    pub fn receive<T: Element>(&self, from: usize, tag: u64) -> Result<Vec<T>> {
        self.run(self.0.calls::<T>().receive(new_vec::<T>(), from, tag)).map(into_vec)
    }

    /// As [`receive`](Self::receive), into a `buffer` of exactly the message's length.
    #[track_caller]
    #[inline]
    pub fn receive_into<T: Element>(&self, buffer: &mut [T], from: usize, tag: u64) -> Result<()> {
        let calls = self.0.calls::<T>();
        let posting = Posting { envelope: calls.envelope(from, tag), intake: Intake::Exact };
        self.backend().receive(&posting, cast_slice_mut(buffer), calls.site).map(drop)
    }

    /// Cancels another thread's receives from rank `from` with this tag, unless they are matched.
    pub fn cancel_receives(&self, from: usize, tag: u64) {
        self.0.cancel_receives(from, tag);
    }

    /// As [`cancel_receives`](Self::cancel_receives), for the receives and probes that were made with
    /// exactly these arguments.
    pub fn cancel_any(&self, from: Option<usize>, tag: Option<u64>) {
        self.0.cancel_any(from, tag);
    }

    /// As [`receive`](Self::receive), where `None` stands for any rank or any tag. Also says which
    /// message it took.
    #[track_caller]
    pub fn receive_any<T: Element>(
        &self,
        from: Option<usize>,
        tag: Option<u64>,
    ) -> Result<(Vec<T>, MessageStatus)> {
        self.run(self.0.calls::<T>().receive_any(new_vec::<T>(), (from, tag), Intake::Exact))
            .map(into_message)
    }

    /// As [`receive_any`](Self::receive_any), into the start of a `buffer` that is long enough. A longer
    /// message fails the group with [`ErrorKind::Mismatch`].
    #[track_caller]
    #[inline]
    pub fn receive_any_into<T: Element>(
        &self,
        buffer: &mut [T],
        from: Option<usize>,
        tag: Option<u64>,
    ) -> Result<MessageStatus> {
        let (calls, intake) = (self.0.calls::<T>(), Intake::AtMost);
        let (Some(source), Some(tag)) = (from, tag) else {
            let run =
                |_, output| self.backend().run(calls.receive_any(output, (from, tag), intake));
            return Ok(Loan::default().output(buffer).run(run)?.status());
        };
        let posting = Posting { envelope: calls.envelope(source, tag), intake };
        let bytes = self.backend().receive(&posting, cast_slice_mut(buffer), calls.site)?;
        Ok(MessageStatus { source, tag, len: bytes / size_of::<T>(), bytes })
    }

    /// Waits for a message that [`receive_any`](Self::receive_any) would take, and leaves it.
    #[track_caller]
    pub fn probe(&self, from: Option<usize>, tag: Option<u64>) -> Result<MessageStatus> {
        let call = self.0.calls::<u8>().receive_any(Buffer::default(), (from, tag), Intake::Probe);
        Ok(self.run(call)?.status())
    }

    /// As [`send`](Self::send), for any serde value.
    #[track_caller]
    pub fn send_value<V: Serialize + DeserializeOwned>(
        &self,
        value: &V,
        to: usize,
        tag: u64,
    ) -> Result<()> {
        self.run(self.0.value_message(value, to, tag)?).map(drop)
    }

    /// As [`receive_any`](Self::receive_any), for what [`send_value`](Self::send_value) has sent. A value
    /// that cannot be read as a `V` is [this receive's error alone](Communicator::receive_value).
    #[track_caller]
    pub fn receive_value<V: DeserializeOwned>(
        &self,
        from: Option<usize>,
        tag: Option<u64>,
    ) -> Result<(V, MessageStatus)> {
        let call = self.0.calls::<u8>().receive_any(new_vec::<u8>(), (from, tag), Intake::Exact);
        into_value(self.run(call)?)
    }
}

fn into_message<T: Element>(buffers: Buffers) -> (Vec<T>, MessageStatus) {
    let status = buffers.status();
    (into_vec(buffers), status)
}

/// The whole message has been taken, so the ranks are still in step whether or not it can be read.
fn into_value<V: DeserializeOwned>(buffers: Buffers) -> Result<(V, MessageStatus)> {
    let (bytes, status @ MessageStatus { source, tag, .. }) = into_message::<u8>(buffers);
    let unreadable = |kind, why: String| {
        Error::new(kind, printable(&format!("what rank {source} sent with tag {tag} {why}")))
    };
    let Some(encoded) = bytes.strip_suffix(&value::fingerprint::<V>().to_le_bytes()) else {
        let name = std::any::type_name::<V>();
        return Err(unreadable(ErrorKind::Mismatch, format!("is no value of the type {name}")));
    };
    let undecodable = |why| unreadable(ErrorKind::InvalidInput, format!("was dropped: {why}"));
    Ok((value::decode(encoded).map_err(undecodable)?, status))
}
