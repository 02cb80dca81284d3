//! The ranks that have applied while their group is not yet complete.

use std::collections::BTreeMap;

use tracing::info;

use super::ConnectionId;
use crate::config::MAX_HOST_BYTES;
use crate::error::{Error, ErrorKind, name_ranks};
use crate::protocol::control::{Application, Contact};

pub(super) struct Lobby {
    world_size: usize,
    waiting: BTreeMap<ConnectionId, Application>,
    /// The ranks that have been asked for, and by whom.
    claims: BTreeMap<usize, ConnectionId>,
    /// The first rank known never to come, and why.
    ruled_out: Option<(usize, String)>,
}

impl Lobby {
    pub fn new(world_size: usize) -> Self {
        Self { world_size, waiting: BTreeMap::new(), claims: BTreeMap::new(), ruled_out: None }
    }

    pub fn contains(&self, id: ConnectionId) -> bool {
        self.waiting.contains_key(&id)
    }

    /// Lets an applicant wait, or says why not.
    pub fn admit(&mut self, id: ConnectionId, application: Application) -> Result<(), String> {
        let Application { rank, world_size, contact, steering, .. } = &application;
        let size = self.world_size;
        if let Some(theirs) = world_size.filter(|&theirs| theirs != size) {
            return Err(format!("this rank has world size {theirs}, but the group's is {size}"));
        }
        if let Some(rank) = rank.filter(|&rank| rank >= size) {
            return Err(format!("there is no rank {rank} in a group whose world size is {size}"));
        }
        if let Some((rank, holder)) = rank.and_then(|rank| self.claims.get_key_value(&rank)) {
            return Err(format!(
                "duplicate rank: rank {rank} is taken ({})",
                self.waiting[holder].contact
            ));
        }
        if let Some(other) =
            self.waiting.values().next().filter(|other| other.steering != *steering)
        {
            let (theirs, whose) = (other.steering, &other.contact);
            return Err(format!("this rank has {steering}, but another ({whose}) has {theirs}"));
        }
        if !has_sane_lengths(contact) {
            return Err(format!("a host name or address is longer than {MAX_HOST_BYTES} bytes"));
        }
        info!("{} of {size} ranks have arrived, the last from {contact}", self.waiting.len() + 1);
        self.claims.extend(rank.map(|rank| (rank, id)));
        self.waiting.insert(id, application);
        Ok(())
    }

    pub fn remove(&mut self, id: ConnectionId) {
        if let Some(Application { rank, contact, .. }) = self.waiting.remove(&id) {
            info!("a rank that had arrived ({contact}) has gone again");
            rank.and_then(|rank| self.claims.remove(&rank));
        }
    }

    pub fn clear(&mut self) -> Vec<ConnectionId> {
        self.claims.clear();
        std::mem::take(&mut self.waiting).into_keys().collect()
    }

    pub fn rule_out(&mut self, rank: usize, why: &str) {
        if rank < self.world_size {
            self.ruled_out.get_or_insert((rank, why.to_owned()));
        }
    }

    /// The error for those waiting, if their group can no longer be completed.
    pub fn hopeless_error(&self) -> Option<Error> {
        let (rank, why) = self.ruled_out.as_ref().filter(|_| !self.waiting.is_empty())?;
        Some(Error::blaming(
            ErrorKind::Join,
            [*rank],
            format!("rank {rank} will never join: {why}"),
        ))
    }

    pub fn timeout_error(&self) -> Error {
        let (arrived, size) = (self.waiting.len(), self.world_size);
        let unclaimed: Vec<usize> = self.unclaimed().collect();
        let text = format!("only {arrived} of {size} ranks arrived within the join timeout");
        if self.claims.is_empty() {
            return Error::new(ErrorKind::Join, text);
        }
        // Those who asked for no rank would have filled some of the gaps.
        let qualifier = if self.claims.len() < arrived { "unclaimed" } else { "missing" };
        let text = format!("{text}; {qualifier}: {}", name_ranks(&unclaimed));
        Error::blaming(ErrorKind::Join, unclaimed, text)
    }

    /// Everyone in rank order, once all are here. Those who asked for no rank get the free ones
    /// sorted by host, which keeps a ring's neighbours together.
    pub fn take_complete(&mut self) -> Option<Vec<(ConnectionId, Application)>> {
        if self.waiting.len() < self.world_size {
            return None;
        }
        let mut free = self.unclaimed().collect::<Vec<_>>().into_iter();
        self.claims.clear();
        let mut ranks: Vec<_> = std::mem::take(&mut self.waiting).into_iter().collect();
        ranks.sort_by_cached_key(|(_, Application { contact, .. })| {
            (contact.host.clone(), contact.host_id, contact.process)
        });
        for (_, application) in &mut ranks {
            application.rank = application.rank.or_else(|| free.next());
        }
        ranks.sort_by_key(|(_, application)| application.rank);
        Some(ranks)
    }

    fn unclaimed(&self) -> impl Iterator<Item = usize> {
        (0..self.world_size).filter(|rank| !self.claims.contains_key(rank))
    }
}

/// Every rank is sent every contact, so one must not be able to swell the roster.
fn has_sane_lengths(contact: &Contact) -> bool {
    let mut texts = [&contact.host, &contact.address].into_iter().chain(&contact.nearby_address);
    texts.all(|text| text.len() <= MAX_HOST_BYTES)
}
