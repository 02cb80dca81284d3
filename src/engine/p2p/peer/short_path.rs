//! The *short path* of an eager message goes straight between the caller's slice and the link, past all
//! queues. A call that does not finish on it must be [submitted](Exchange::submit) before anything else
//! happens to the exchange, and then goes on from where it is.

use std::io;

use super::{Exchange, LOOKAHEAD_BYTES, MAX_EAGER_BYTES, cost};
use crate::call::{Envelope, Posting};
use crate::engine::outbox::Outbox;
use crate::engine::p2p::pending::Target;
use crate::protocol::frame::{HEADER_BYTES, Header, Label, Note};
use crate::reduce;

/// A blocking send writes to shared memory in pieces of this size. Its receiver is likely to be waiting, and
/// can then copy one piece while we write the next.
const PIECE_BYTES: usize = 16 * 1024;

impl Exchange {
    /// Says whether the whole message has gone. Sends that are not blocking tend to come several in a row.
    #[inline(always)]
    pub fn send_now(
        &mut self,
        &Envelope { tag, element, .. }: &Envelope,
        payload: &[u8],
        is_blocking: bool,
    ) -> bool {
        let label = Label { tag, element, bytes: payload.len() };
        let is_plain = self.is_plain() && self.may_be_eager(label);
        let Some(wire) = self.wire.as_mut().filter(|_| is_plain) else { return false };
        let header = Note::Eager(label).header(self.generation);
        let most = if is_blocking && self.is_in_memory { PIECE_BYTES } else { usize::MAX };
        loop {
            let rest = &payload[wire.payload_sent()..];
            match wire.send(&header, &rest[..rest.len().min(most)], payload.len()) {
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
        if !is_blocking {
            wire.expect_send();
        }
        self.sent += cost(label);
        true
    }

    /// Takes the next frame if that is the eager message which the receive asks for, and returns its label.
    /// It tells `goes_on` the bytes that each attempt has moved. No other receive may be waiting.
    #[inline(always)]
    pub fn receive_now(
        &mut self,
        posting: &Posting,
        target: &mut (impl Target + ?Sized),
        goes_on: impl FnMut(usize) -> bool,
        out: &mut Outbox,
    ) -> Option<Label> {
        if !(self.is_plain() && self.stash.is_empty() && self.incoming.is_none()) {
            return None;
        }
        self.read_ahead_from = None;
        let label = self.receive_next(posting, target, goes_on).unwrap_or_else(|error| {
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
        Some(label)
    }

    /// The header stays in the wire until the whole frame has been read.
    #[inline(always)]
    fn receive_next(
        &mut self,
        &Posting { envelope: Envelope { tag, element, .. }, intake }: &Posting,
        target: &mut (impl Target + ?Sized),
        mut goes_on: impl FnMut(usize) -> bool,
    ) -> io::Result<Option<Label>> {
        let Some(wire) = &mut self.wire else { return Ok(None) };
        let generation = self.generation;
        let wanted = |header: &Header| {
            Note::eager_label(header, generation, tag, element)
                .filter(|it| it.bytes <= MAX_EAGER_BYTES)
        };
        while wire.header().is_none() {
            let land = |header: &Header, rest: &[u8]| {
                let label = wanted(header)?;
                let payload = rest.get(..label.bytes)?;
                reduce::copy(target.room_for(label, intake)?, payload);
                Some(payload.len())
            };
            let moved = match wire.receive_whole(LOOKAHEAD_BYTES, land)? {
                Some(0) => 0,
                Some(moved) => {
                    goes_on(moved);
                    return Ok(Some(Label { tag, element, bytes: moved - HEADER_BYTES }));
                }
                None => wire.receive_header(LOOKAHEAD_BYTES, false)?,
            };
            if !goes_on(moved) {
                return Ok(None);
            }
        }
        let Some(label) = wire.header().and_then(wanted) else { return Ok(None) };
        let Some(room) = target.room_for(label, intake) else { return Ok(None) };
        while wire.landed() < label.bytes {
            if !goes_on(wire.receive(&mut room[wire.landed()..], None)?) {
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
