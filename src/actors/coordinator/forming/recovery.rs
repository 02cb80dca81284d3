//! Keeps the *applicants* of a recovery: the ranks of an earlier group that have asked to form the next
//! group.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::actors::coordinator::job::Presence;
use crate::actors::coordinator::output::ConnectionId;
use crate::protocol::control::{Application, Past};
use crate::succession;

pub(in crate::actors::coordinator) struct Recovery {
    /// The earlier group, as the first applicant described it.
    pub past: Past,
    pub deadline: Duration,
    /// Until this time we wait for unreachable ranks. It is set when such a rank comes back, because an
    /// outage has then ended and the other ranks may follow.
    pub healing_until: Duration,
    /// The applicants, by their rank in the earlier group.
    applicants: BTreeMap<usize, Applicant>,
    ranks: BTreeMap<ConnectionId, usize>,
}

struct Applicant {
    connection: ConnectionId,
    application: Application,
    /// Whether the rank's earlier connection was alive when it applied. If so, we hear at once if it dies.
    is_watched: bool,
    last_heard: Duration,
}

impl Recovery {
    pub fn new(past: Past, deadline: Duration) -> Self {
        let (healing_until, applicants, ranks) = Default::default();
        Self { past, deadline, healing_until, applicants, ranks }
    }

    /// Adds an applicant. If this rank has applied before, returns the connection of its earlier
    /// application.
    pub fn add(
        &mut self,
        rank: usize,
        connection: ConnectionId,
        application: Application,
        is_watched: bool,
        now: Duration,
    ) -> Option<ConnectionId> {
        let earlier = self.take(rank);
        self.ranks.insert(connection, rank);
        self.applicants
            .insert(rank, Applicant { connection, application, is_watched, last_heard: now });
        earlier
    }

    pub fn take(&mut self, rank: usize) -> Option<ConnectionId> {
        let connection = self.applicants.remove(&rank)?.connection;
        self.ranks.remove(&connection);
        Some(connection)
    }

    pub fn remove(&mut self, connection: ConnectionId) {
        self.ranks.get(&connection).copied().and_then(|rank| self.take(rank));
    }

    /// Notes a sign of life. Returns whether it is from an applicant.
    pub fn hear(&mut self, connection: ConnectionId, now: Duration) -> bool {
        let Some(rank) = self.ranks.get(&connection) else { return false };
        self.applicants.entry(*rank).and_modify(|applicant| applicant.last_heard = now);
        true
    }

    pub fn voters(&self) -> Vec<succession::Applicant> {
        let voter = |(&rank, applicant): (&usize, &Applicant)| {
            let epoch = applicant.application.past.as_ref().map_or(0, |past| past.voted_epoch);
            succession::Applicant { rank, connection: applicant.connection, epoch }
        };
        self.applicants.iter().map(voter).collect()
    }

    pub fn contains(&self, rank: usize) -> bool {
        self.applicants.contains_key(&rank)
    }

    pub fn connections(&self) -> impl Iterator<Item = ConnectionId> {
        self.applicants.values().map(|applicant| applicant.connection)
    }

    pub fn applications(&self) -> impl ExactSizeIterator<Item = &Application> {
        self.applicants.values().map(|applicant| &applicant.application)
    }

    pub fn is_anchored(&self) -> bool {
        self.applicants.values().any(|applicant| applicant.is_watched)
    }

    /// Removes the applicants that have been lost since they applied, and returns their connections.
    pub fn take_lost(
        &mut self,
        presence: impl Fn(usize) -> Presence,
        now: Duration,
    ) -> Vec<ConnectionId> {
        let is_lost = |&(&rank, applicant): &(&usize, &Applicant)| match presence(rank) {
            _ if now >= applicant.last_heard + applicant.application.liveness_timeout => true,
            Presence::Present => false,
            Presence::Dead => true,
            Presence::Lost | Presence::Left => applicant.is_watched,
        };
        let lost: Vec<usize> = self.applicants.iter().filter(is_lost).map(|it| *it.0).collect();
        lost.into_iter().filter_map(|rank| self.take(rank)).collect()
    }

    pub fn missing(&self) -> impl Iterator<Item = usize> {
        (0..self.past.size).filter(|&rank| !self.contains(rank))
    }

    /// Chooses the ranks to drop so that the rest can all reach each other. It first drops the rank with
    /// the most lost links, and among equals the highest rank.
    pub fn cut_off(&self) -> BTreeSet<usize> {
        let complaints = self.applicants.iter().flat_map(|(&rank, applicant)| {
            let peers = applicant.application.past.iter().flat_map(|past| &past.unreachable);
            peers.map(move |&peer| (rank, peer))
        });
        let mut links: BTreeSet<(usize, usize)> =
            complaints.filter(|&(_, peer)| self.contains(peer)).collect();
        let mut cut_off = BTreeSet::new();
        loop {
            // If only one end reports a lost link, the end that could not be reached gets more of the blame.
            let mut blame = BTreeMap::<usize, usize>::new();
            for &(from, to) in &links {
                *blame.entry(from).or_default() += 2;
                *blame.entry(to).or_default() += 3;
            }
            let worst = blame.into_iter().max_by_key(|&(rank, blame)| (blame, rank));
            let Some((worst, _)) = worst else { return cut_off };
            links.retain(|&(from, to)| from != worst && to != worst);
            cut_off.insert(worst);
        }
    }

    /// The applicants, in the order of their earlier ranks.
    pub fn into_ranks(self) -> Vec<(ConnectionId, Application)> {
        self.applicants.into_values().map(|a| (a.connection, a.application)).collect()
    }
}
