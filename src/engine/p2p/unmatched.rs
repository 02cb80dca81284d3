//! The receives from one peer that wait for a message with their tag.

use std::collections::{BTreeMap, VecDeque};

use super::pending::Pending;

/// Messages mostly arrive in the order of their receives, and then a queue finds each receive at once. A
/// receive that a message passes over moves to a map, so that no receive is passed over twice.
#[derive(Default)]
pub(super) struct Unmatched {
    /// By tag and serial number. These are older than those in the queue.
    passed_over: BTreeMap<(u64, u64), Pending>,
    queue: VecDeque<Pending>,
}

impl Unmatched {
    #[inline]
    pub fn push(&mut self, call: Pending) {
        self.queue.push_back(call);
    }

    /// Takes the oldest receive with this tag.
    #[inline]
    pub fn pop(&mut self, tag: u64) -> Option<Pending> {
        if !self.passed_over.is_empty()
            && let oldest @ Some(_) = self.take_passed_over(tag, None).next()
        {
            return oldest;
        }
        loop {
            match self.queue.pop_front()? {
                call if call.wait.tag == tag => return Some(call),
                call => self.pass_over(call),
            }
        }
    }

    /// Takes the receives with this tag. With a `serial`, it takes only that receive.
    pub fn withdraw(&mut self, tag: u64, serial: Option<u64>) -> impl Iterator<Item = Pending> {
        std::mem::take(&mut self.queue).into_iter().for_each(|call| self.pass_over(call));
        self.take_passed_over(tag, serial)
    }

    pub fn drain(&mut self) -> impl Iterator<Item = Pending> + use<> {
        let Self { passed_over, queue } = std::mem::take(self);
        passed_over.into_values().chain(queue)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Pending> {
        self.passed_over.values().chain(&self.queue)
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty() && self.passed_over.is_empty()
    }

    fn pass_over(&mut self, call: Pending) {
        self.passed_over.insert((call.wait.tag, call.wait.serial), call);
    }

    fn take_passed_over(&mut self, tag: u64, serial: Option<u64>) -> impl Iterator<Item = Pending> {
        let keys = (tag, serial.unwrap_or(0))..=(tag, serial.unwrap_or(u64::MAX));
        self.passed_over.extract_if(keys, |_, _| true).map(|(_, call)| call)
    }
}
