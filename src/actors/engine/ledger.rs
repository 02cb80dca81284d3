//! What a rank has called in one group, kept where the heartbeat can read it at any time.

use std::collections::{BTreeMap, VecDeque};

use crate::call::Site;
use crate::protocol::control::{GroupId, MessageWait, Report};
use crate::protocol::signature::Signature;

#[derive(Default)]
pub(crate) struct Ledger {
    started: u64,
    finished: u64,
    unconfirmed: VecDeque<(Signature, Site)>,
    pub(super) overran: bool,
    pub(super) message_wait: Option<MessageWait>,
}

impl Ledger {
    #[inline]
    pub(super) fn start(&mut self, signature: Signature, site: Site) {
        self.started += 1;
        self.unconfirmed.push_back((signature, site));
    }

    /// Calls finish in order. One that `synchronised` has heard the same running hash from every
    /// rank, which confirms it and all before it.
    #[inline]
    pub(super) fn finish(&mut self, synchronised: bool) {
        self.finished += 1;
        while synchronised && self.unconfirmed.len() as u64 > self.started - self.finished {
            self.unconfirmed.pop_front();
        }
    }

    pub fn report(&self, group: GroupId) -> Report {
        let mut sites = Vec::new();
        let mut indices = BTreeMap::new();
        let mut index_of = |site: Site| {
            *indices.entry(site).or_insert_with(|| {
                sites.push(format!("{}:{}", site.file(), site.line()));
                sites.len() as u32 - 1
            })
        };
        let calls = self.unconfirmed.iter().map(|&(signature, site)| (signature, index_of(site)));
        let Self { started, finished, overran, message_wait, .. } = *self;
        Report {
            group,
            started,
            finished,
            overran,
            unconfirmed: calls.collect(),
            sites,
            message_wait,
        }
    }
}
