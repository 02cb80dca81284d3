//! Records the calls that a rank has made in one group. The record is outside the engine's lock, so that
//! a heartbeat can read it at any time.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use parking_lot::Mutex;

use super::members::Members;
use super::timer::Timer;
use crate::call::{CallRecord, Site, Stats, crossed};
use crate::protocol::collective::Flow;
use crate::protocol::control::{MessageWait, Need, Report};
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
    pub timer: Timer,
}

#[derive(Default)]
pub(super) struct Log {
    started: u64,
    /// The latest calls, which include all the unconfirmed ones.
    calls: Vec<(Signature, Site)>,
    pub overran: bool,
    /// The last send or receive, and how many collectives had started by then.
    last_message: Option<((MessageWait, Site), u64)>,
}

impl Log {
    pub fn note_message(&mut self, message: (MessageWait, Site)) {
        self.last_message = Some((message, self.started));
    }

    fn latest(&self, count: usize) -> impl ExactSizeIterator<Item = &(Signature, Site)> {
        self.calls[self.calls.len().saturating_sub(count)..].iter()
    }
}

impl CallHistory {
    pub fn new(timer: Timer) -> Self {
        let (log, finished, confirmed) = Default::default();
        Self { log, finished, confirmed, timer }
    }

    #[inline(always)]
    pub fn start(&self, signature: Signature, site: Site) {
        let log = &mut *self.log.lock();
        log.started += 1;
        // Old calls are dropped in batches, which is quicker than one at a time.
        if log.calls.len() == log.calls.capacity() {
            self.forget_old(log);
        }
        log.calls.push((signature, site));
        if self.timer.is_due(log.started - 1, signature.len) {
            self.time_latest(log);
        }
    }

    /// It takes the call from the log, so that the calls which are not timed need not pass it on.
    #[cold]
    #[inline(never)]
    fn time_latest(&self, log: &Log) {
        if let Some(&(signature, site)) = log.calls.last() {
            self.timer.start(log.started - 1, signature, site);
        }
    }

    #[cold]
    fn forget_old(&self, log: &mut Log) {
        let kept = self.unconfirmed(log).max(RECENT_CALLS);
        crossed("RECENT_CALLS", log.calls.len() > kept);
        log.calls.drain(..log.calls.len().saturating_sub(kept));
        log.calls.reserve(kept);
    }

    /// Notes that the oldest unfinished call has finished. A call that `synchronised` has heard the same
    /// running hash from every rank, which confirms that call and all calls before it.
    #[inline]
    pub fn finish(&self, synchronised: bool) {
        let finished = self.finished() + 1;
        self.timer.end(finished - 1, None);
        self.finished.store(finished, Release);
        if synchronised {
            self.confirmed.store(finished, Release);
        }
    }

    #[inline]
    pub fn finished(&self) -> u64 {
        self.finished.load(Acquire)
    }

    /// As [`Timer::set_waiting`]. Without a time, it reads the clock.
    #[inline(never)]
    pub fn set_waiting(&self, waits: bool, sleeps: bool, now: Option<Duration>) {
        let unfinished = || self.finished()..self.log.lock().started;
        self.timer.set_waiting(waits, sleeps, now.unwrap_or_else(|| self.timer.now()), unfinished);
    }

    /// The group's calls count as waiting until the result is dropped.
    #[cfg(feature = "federated")]
    pub fn waiting(&self) -> impl Drop {
        struct Waiting<'a>(&'a CallHistory);
        impl Drop for Waiting<'_> {
            fn drop(&mut self) {
                self.0.set_waiting(false, false, None);
            }
        }
        self.set_waiting(true, true, None);
        Waiting(self)
    }

    #[inline]
    fn unconfirmed(&self, log: &Log) -> usize {
        (log.started - self.confirmed.load(Acquire)) as usize
    }

    pub fn stats(&self) -> Stats {
        let log = self.log.lock();
        let (recent, finished) = (log.latest(RECENT_CALLS), self.finished());
        let (numbers, now) = (log.started - recent.len() as u64.., self.timer.now());
        let record = |(number, &(signature, site))| CallRecord {
            number,
            signature,
            site,
            is_finished: number < finished,
            time: self.timer.time_of(number, now),
        };
        self.timer.meter.stats(finished, numbers.zip(recent).map(record).collect(), now)
    }

    /// How many calls there have been, and the last of them.
    pub fn last_call(&self) -> Option<(u64, String)> {
        let log = self.log.lock();
        let text = match log.last_message {
            Some(((wait, site), started)) if started == log.started => format!("{wait} at {site}"),
            _ => log
                .calls
                .last()
                .map(|(call, site)| format!("#{} {call} at {site}", log.started - 1))?,
        };
        Some((log.started + log.last_message.map_or(0, |((wait, _), _)| wait.serial + 1), text))
    }

    pub fn report(&self, members: &Members) -> Report {
        let mut sites = Vec::new();
        let mut indices = BTreeMap::new();
        let mut index_of = |site: Site| {
            *indices.entry(site.key()).or_insert_with(|| {
                sites.push(site.to_string());
                sites.len() as u32 - 1
            })
        };
        let log = self.log.lock();
        // Reports come several times a second.
        self.timer.resume_at(log.started);
        let calls = log
            .latest(self.unconfirmed(&log))
            .map(|&(signature, site)| (signature, index_of(site)));
        let (Log { started, overran, .. }, finished) = (&*log, self.finished());
        let present = log.latest((started - finished) as usize).next();
        let traffic = self.timer.meter.class(TrafficClass::Collectives);
        Report {
            group: members.group,
            started: *started,
            finished,
            overran: *overran,
            unconfirmed: calls.collect(),
            sites,
            need: present.map_or(Need::Unknown, |(call, _)| need(call, members)),
            progress: traffic.sent.get().wrapping_add(traffic.received.get()),
            ..Report::default()
        }
    }
}

fn need(call: &Signature, members: &Members) -> Need {
    let root = call.root as usize;
    match (call.kind.describe().flow, root == members.rank) {
        (Flow::AmongAll, _) | (Flow::ToRoot, true) => Need::Everyone,
        (Flow::FromRoot, false) => members.world_ranks.get(root).map_or(Need::Unknown, Need::Rank),
        (Flow::FromRoot, true) | (Flow::ToRoot, false) => Need::Unknown,
    }
}
