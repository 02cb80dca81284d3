//! An unfinished send or receive.

use crate::call::{Buffer, Buffers, Intake, MessageStatus, Received, Site};
use crate::engine::outbox::{Outbox, Waiter};
use crate::error::Error;
use crate::protocol::control::MessageWait;
use crate::protocol::frame::Label;
use crate::reduce::ElementType;

pub(super) struct Pending {
    pub wait: MessageWait,
    pub site: Site,
    pub element: ElementType,
    pub intake: Intake,
    pub buffers: Box<Buffers>,
    pub waiter: Waiter,
}

impl Pending {
    #[inline]
    pub fn finish(self, out: &mut Outbox) {
        out.finish_message(self.wait.serial, self.waiter, Ok(self.buffers));
    }

    pub fn fail(self, error: &Error, out: &mut Outbox) {
        out.finish_message(
            self.wait.serial,
            self.waiter,
            Err(error.context(format_args!("{} failed", self.wait))),
        );
    }

    /// What a send carries.
    #[inline]
    pub fn payload(&self) -> &[u8] {
        self.buffers.input.piece(0, self.buffers.input.len())
    }

    /// What was sent and what this receive asks for, if they differ.
    #[inline]
    pub fn disagreement(&self, label: Label) -> Option<(String, String)> {
        let describe = |bytes: usize| format!("{} x {}", bytes / self.element.size(), self.element);
        if label.element != self.element {
            Some((label.element.to_string(), self.element.to_string()))
        } else if !(self.buffers.output.is_resizable()
            || fits(label, self.buffers.output.len(), self.intake))
        {
            Some((describe(label.bytes), describe(self.buffers.output.len())))
        } else {
            None
        }
    }
}

/// Whether a receive with `room` bytes can take a message of this length.
#[inline]
fn fits(label: Label, room: usize, intake: Intake) -> bool {
    room == label.bytes || room > label.bytes && intake == Intake::AtMost
}

/// Tells the caller which message its call has matched.
#[inline]
pub(super) fn note_match(
    buffers: &mut Buffers,
    source: usize,
    Label { tag, element, bytes }: Label,
) {
    let len = bytes >> element.size().trailing_zeros();
    buffers.received = Received::Message(MessageStatus { source, tag, len, bytes });
}

/// Memory in which the short path can put a message.
pub(in crate::engine) trait Target {
    /// Exactly as many bytes as the message has, if the receive can take it.
    fn room_for(&mut self, label: Label, intake: Intake) -> Option<&mut [u8]>;
}

impl Target for [u8] {
    #[inline(always)]
    fn room_for(&mut self, label: Label, intake: Intake) -> Option<&mut [u8]> {
        fits(label, self.len(), intake).then(|| &mut self[..label.bytes])
    }
}

impl Target for Buffer {
    #[inline(always)]
    fn room_for(&mut self, label: Label, intake: Intake) -> Option<&mut [u8]> {
        if self.is_resizable() {
            self.resize(label.bytes).ok()?;
        }
        self.whole_mut()?.room_for(label, intake)
    }
}
