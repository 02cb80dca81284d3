//! The frames that wait for room on the link to one peer.

use std::collections::{BTreeMap, VecDeque};
use std::io;

use super::pending::Pending;
use crate::engine::outbox::{EngineEvent, Outbox};
use crate::engine::wire::Wire;
use crate::protocol::frame::Note;

enum Payload {
    None,
    /// The payload is in the buffer of the send with this serial number. That send ends once the
    /// payload has gone.
    OfCall(u64),
    Copied(Vec<u8>),
}

#[derive(Default)]
pub(super) struct Outgoing {
    frames: VecDeque<(Note, Payload)>,
    /// How many of the frames hold a copy of their payload. The sends of those frames have returned.
    copies: usize,
}

impl Outgoing {
    pub fn push(&mut self, note: Note, call: Option<u64>) {
        self.frames.push_back((note, call.map_or(Payload::None, Payload::OfCall)));
    }

    pub fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    pub fn has_copies(&self) -> bool {
        self.copies > 0
    }

    /// Copies the eager messages and ends their sends. Returns whether there were any.
    pub fn copy_eager(&mut self, calls: &mut BTreeMap<u64, Pending>, out: &mut Outbox) -> bool {
        let before = self.copies;
        for frame in self.frames.iter_mut().rev() {
            match frame {
                (_, Payload::Copied(_)) => break,
                (Note::Eager(_), Payload::OfCall(serial)) => {
                    let Some(call) = calls.remove(serial) else { continue };
                    frame.1 = Payload::Copied(call.payload().to_vec());
                    self.copies += 1;
                    call.finish(out);
                }
                _ => {}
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
        calls: &mut BTreeMap<u64, Pending>,
        out: &mut Outbox,
    ) -> io::Result<usize> {
        let Some((note, payload)) = self.frames.front() else { return Ok(0) };
        let payload = match payload {
            Payload::None => &[],
            Payload::OfCall(serial) => {
                let answered_twice = || io::Error::other("a message was answered out of turn");
                calls.get(serial).ok_or_else(answered_twice)?.payload()
            }
            Payload::Copied(bytes) => &bytes[..],
        };
        let next = &payload[wire.payload_sent()..];
        let (moved, is_done) = wire.send(&note.header(generation), next, payload.len())?;
        match self.frames.pop_front_if(|_| is_done) {
            Some((_, Payload::OfCall(serial))) => {
                calls.remove(&serial).into_iter().for_each(|call| call.finish(out))
            }
            Some((_, Payload::Copied(_))) => self.copies -= 1,
            _ => {}
        }
        Ok(moved)
    }
}
