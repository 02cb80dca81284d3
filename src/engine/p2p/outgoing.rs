//! The frames that wait for room on the link to one peer.

use std::collections::VecDeque;
use std::io;

use super::pending::Pending;
use crate::engine::outbox::{EngineEvent, Outbox};
use crate::engine::wire::Wire;
use crate::protocol::frame::Note;

enum Payload {
    None,
    /// The payload is in the buffer of this send, which ends once the payload has gone.
    OfCall(Pending),
    Copied(Vec<u8>),
}

#[derive(Default)]
pub(super) struct Outgoing {
    frames: VecDeque<(Note, Payload)>,
    /// How many of the frames hold a copy of their payload. The sends of those frames have returned.
    copies: usize,
}

impl Outgoing {
    pub fn push(&mut self, note: Note, call: Option<Pending>) {
        self.frames.push_back((note, call.map_or(Payload::None, Payload::OfCall)));
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    #[inline]
    pub fn has_copies(&self) -> bool {
        self.copies > 0
    }

    #[inline]
    pub fn has_payload(&self) -> bool {
        self.frames.iter().any(|(_, payload)| !matches!(payload, Payload::None))
    }

    pub fn calls(&self) -> impl Iterator<Item = &Pending> {
        self.frames.iter().filter_map(|(_, payload)| match payload {
            Payload::OfCall(call) => Some(call),
            _ => None,
        })
    }

    /// Forgets all frames, and returns the unfinished sends among them.
    pub fn drain(&mut self) -> impl Iterator<Item = Pending> + use<> {
        std::mem::take(self).frames.into_iter().filter_map(|(_, payload)| match payload {
            Payload::OfCall(call) => Some(call),
            _ => None,
        })
    }

    /// Copies the eager messages and ends their sends. Returns whether there were any.
    pub fn copy_eager(&mut self, out: &mut Outbox) -> bool {
        let before = self.copies;
        for (note, payload) in self.frames.iter_mut().rev() {
            let copy = match (note, &*payload) {
                (_, Payload::Copied(_)) => break,
                (Note::Eager(_), Payload::OfCall(call)) => call.payload().to_vec(),
                _ => continue,
            };
            self.copies += 1;
            if let Payload::OfCall(call) = std::mem::replace(payload, Payload::Copied(copy)) {
                call.finish(out);
            }
        }
        if before == 0 && self.has_copies() {
            out.emit(EngineEvent::Backlog);
        }
        self.copies > before
    }

    /// Sends more of the first frame, and returns the bytes moved.
    pub fn send(
        &mut self,
        wire: &mut Wire,
        generation: u64,
        out: &mut Outbox,
    ) -> io::Result<usize> {
        let Some((note, payload)) = self.frames.front() else { return Ok(0) };
        let payload = match payload {
            Payload::None => &[],
            Payload::OfCall(call) => call.payload(),
            Payload::Copied(bytes) => &bytes[..],
        };
        let next = &payload[wire.payload_sent()..];
        let (moved, is_done) = wire.send(&note.header(generation), next, payload.len())?;
        match self.frames.pop_front_if(|_| is_done) {
            Some((_, Payload::OfCall(call))) => call.finish(out),
            Some((_, Payload::Copied(_))) => self.copies -= 1,
            _ => {}
        }
        Ok(moved)
    }
}
