//! The probes, and the receives from any rank or with any tag, that wait for a message.
//!
//! These *wildcards* match only messages that are in a stash. So a receive that names both the source and
//! the tag gets a message first.

use std::collections::{BTreeMap, BTreeSet};

use super::pending::Pending;
use crate::call::Pattern;

#[derive(Default)]
pub(super) struct Wildcards {
    /// By serial number.
    calls: BTreeMap<u64, (Pattern, Pending)>,
    by_pattern: BTreeSet<(Pattern, u64)>,
}

impl Wildcards {
    pub fn insert(&mut self, pattern: Pattern, call: Pending) {
        self.by_pattern.insert((pattern, call.wait.serial));
        self.calls.insert(call.wait.serial, (pattern, call));
    }

    pub fn remove(&mut self, serial: u64) -> Option<Pending> {
        let (pattern, call) = self.calls.remove(&serial)?;
        self.by_pattern.remove(&(pattern, serial));
        Some(call)
    }

    pub fn drain(&mut self) -> impl Iterator<Item = Pending> + use<> {
        std::mem::take(self).calls.into_values().map(|(_, call)| call)
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.calls.is_empty()
    }

    pub fn len(&self) -> usize {
        self.calls.len()
    }

    pub fn calls(&self) -> impl Iterator<Item = &Pending> {
        self.calls.values().map(|(_, call)| call)
    }

    /// The serial numbers of the wildcards with exactly this pattern, oldest first.
    pub fn with_pattern(&self, pattern: Pattern) -> impl Iterator<Item = u64> {
        self.by_pattern.range((pattern, 0)..=(pattern, u64::MAX)).map(|&(_, serial)| serial)
    }

    /// The serial numbers of the wildcards with exactly this source, whatever their tag.
    pub fn with_source(&self, source: Option<usize>) -> impl Iterator<Item = u64> {
        let all_tags = ((source, None), 0)..=((source, Some(u64::MAX)), u64::MAX);
        self.by_pattern.range(all_tags).map(|&(_, serial)| serial)
    }

    /// Whether any wildcard could match a message from `peer`.
    pub fn listen_to(&self, peer: usize) -> bool {
        !self.is_empty()
            && self.with_source(None).chain(self.with_source(Some(peer))).next().is_some()
    }

    /// The oldest wildcard that matches a message from `peer` with `tag`.
    pub fn oldest_for(&self, peer: usize, tag: u64) -> Option<u64> {
        let patterns = [None, Some(peer)].map(|source| [(source, None), (source, Some(tag))]);
        patterns.into_iter().flatten().filter_map(|it| self.with_pattern(it).next()).min()
    }
}
