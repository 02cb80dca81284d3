//! The ranks of an earlier group that have asked to go on together.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::actors::coordinator::job::{Job, Presence};
use crate::actors::coordinator::output::ConnectionId;
use crate::protocol::control::{Application, Past};

pub(in crate::actors::coordinator) struct Recovery {
    /// As the first applicant told it.
    pub past: Past,
    pub deadline: Duration,
    /// By their rank in the earlier group.
    applicants: BTreeMap<usize, Applicant>,
}

struct Applicant {
    connection: ConnectionId,
    application: Application,
    /// Its earlier connection was alive when it applied, so we hear at once if it dies.
    is_watched: bool,
}

/// `job` is the earlier group. A restarted coordinator has none, and knows nothing of its ranks.
fn presence(job: Option<&Job>, rank: usize) -> Presence {
    job.map_or(Presence::Lost, |job| job.presence(rank))
}

impl Recovery {
    pub fn new(past: Past, deadline: Duration) -> Self {
        Self { past, deadline, applicants: BTreeMap::new() }
    }

    /// Returns the connection by which this rank had applied before, if it has.
    pub fn add(
        &mut self,
        rank: usize,
        connection: ConnectionId,
        application: Application,
        job: Option<&Job>,
    ) -> Option<ConnectionId> {
        let is_watched = presence(job, rank) == Presence::Present;
        let earlier =
            self.applicants.insert(rank, Applicant { connection, application, is_watched });
        earlier.map(|applicant| applicant.connection)
    }

    pub fn remove(&mut self, connection: ConnectionId) {
        self.applicants.retain(|_, applicant| applicant.connection != connection);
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

    /// Takes out those who have been lost since they applied.
    pub fn take_lost(&mut self, job: Option<&Job>) -> Vec<ConnectionId> {
        let lost = self.applicants.extract_if(.., |&rank, applicant| match presence(job, rank) {
            Presence::Present => false,
            Presence::Dead => true,
            Presence::Lost | Presence::Left => applicant.is_watched,
        });
        lost.map(|(_, applicant)| applicant.connection).collect()
    }

    /// Whether everyone who can be expected has applied. If no applicant has kept its connection,
    /// the fault was ours, and the ranks that we lost can be expected too.
    pub fn is_complete(&self, job: Option<&Job>, gone: &BTreeSet<(u64, usize)>) -> bool {
        let is_anchored = self.applicants.values().any(|applicant| applicant.is_watched);
        self.missing().all(|rank| match presence(job, rank) {
            Presence::Present => false,
            Presence::Lost if gone.contains(&(self.past.job, rank)) => true,
            Presence::Lost => is_anchored,
            Presence::Dead | Presence::Left => true,
        })
    }

    pub fn missing(&self) -> impl Iterator<Item = usize> {
        (0..self.past.size).filter(|&rank| !self.contains(rank))
    }

    /// Takes out ranks until the rest can all reach each other: first those with the most lost
    /// links, and among equals the highest.
    pub fn take_cut_off(&mut self) -> Vec<ConnectionId> {
        let complaints = self.applicants.iter().flat_map(|(&rank, applicant)| {
            let peers = applicant.application.past.iter().flat_map(|past| &past.unreachable);
            peers.map(move |&peer| (rank, peer))
        });
        let mut links: BTreeSet<(usize, usize)> =
            complaints.filter(|&(_, peer)| self.contains(peer)).collect();
        let mut cut_off = Vec::new();
        loop {
            // A link that is lost one way only counts for more against the rank that it leads to.
            let mut blame = BTreeMap::<usize, usize>::new();
            for &(from, to) in &links {
                *blame.entry(from).or_default() += 2;
                *blame.entry(to).or_default() += 3;
            }
            let worst = blame.into_iter().max_by_key(|&(rank, blame)| (blame, rank));
            let Some((worst, _)) = worst else { return cut_off };
            links.retain(|&(from, to)| from != worst && to != worst);
            cut_off.extend(self.applicants.remove(&worst).map(|applicant| applicant.connection));
        }
    }

    /// In the order of their earlier ranks.
    pub fn into_ranks(self) -> Vec<(ConnectionId, Application)> {
        self.applicants.into_values().map(|a| (a.connection, a.application)).collect()
    }
}
