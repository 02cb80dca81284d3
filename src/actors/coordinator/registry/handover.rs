//! Hands a running job over to a coordinator in another rank, so that this coordinator's process can exit.
//!
//! 1. The coordinator stops handling messages, and sends the job's state to one rank, the *heir*.
//! 2. The heir starts a coordinator from that state, and answers with its address.
//! 3. The old coordinator tells every rank to attach at that address, and stops once they have heard.
//!
//! If the heir declines or is slow, the old coordinator handles the messages that it has held back, and
//! then asks another rank. No rank learns a new address before the old coordinator has given the job up,
//! so only one coordinator ever acts for the job. The ranks' links and calls are not touched.

use std::io;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tracing::{info, warn};

use super::{ConnectionId, Job, Latest, Output, Registry};
use crate::config::MAX_TIMEOUT;
use crate::protocol::control::{MAX_MESSAGE_BYTES, Move, ToCoordinator, ToRank};
use crate::protocol::value;

/// The pause before the first offer. When a job ends, its other ranks usually leave within this time. Each
/// further pause is longer by as much.
const PAUSE: Duration = Duration::from_millis(200);

/// What the heir's coordinator starts from.
#[derive(Serialize, Deserialize)]
pub(crate) struct Snapshot {
    /// The coordinator's running time, on which the job's times are measured.
    pub now: Duration,
    pub coordinator: u64,
    last_job: u64,
    latest: Latest,
    job: Job,
}

/// A coordinator's search for an heir.
#[derive(Default)]
pub(super) struct Retirement {
    next_offer: Duration,
    /// How many offers there have been. The possible heirs take turns.
    offers: u32,
    offer: Option<Offer>,
    /// The ranks that have been told the new address, and until when we wait for them to hear it. A rank
    /// whose network has an outage can learn the address from nobody else.
    told: (Vec<ConnectionId>, Duration),
}

struct Offer {
    job: u64,
    heir: usize,
    expiry: Duration,
    /// The messages and disconnections that have come since the snapshot.
    held: Vec<(ConnectionId, io::Result<ToCoordinator>)>,
}

impl Registry {
    /// From now on, hands over whichever job is running.
    pub fn retire(&mut self, now: Duration) {
        self.retirement
            .get_or_insert(Retirement { next_offer: now + PAUSE, ..Retirement::default() });
    }

    /// Whether some rank may not have heard yet that its job has been handed over.
    pub fn is_handing_over(&self, now: Duration) -> bool {
        let Some(Retirement { told: (ranks, until), .. }) = &self.retirement else { return false };
        now < *until && ranks.iter().any(|id| self.seats.contains_key(id))
    }

    /// Whether the job must not change, because an heir may be starting from its snapshot.
    pub(super) fn is_offering(&self) -> bool {
        self.retirement.as_ref().is_some_and(|it| it.offer.is_some())
    }

    pub(super) fn review_retirement(&mut self, now: Duration) {
        let Some(retirement) = &mut self.retirement else { return };
        match &retirement.offer {
            Some(offer) if now >= offer.expiry => self.end_offer(None, now),
            None if now >= retirement.next_offer => self.make_offer(now),
            _ => {}
        }
    }

    fn make_offer(&mut self, now: Duration) {
        let is_simple = self.recoveries.is_empty() && self.jobs.len() == 1;
        let (Some(retirement), Some((&id, job))) =
            (&mut self.retirement, self.jobs.iter_mut().next())
        else {
            return;
        };
        let Some(latest) =
            self.latest.get(&job.lineage.root).filter(|it| is_simple && it.job == id)
        else {
            return;
        };
        let heirs = Vec::from_iter(job.possible_heirs());
        if heirs.is_empty() || !job.is_at_rest() {
            return;
        }
        let heir = heirs[retirement.offers as usize % heirs.len()];
        retirement.offers += 1;
        let (coordinator, last_job, latest) = (self.terms.id, self.last_job, latest.clone());
        let snapshot = Snapshot { now, coordinator, last_job, latest, job: std::mem::take(job) };
        let bytes = value::encode(&snapshot);
        *job = snapshot.job;
        let Some(bytes) = bytes.ok().filter(|it| it.len() < MAX_MESSAGE_BYTES - 1024) else {
            retirement.next_offer = Duration::MAX;
            return warn!("the group is too large to hand its coordinator over");
        };
        job.send(heir, ToRank::Inherit { offer: retirement.offers, snapshot: bytes });
        self.outputs.append(&mut job.outputs);
        // The ranks get no heartbeats meanwhile, so the offer must end well before they give us up.
        let expiry = now + job.founder().liveness_timeout / 5;
        retirement.offer = Some(Offer { job: id, heir, expiry, held: Vec::new() });
    }

    /// Takes an input that arrives during an offer.
    pub(super) fn hold(
        &mut self,
        id: ConnectionId,
        input: io::Result<ToCoordinator>,
        now: Duration,
    ) {
        let Some(Retirement { offer: Some(offer), offers, .. }) = &mut self.retirement else {
            return;
        };
        let is_heir = self.seats.get(&id) == Some(&(offer.job, offer.heir));
        let answer = match &input {
            Ok(ToCoordinator::Inherited { offer, address }) if offer == offers => {
                Some(address.clone())
            }
            Ok(_) => None,
            Err(_) => Some(None),
        };
        offer.held.push((id, input));
        if let Some(address) = answer.filter(|_| is_heir) {
            self.end_offer(address, now);
        }
    }

    /// `address` is that of the heir's coordinator, if the heir has accepted.
    fn end_offer(&mut self, address: Option<String>, now: Duration) {
        let Some(retirement) = &mut self.retirement else { return };
        let Some(Offer { job, heir, held, .. }) = retirement.offer.take() else { return };
        retirement.next_offer = now + PAUSE * retirement.offers;
        if let Some(address) = address
            && let Some(mut job) = self.jobs.remove(&job)
        {
            info!("handed the coordinator over to rank {heir}");
            retirement.told = (job.relocate(heir, &address), now + job.founder().liveness_timeout);
            self.outputs.append(&mut job.outputs);
            self.note_move(
                Move { address, world_size: None, formed: None, lasts: MAX_TIMEOUT },
                now,
            );
        }
        for (id, input) in held {
            match input {
                Ok(message) => self.handle(id, message, now),
                Err(why) => self.disconnected(id, &why, now),
            }
        }
    }

    /// Makes this the heir's coordinator.
    pub fn inherit(&mut self, Snapshot { last_job, latest, job, .. }: Snapshot) {
        let (id, root) = (latest.job, job.lineage.root);
        self.last_job = last_job;
        self.latest.insert(root, latest);
        self.jobs.insert(id, job);
    }

    pub(super) fn attach(&mut self, id: ConnectionId, job_id: u64, rank: usize) {
        let attached = self
            .jobs
            .get_mut(&job_id)
            .and_then(|it| it.attach(rank, id, &self.terms).then_some(it));
        let Some(job) = attached else { return self.outputs.push(Output::HangUp(id)) };
        self.seats.insert(id, (job_id, rank));
        // Only an attaching rank shows that the old coordinator has given the job up.
        if !std::mem::replace(&mut self.has_announced, true) {
            self.outputs.push(Output::Announce(Some(job.lineage)));
        }
    }
}
