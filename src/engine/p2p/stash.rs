//! The messages from one peer that no receive has asked for yet.

use std::collections::BTreeMap;

use super::pending::ByTag;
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
    by_tag: ByTag<Arrival>,
    /// The tag of each stashed message, in the order of arrival.
    tags: BTreeMap<u64, u64>,
    arrivals: u64,
}

impl Stash {
    pub fn push(&mut self, arrival: Arrival) {
        self.arrivals += 1;
        self.tags.insert(self.arrivals, arrival.label.tag);
        self.by_tag.0.insert((arrival.label.tag, self.arrivals), arrival);
    }

    /// The label of the oldest message with this tag. With `None`, any tag matches.
    pub fn peek(&self, tag: Option<u64>) -> Option<Label> {
        let tag = tag.or_else(|| self.tags.values().next().copied())?;
        Some(self.by_tag.0[&(tag, self.by_tag.first(tag)?)].label)
    }

    pub fn pop(&mut self, tag: u64) -> Option<Arrival> {
        let (number, arrival) = self.by_tag.pop(tag)?;
        self.tags.remove(&number);
        Some(arrival)
    }

    pub fn drain(&mut self) -> impl Iterator<Item = Arrival> + use<> {
        self.tags.clear();
        self.by_tag.drain().map(|(_, arrival)| arrival)
    }
}
