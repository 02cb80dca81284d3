//! The messages from one peer that no receive has asked for yet.

use std::collections::BTreeMap;

use crate::protocol::frame::Label;

/// A message that has arrived, or been offered.
pub(super) struct Arrival {
    pub label: Label,
    pub body: Body,
}

pub(super) enum Body {
    Here(Vec<u8>),
    Offered(u64),
}

#[derive(Default)]
pub(super) struct Stash {
    /// By tag and order of arrival.
    by_tag: BTreeMap<(u64, u64), Arrival>,
    /// The tag of each stashed message, in the order of arrival.
    tags: BTreeMap<u64, u64>,
    arrivals: u64,
}

impl Stash {
    pub fn push(&mut self, arrival: Arrival) {
        self.arrivals += 1;
        self.tags.insert(self.arrivals, arrival.label.tag);
        self.by_tag.insert((arrival.label.tag, self.arrivals), arrival);
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.tags.is_empty()
    }

    /// The label of the oldest message with this tag. With `None`, any tag matches.
    pub fn peek(&self, tag: Option<u64>) -> Option<Label> {
        let tag = tag.or_else(|| self.tags.values().next().copied())?;
        self.by_tag.range((tag, 0)..=(tag, u64::MAX)).next().map(|(_, arrival)| arrival.label)
    }

    #[inline]
    pub fn pop(&mut self, tag: u64) -> Option<Arrival> {
        if self.is_empty() {
            return None;
        }
        let ((_, number), arrival) =
            self.by_tag.extract_if((tag, 0)..=(tag, u64::MAX), |_, _| true).next()?;
        self.tags.remove(&number);
        Some(arrival)
    }

    pub fn drain(&mut self) -> impl Iterator<Item = Arrival> + use<> {
        self.tags.clear();
        std::mem::take(&mut self.by_tag).into_values()
    }
}
