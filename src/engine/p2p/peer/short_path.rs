//! The *short path* of an eager message goes straight between the caller's slice and the link, past all
//! queues. A call that does not finish on it must be [submitted](Exchange::submit) before anything else
//! happens to the exchange, and then goes on from where it is.

use std::io;

use super::{Exchange, LOOKAHEAD_BYTES, MAX_EAGER_BYTES, cost};
use crate::call::{Envelope, Posting};
use crate::engine::outbox::Outbox;
use crate::engine::p2p::pending::fits;
use crate::protocol::frame::{Label, Note};

impl Exchange {
    /// Says whether the whole message has gone.
    #[inline(always)]
    pub fn send_now(&mut self, &Envelope { tag, element, .. }: &Envelope, payload: &[u8]) -> bool {
        let label = Label { tag, element, bytes: payload.len() };
        let is_plain = self.is_plain() && self.may_be_eager(label);
        let Some(wire) = self.wire.as_mut().filter(|_| is_plain) else { return false };
        let header = Note::Eager(label).header(self.generation);
        loop {
            match wire.send(&header, &payload[wire.payload_sent()..], payload.len()) {
                Ok((_, true)) => break,
                Ok((0, false)) => return false,
                Ok(_) => {}
                Err(error) => {
                    self.cannot_send = true;
                    self.note_trouble(Err(error));
                    return false;
                }
            }
        }
        self.sent += cost(label);
        true
    }

    /// Takes the next frame if that is the eager message which the receive asks for, and returns its length.
    /// It tells `goes_on` the bytes that each attempt has moved. No other receive may be waiting.
    #[inline(always)]
    pub fn receive_now(
        &mut self,
        posting: &Posting,
        buffer: &mut [u8],
        goes_on: impl FnMut(usize) -> bool,
        out: &mut Outbox,
    ) -> Option<usize> {
        if !(self.is_plain() && self.stash.is_empty() && self.incoming.is_none()) {
            return None;
        }
        self.read_ahead_from = None;
        let label = self.receive_next(posting, buffer, goes_on).unwrap_or_else(|error| {
            self.cannot_receive = true;
            self.note_trouble(Err(error));
            None
        })?;
        self.meter.taken.add(1);
        self.received += cost(label);
        self.clear(label);
        if !self.outgoing.is_empty() {
            self.send(out);
        }
        Some(label.bytes)
    }

    /// The header stays in the wire until the whole frame has been read.
    #[inline(always)]
    fn receive_next(
        &mut self,
        &Posting { envelope: Envelope { tag, element, .. }, intake }: &Posting,
        buffer: &mut [u8],
        mut goes_on: impl FnMut(usize) -> bool,
    ) -> io::Result<Option<Label>> {
        let Some(wire) = &mut self.wire else { return Ok(None) };
        while wire.header().is_none() {
            if !goes_on(wire.receive_header(LOOKAHEAD_BYTES, false)?) {
                return Ok(None);
            }
        }
        let is_wanted =
            |label: &Label| label.bytes <= MAX_EAGER_BYTES && fits(*label, buffer.len(), intake);
        let label =
            wire.header().and_then(|it| Note::eager_label(it, self.generation, tag, element));
        let Some(label) = label.filter(is_wanted) else { return Ok(None) };
        while wire.landed() < label.bytes {
            if !goes_on(wire.receive(&mut buffer[wire.landed()..label.bytes], None)?) {
                return Ok(None);
            }
        }
        wire.finish_receive();
        Ok(Some(label))
    }

    #[inline(always)]
    fn is_plain(&self) -> bool {
        !(self.cannot_send || self.cannot_receive)
            && self.parting.is_none()
            && self.outgoing.is_empty()
    }
}
