//! The calls of a traced rank, from when the engine begins them until they are sent to the coordinator.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::Site;
use crate::error::Error;
use crate::protocol::control::MessageWait;
use crate::protocol::signature::Signature;
use crate::protocol::trace::{self, Calls, Label, Nanos, nanos};

/// The most calls under way that a piece shows.
const MAX_OPEN: usize = 64;

/// All of a rank's groups write to one journal, and so do the groups that take over from them.
#[derive(Default)]
pub(crate) struct Journal(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    open: BTreeMap<(u64, CallId), Entry>,
    ended: VecDeque<Entry>,
    capacity: usize,
    /// How many calls have ended and are no longer in `ended`.
    gone: u64,
    /// Whether a call has begun since calls were last taken.
    has_begun: bool,
}

/// The group in which a call is made.
pub(crate) struct Venue {
    pub generation: u64,
    pub size: usize,
    /// What follows the name of each call, if this is a sub-group.
    pub suffix: String,
}

/// A collective's number, or the serial number of a send or receive.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum CallId {
    Collective(u64),
    Message(u64),
}

#[derive(Clone, Copy)]
pub(crate) enum Subject {
    Collective(u64, Signature),
    Message(MessageWait),
}

#[derive(Clone)]
struct Entry {
    venue: Arc<Venue>,
    subject: Subject,
    site: Site,
    start: Nanos,
    end: Nanos,
    /// The time that the group has waited during the call. Until the end, it is the group's total at the start.
    idle: Nanos,
    error: Option<Error>,
}

impl Journal {
    /// From now on, the oldest call is dropped whenever more than `capacity` wait to be taken.
    pub fn limit(&self, capacity: usize) {
        self.0.lock().capacity = capacity;
    }

    /// `waited` is the group's total of waiting so far.
    pub fn begin(
        &self,
        venue: &Arc<Venue>,
        subject: Subject,
        site: Site,
        now: Duration,
        waited: Duration,
    ) {
        let id = match subject {
            Subject::Collective(number, _) => CallId::Collective(number),
            Subject::Message(wait) => CallId::Message(wait.serial),
        };
        let (start, idle, entries) = (nanos(now), nanos(waited), &mut *self.0.lock());
        let entry =
            Entry { venue: venue.clone(), subject, site, start, end: start, idle, error: None };
        entries.open.insert((venue.generation, id), entry);
        entries.has_begun = true;
    }

    pub fn end(
        &self,
        venue: &Venue,
        id: CallId,
        error: Option<&Error>,
        now: Duration,
        waited: Duration,
    ) {
        let entries = &mut *self.0.lock();
        let Some(entry) = entries.open.remove(&(venue.generation, id)) else { return };
        if entries.ended.len() >= entries.capacity && entries.ended.pop_front().is_some() {
            entries.gone += 1;
        }
        let idle = nanos(waited) - entry.idle;
        entries.ended.push_back(Entry { end: nanos(now), idle, error: error.cloned(), ..entry });
    }

    /// Takes the oldest calls that have ended, up to `count`. Returns `None` if there is no news.
    pub fn take(&self, count: usize) -> Option<Calls> {
        let mut entries = self.0.lock();
        let count = count.min(entries.ended.len());
        if !std::mem::take(&mut entries.has_begun) && count == 0 {
            return None;
        }
        let ended = Vec::from_iter(entries.ended.drain(..count));
        let open = Vec::from_iter(entries.open.values().take(MAX_OPEN).cloned());
        let earlier = entries.gone;
        entries.gone += count as u64;
        // Making the texts takes a while, and calls must not wait for that.
        drop(entries);

        let (mut labels, mut known) = (Vec::new(), HashMap::new());
        let mut convert = |entry: Entry| {
            let Entry { start, end, idle, .. } = entry;
            let (number, key) = match entry.subject {
                Subject::Collective(number, signature) => (number, Ok(signature.key())),
                Subject::Message(wait) => (0, Err((wait.peer, wait.tag, wait.is_send))),
            };
            let mut add = || {
                labels.push(entry.label());
                labels.len() as u16 - 1
            };
            let label = match entry.error {
                Some(_) => add(),
                None => *known
                    .entry((entry.venue.generation, key, entry.site.key()))
                    .or_insert_with(add),
            };
            trace::Call { label, number, start, end, idle }
        };
        let [ended, open] = [ended, open].map(|it| it.into_iter().map(&mut convert).collect());
        Some(Calls { earlier, labels, ended, open })
    }
}

impl Entry {
    fn label(&self) -> Label {
        let Venue { generation, size, ref suffix } = *self.venue;
        let (name, group) = match self.subject {
            Subject::Collective(_, call) => (format!("{call}{suffix}"), Some((generation, size))),
            Subject::Message(wait) => (format!("{wait}{suffix}"), None),
        };
        Label {
            name,
            source: self.site.to_string(),
            group,
            error: self.error.as_ref().map(Into::into),
        }
    }
}
