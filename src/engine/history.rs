//! What a rank has called in one group, kept where the heartbeat can read it at any time.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use parking_lot::Mutex;

use crate::call::{CallRecord, Meter, Site, Stats};
use crate::protocol::control::{GroupId, MessageWait, Report};
use crate::protocol::handshake::TrafficClass;
use crate::protocol::signature::Signature;

/// How many calls are kept for the caller to read, even once they are confirmed.
const RECENT_CALLS: usize = 32;

pub(crate) type SharedHistory = Arc<CallHistory>;

/// One thread at a time writes it. A call's end is noted without the lock, which would take a
/// sixth of a small call's time.
#[derive(Default)]
pub(crate) struct CallHistory {
    pub(super) log: Mutex<Log>,
    finished: AtomicU64,
    /// How many calls every member is known to have made alike.
    confirmed: AtomicU64,
    pub meter: Arc<Meter>,
}

#[derive(Default)]
pub(super) struct Log {
    started: u64,
    /// The latest calls, which include all the unconfirmed ones.
    calls: VecDeque<(Signature, Site)>,
    pub overran: bool,
    pub message_wait: Option<MessageWait>,
}

impl Log {
    fn latest(&self, count: usize) -> impl ExactSizeIterator<Item = &(Signature, Site)> {
        self.calls.range(self.calls.len().saturating_sub(count)..)
    }
}

impl CallHistory {
    #[inline]
    pub fn start(&self, signature: Signature, site: Site) {
        let log = &mut *self.log.lock();
        log.started += 1;
        log.calls.push_back((signature, site));
        while log.calls.len() > self.unconfirmed(log).max(RECENT_CALLS) {
            log.calls.pop_front();
        }
    }

    /// Calls finish in order. One that `synchronised` has heard the same running hash from every
    /// rank, which confirms it and all before it.
    #[inline]
    pub fn finish(&self, synchronised: bool) {
        let finished = self.finished() + 1;
        self.finished.store(finished, Release);
        if synchronised {
            self.confirmed.store(finished, Release);
        }
    }

    #[inline]
    pub fn finished(&self) -> u64 {
        self.finished.load(Acquire)
    }

    #[inline]
    fn unconfirmed(&self, log: &Log) -> usize {
        (log.started - self.confirmed.load(Acquire)) as usize
    }

    pub fn stats(&self) -> Stats {
        let log = self.log.lock();
        let (recent, finished) = (log.latest(RECENT_CALLS), self.finished());
        let numbers = log.started - recent.len() as u64..;
        let record = |(number, &(signature, site))| CallRecord {
            number,
            signature,
            site,
            is_finished: number < finished,
        };
        self.meter.stats(finished, numbers.zip(recent).map(record).collect())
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
        let log = self.log.lock();
        let calls = log
            .latest(self.unconfirmed(&log))
            .map(|&(signature, site)| (signature, index_of(site)));
        let Log { started, overran, message_wait, .. } = *log;
        let traffic = self.meter.class(TrafficClass::Collectives);
        Report {
            group,
            started,
            finished: self.finished(),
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
