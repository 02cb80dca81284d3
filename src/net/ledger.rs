//! Delivers control messages exactly once and in order, even if a connection breaks and another replaces it.
//!
//! Each end keeps the messages that the other end has not acknowledged, and sends them again on a new
//! connection. Acknowledgements travel with ordinary messages, and heartbeats ensure that there are
//! enough such messages.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::{pending, poll_fn};
use std::io::{self, ErrorKind};

use futures::channel::mpsc::UnboundedReceiver;
use futures::{Stream, StreamExt};
use serde::Serialize;
use tokio::io::{AsyncWrite, AsyncWriteExt};

use super::framing::{closed, invalid, write_bytes, write_message};
use crate::protocol::control::Sequenced;
use crate::protocol::envelope;

/// Why a connection carries no more messages.
pub(super) enum Ending {
    /// The conversation is over.
    Final(io::Error),
    /// Another connection may continue the conversation.
    Broken(io::Error),
}

/// One end's record of a conversation.
pub(super) struct Ledger<Out> {
    outgoing: RefCell<UnboundedReceiver<Out>>,
    unacknowledged: RefCell<VecDeque<Out>>,
    acknowledged: Cell<u64>,
    received: Cell<u64>,
    is_closed: Cell<bool>,
}

impl<Out: Serialize> Ledger<Out> {
    /// Closing `outgoing` ends the conversation once its messages are written.
    pub fn new(outgoing: UnboundedReceiver<Out>) -> Self {
        let (unacknowledged, acknowledged, received, is_closed) = Default::default();
        Self { outgoing: outgoing.into(), unacknowledged, acknowledged, received, is_closed }
    }

    pub fn sent(&self) -> u64 {
        self.acknowledged.get() + self.unacknowledged.borrow().len() as u64
    }

    pub fn has_received(&self) -> bool {
        self.received.get() > 0
    }

    /// Whether the conversation is open, and one of our first `count` messages is unacknowledged.
    pub fn awaits(&self, count: u64) -> bool {
        !self.is_closed.get() && self.acknowledged.get() < count
    }

    /// Keeps the outgoing messages while there is no connection, until our end closes.
    pub async fn hold(&self) {
        while self.take_next().await {}
    }

    /// Carries messages both ways over one connection. Nothing is lost if this is cancelled.
    pub async fn carry<In>(
        &self,
        incoming: &mut (impl Stream<Item = io::Result<Sequenced<In>>> + Unpin),
        writer: &mut (impl AsyncWrite + Unpin),
        deliver: &impl Fn(In),
    ) -> Ending {
        let write_error = Cell::new(None);
        let write = async {
            write_error.set(self.write(writer).await.err());
            // A failed write is not the end, since we may not yet have read the other end's last
            // messages.
            pending().await
        };
        let ending = tokio::select! {
            biased;
            never = write => never,
            ending = self.read(incoming, deliver) => ending,
        };
        match ending {
            Ending::Broken(error) if self.is_closed.get() => Ending::Final(error),
            // The kernel reports a reset only once. If a write got it, the read sees an orderly close.
            Ending::Broken(error) => Ending::Broken(
                write_error.take().filter(|it| it.kind() != ErrorKind::BrokenPipe).unwrap_or(error),
            ),
            ending => ending,
        }
    }

    /// Waits for the next outgoing message and keeps it. Returns false if there will be no more.
    async fn take_next(&self) -> bool {
        let message = poll_fn(|cx| self.outgoing.borrow_mut().poll_next_unpin(cx)).await;
        self.is_closed.set(message.is_none());
        self.unacknowledged.borrow_mut().extend(message);
        !self.is_closed.get()
    }

    async fn write(&self, writer: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        let mut number = 0;
        while number.max(self.acknowledged.get()) < self.sent() || self.take_next().await {
            number = number.max(self.acknowledged.get());
            write_bytes(writer, &self.seal(number)?).await?;
            number += 1;
        }
        write_message(writer, &Sequenced::<Out>::End).await?;
        writer.shutdown().await
    }

    fn seal(&self, number: u64) -> io::Result<Vec<u8>> {
        let message = &self.unacknowledged.borrow()[(number - self.acknowledged.get()) as usize];
        envelope::seal(&Sequenced::Message { number, received: self.received.get(), message })
            .map_err(invalid)
    }

    async fn read<In>(
        &self,
        incoming: &mut (impl Stream<Item = io::Result<Sequenced<In>>> + Unpin),
        deliver: &impl Fn(In),
    ) -> Ending {
        loop {
            let error = match incoming.next().await.unwrap_or_else(|| Err(closed())) {
                Ok(Sequenced::Message { number, received, message })
                    if number <= self.received.get() && received <= self.sent() =>
                {
                    self.acknowledge(received);
                    if number == self.received.get() {
                        self.received.set(number + 1);
                        deliver(message);
                    }
                    continue;
                }
                Ok(Sequenced::Message { .. }) => invalid("a message is out of sequence".to_owned()),
                Ok(Sequenced::End) => closed(),
                Ok(Sequenced::Unknown) => io::Error::new(
                    ErrorKind::NotFound,
                    "the connection was interrupted, and it no longer knows this rank",
                ),
                Err(error) if error.kind() == ErrorKind::InvalidData => error,
                Err(error) => return Ending::Broken(error),
            };
            return Ending::Final(error);
        }
    }

    fn acknowledge(&self, count: u64) {
        let newly = count.saturating_sub(self.acknowledged.get());
        self.unacknowledged.borrow_mut().drain(..newly as usize);
        self.acknowledged.set(self.acknowledged.get() + newly);
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use futures::channel::mpsc::unbounded;
    use futures::future::join;
    use tokio::io::{DuplexStream, duplex, split};

    use super::*;
    use crate::net::framing::messages;

    async fn carry(ledger: &Ledger<u32>, stream: DuplexStream, got: &RefCell<Vec<u32>>) -> Ending {
        let (reader, mut writer) = split(stream);
        ledger.carry(&mut messages(reader), &mut writer, &|it| got.borrow_mut().push(it)).await
    }

    #[test]
    fn connections_that_break_at_any_byte_lose_and_repeat_nothing() {
        for seed in 0..50 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let [(to_far, near), (to_near, far)] = [unbounded(), unbounded()];
            let (near, far) = (Ledger::new(near), Ledger::new(far));
            let [at_near, at_far]: [RefCell<Vec<u32>>; 2] = Default::default();
            for round in 0..=40 {
                // Each poll moves a bufferful at most, so the connection breaks inside a message.
                let (one, other) = duplex(rng.usize(1..40));
                let mut both =
                    Box::pin(join(carry(&near, one, &at_near), carry(&far, other, &at_far)));
                to_far.unbounded_send(round).unwrap();
                to_near.unbounded_send(100 + round).unwrap();
                for _ in 0..if round < 40 { rng.usize(..8) } else { 2000 } {
                    assert!((&mut both).now_or_never().is_none());
                }
            }
            assert_eq!(at_far.take(), Vec::from_iter(0..=40), "seed {seed}");
            assert_eq!(at_near.take(), Vec::from_iter(100..=140), "seed {seed}");
            assert!(!near.awaits(10) && !far.awaits(10), "seed {seed}: nothing is forgotten");
        }
    }

    #[test]
    fn a_gap_or_an_acknowledgement_of_what_was_never_sent_ends_the_conversation() {
        for (number, received) in [(1, 0), (0, 1)] {
            let (_sender, outgoing) = unbounded::<u32>();
            let message = Ok(Sequenced::Message { number, received, message: 7 });
            let (ledger, mut incoming) = (Ledger::new(outgoing), futures::stream::iter([message]));
            let ending = ledger.read(&mut incoming, &|_| panic!("delivered")).now_or_never();
            assert!(
                matches!(ending, Some(Ending::Final(it)) if it.kind() == ErrorKind::InvalidData)
            );
        }
    }
}
