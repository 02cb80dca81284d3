//! Keeps the ranks that have not been in a group yet. Each waits either for a new group to be complete,
//! or for a running group to admit it.

use std::collections::BTreeMap;
use std::time::Duration;

use tracing::info;

use super::fleet::{PARTIAL_START_DELAY, Quorum};
use crate::actors::coordinator::output::ConnectionId;
use crate::error::{Error, ErrorKind, name_ranks};
use crate::protocol::control::Application;

#[derive(Default)]
pub(in crate::actors::coordinator) struct Joiners {
    pub world_size: usize,
    /// The ranks that will form the next new group. Their ranks and settings do not conflict.
    founders: BTreeMap<ConnectionId, Application>,
    /// Each rank number that a founder has asked for, with that founder's connection.
    claims: BTreeMap<usize, ConnectionId>,
    /// Ranks that have not been checked against the founders yet, for example because they came while a
    /// group was running.
    newcomers: BTreeMap<ConnectionId, Application>,
    /// When the longest-waiting founder became a founder.
    first_arrival: Duration,
    /// The first rank known never to come, and why.
    ruled_out: Option<(usize, String)>,
}

impl Joiners {
    pub fn new(world_size: usize) -> Self {
        Self { world_size, ..Self::default() }
    }

    pub fn len(&self) -> usize {
        self.founders.len() + self.newcomers.len()
    }

    pub fn contains(&self, id: ConnectionId) -> bool {
        self.founders.contains_key(&id) || self.newcomers.contains_key(&id)
    }

    pub fn waiting(&self) -> impl Iterator<Item = (ConnectionId, &Application)> {
        self.founders.iter().chain(&self.newcomers).map(|(&id, application)| (id, application))
    }

    /// Whether the founders are members of a fleet.
    pub fn are_fleet(&self) -> bool {
        self.founders.values().next().is_some_and(Application::is_of_fleet)
    }

    /// The connection on which the same member of a fleet is waiting already.
    pub fn find_member(&self, new: &Application) -> Option<ConnectionId> {
        let member = |it: &Application| it.contact.stay.map(|stay| stay.member);
        let wanted = member(new)?;
        self.waiting().find(|(_, it)| member(it) == Some(wanted)).map(|(id, _)| id)
    }

    pub fn add(&mut self, id: ConnectionId, application: Application) {
        self.newcomers.insert(id, application);
    }

    /// Makes founders of the newcomers, in the order they came. Returns the newcomers that conflict with
    /// the group, each with the reason.
    pub fn vet(&mut self, now: Duration) -> Vec<(ConnectionId, String)> {
        if self.founders.is_empty() {
            self.first_arrival = now;
        }
        let newcomers = std::mem::take(&mut self.newcomers).into_iter();
        newcomers.filter_map(|(id, new)| Some((id, self.found(id, new).err()?))).collect()
    }

    fn found(&mut self, id: ConnectionId, application: Application) -> Result<(), String> {
        let (contact, size) = (&application.contact, self.world_size);
        // A fleet has no fixed size, and its ranks change all the time.
        let (rank, world_size) = match application.is_of_fleet() {
            true => (None, None),
            false => (contact.asked_for, application.world_size),
        };
        if self.founders.len() == size && !self.are_fleet() {
            self.add(id, application);
            return Ok(());
        }
        if let Some(theirs) = world_size.filter(|&theirs| theirs != size) {
            return Err(format!("this rank has world size {theirs}, but the group's is {size}"));
        }
        if let Some(rank) = rank.filter(|&rank| rank >= size) {
            return Err(format!("there is no rank {rank} in a group whose world size is {size}"));
        }
        if let Some((rank, holder)) = rank.and_then(|rank| self.claims.get_key_value(&rank)) {
            let holder = &self.founders[holder].contact;
            return Err(format!("duplicate rank: rank {rank} is taken ({holder})"));
        }
        self.founders.values().next().map(|other| application.agrees_with(other)).transpose()?;
        info!("{} of {size} ranks have arrived, the last from {contact}", self.founders.len() + 1);
        self.claims.extend(rank.map(|rank| (rank, id)));
        self.founders.insert(id, application);
        Ok(())
    }

    pub fn remove(&mut self, id: ConnectionId) -> Option<Application> {
        let Some(founder) = self.founders.remove(&id) else { return self.newcomers.remove(&id) };
        founder.contact.asked_for.and_then(|rank| self.claims.remove(&rank));
        Some(founder)
    }

    /// Removes and returns the first `count` ranks whose settings agree with `member`'s, sorted by host.
    pub fn take(&mut self, count: usize, member: &Application) -> Vec<(ConnectionId, Application)> {
        let fitting = self.waiting().filter(|(_, waiting)| waiting.agrees_with(member).is_ok());
        let ids: Vec<ConnectionId> = fitting.map(|(id, _)| id).take(count).collect();
        by_host(ids.into_iter().filter_map(|id| Some((id, self.remove(id)?))))
    }

    /// Removes the ranks whose settings differ from `member`'s, and returns each with the reason.
    pub fn take_unfitting(&mut self, member: &Application) -> Vec<(ConnectionId, String)> {
        let refusals =
            self.waiting().filter_map(|(id, it)| Some((id, it.agrees_with(member).err()?)));
        let refusals = Vec::from_iter(refusals);
        refusals.iter().for_each(|&(id, _)| drop(self.remove(id)));
        refusals
    }

    pub fn rule_out(&mut self, rank: usize, why: &str) {
        if rank < self.world_size {
            self.ruled_out.get_or_insert((rank, why.to_owned()));
        }
    }

    /// The error for the founders, if their group can no longer be completed.
    pub fn hopeless_error(&self) -> Option<Error> {
        let (rank, why) =
            self.ruled_out.as_ref().filter(|_| !self.founders.is_empty() && !self.are_fleet())?;
        let text = format!("rank {rank} will never join: {why}");
        Some(Error::blaming(ErrorKind::Join, [*rank], text))
    }

    fn quorum(&self, min_ranks: Option<usize>) -> Quorum {
        Quorum::of(self.founders.values(), self.world_size, min_ranks)
    }

    pub fn timeout_error(&self, min_ranks: Option<usize>) -> Error {
        if self.are_fleet() {
            return self.quorum(min_ranks).error();
        }
        let (arrived, size) = (self.founders.len(), self.world_size);
        let unclaimed: Vec<usize> = self.unclaimed().collect();
        let text = format!("only {arrived} of {size} ranks arrived within the join timeout");
        if self.claims.is_empty() {
            return Error::new(ErrorKind::Join, text);
        }
        // Founders that asked for no particular rank would have filled some of the gaps.
        let qualifier = if self.claims.len() < arrived { "unclaimed" } else { "missing" };
        let text = format!("{text}; {qualifier}: {}", name_ranks(&unclaimed));
        Error::blaming(ErrorKind::Join, unclaimed, text)
    }

    /// Takes the founders in rank order, once all are here. A founder that asked for no rank gets a free
    /// rank. A fleet needs only a [`Quorum`].
    pub fn take_complete(
        &mut self,
        min_ranks: Option<usize>,
        now: Duration,
    ) -> Option<Vec<(ConnectionId, Application)>> {
        if self.are_fleet() {
            let (quorum, has_waited) =
                (self.quorum(min_ranks), now >= self.first_arrival + PARTIAL_START_DELAY);
            return (quorum.is_whole() || has_waited && quorum.is_enough()).then(|| {
                let mut founders = by_host(std::mem::take(&mut self.founders));
                founders.sort_by_key(|(_, founder)| founder.contact.asked_for);
                founders
            });
        }
        if self.founders.len() < self.world_size {
            return None;
        }
        let mut free = self.unclaimed().collect::<Vec<_>>().into_iter();
        self.claims.clear();
        let founders = by_host(std::mem::take(&mut self.founders)).into_iter();
        let ranks: BTreeMap<_, _> = founders
            .map(|founder| (founder.1.contact.asked_for.or_else(|| free.next()), founder))
            .collect();
        Some(ranks.into_values().collect())
    }

    fn unclaimed(&self) -> impl Iterator<Item = usize> {
        (0..self.world_size).filter(|rank| !self.claims.contains_key(rank))
    }
}

/// Sorts ranks by host and process, so that neighbours in a ring share a host where they can.
fn by_host(
    ranks: impl IntoIterator<Item = (ConnectionId, Application)>,
) -> Vec<(ConnectionId, Application)> {
    let mut ranks = Vec::from_iter(ranks);
    ranks.sort_by_cached_key(|(_, Application { contact, .. })| {
        (contact.host.clone(), contact.host_id, contact.process)
    });
    ranks
}
