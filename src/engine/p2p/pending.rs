//! An unfinished send or receive, and the queues in which receives meet messages.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::call::{Buffers, Intake, MessageStatus, Received, Site, Ticket};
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
    /// Tells whether a future is being awaited.
    pub ticket: Option<Arc<Ticket>>,
    /// For a blocking call, the rank's count of calls when it was made.
    pub calls_made: u64,
}

impl Pending {
    pub fn finish(self, out: &mut Outbox) {
        out.finish(self.waiter, Ok(self.buffers));
    }

    pub fn fail(self, error: &Error, out: &mut Outbox) {
        out.finish(self.waiter, Err(error.context(format_args!("{} failed", self.wait))));
    }

    /// What a send carries.
    pub fn payload(&self) -> &[u8] {
        self.buffers.input.piece(0, self.buffers.input.len())
    }

    /// Notes for the caller which message this call has matched.
    pub fn note_match(&mut self, source: usize, Label { tag, element, bytes }: Label) {
        let status = MessageStatus { source, tag, len: bytes / element.size(), bytes };
        self.buffers.received = Received::Message(status);
    }

    /// What was sent and what this receive asks for, if they differ.
    pub fn disagreement(&self, label: Label) -> Option<(String, String)> {
        let output = &self.buffers.output;
        if label.element != self.element {
            return Some((label.element.to_string(), self.element.to_string()));
        }
        let describe = |bytes: usize| format!("{} x {}", bytes / self.element.size(), self.element);
        let fits = output.is_resizable()
            || output.len() == label.bytes
            || output.len() > label.bytes && self.intake == Intake::AtMost;
        (!fits).then(|| (describe(label.bytes), describe(output.len())))
    }
}

/// A queue for each tag. Entries are keyed by tag and by a number that grows.
pub(super) struct ByTag<T>(pub BTreeMap<(u64, u64), T>);

impl<T> Default for ByTag<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> ByTag<T> {
    /// The number of the oldest entry with this tag.
    pub fn first(&self, tag: u64) -> Option<u64> {
        self.0.range((tag, 0)..=(tag, u64::MAX)).next().map(|(&(_, number), _)| number)
    }

    pub fn pop(&mut self, tag: u64) -> Option<(u64, T)> {
        let number = self.first(tag)?;
        self.0.remove(&(tag, number)).map(|entry| (number, entry))
    }

    /// Takes every entry, with its number.
    pub fn drain(&mut self) -> impl Iterator<Item = (u64, T)> + use<T> {
        std::mem::take(&mut self.0).into_iter().map(|((_, number), entry)| (number, entry))
    }
}
