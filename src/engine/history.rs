//! What a rank has called in one group, kept where the heartbeat can read it at any time.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use crate::call::{CallRecord, Meter, Site, Stats};
use crate::protocol::control::{GroupId, MessageWait, Report};
use crate::protocol::handshake::TrafficClass;
use crate::protocol::signature::Signature;

/// How many calls are kept for the caller to read, even once they are confirmed.
const RECENT_CALLS: usize = 32;

pub(crate) type SharedHistory = Arc<parking_lot::Mutex<CallHistory>>;

#[derive(Default)]
pub(crate) struct CallHistory {
    started: u64,
    finished: u64,
    /// How many calls every member is known to have made alike.
    confirmed: u64,
    /// The latest calls, which include all the unconfirmed ones.
    calls: VecDeque<(Signature, Site)>,
    pub meter: Arc<Meter>,
    pub(super) overran: bool,
    pub(super) message_wait: Option<MessageWait>,
}

impl CallHistory {
    #[inline]
    pub fn start(&mut self, signature: Signature, site: Site) {
        self.started += 1;
        self.calls.push_back((signature, site));
    }

    /// Calls finish in order. One that `synchronised` has heard the same running hash from every
    /// rank, which confirms it and all before it.
    #[inline]
    pub fn finish(&mut self, synchronised: bool) {
        self.finished += 1;
        if synchronised {
            self.confirmed = self.finished;
            while self.calls.len() > self.unconfirmed().max(RECENT_CALLS) {
                self.calls.pop_front();
            }
        }
    }

    #[inline]
    fn unconfirmed(&self) -> usize {
        (self.started - self.confirmed) as usize
    }

    fn latest(&self, count: usize) -> impl ExactSizeIterator<Item = &(Signature, Site)> {
        self.calls.range(self.calls.len().saturating_sub(count)..)
    }

    pub fn stats(&self) -> Stats {
        let recent = self.latest(RECENT_CALLS);
        let numbers = self.started - recent.len() as u64..;
        let record = |(number, &(signature, site))| CallRecord {
            number,
            signature,
            site,
            is_finished: number < self.finished,
        };
        self.meter.stats(self.finished, numbers.zip(recent).map(record).collect())
    }

    pub fn report(&self, group: GroupId, is_parked: bool) -> Report {
        let mut sites = Vec::new();
        let mut indices = BTreeMap::new();
        let mut index_of = |site: Site| {
            *indices.entry(site.key()).or_insert_with(|| {
                sites.push(site.to_string());
                sites.len() as u32 - 1
            })
        };
        let calls =
            self.latest(self.unconfirmed()).map(|&(signature, site)| (signature, index_of(site)));
        let Self { started, finished, overran, message_wait, .. } = *self;
        let traffic = self.meter.class(TrafficClass::Collectives);
        Report {
            group,
            started,
            finished,
            overran,
            unconfirmed: calls.collect(),
            sites,
            message_wait,
            progress: traffic.sent.get().wrapping_add(traffic.received.get()),
            is_parked,
            message_bytes: Vec::new(),
        }
    }
}
