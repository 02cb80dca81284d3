//! The top level of the coordinator's logic. It passes each message to the part that it concerns: the
//! ranks that wait to join, a running job, or a recovery.

mod forwarding;
mod founding;
mod handover;
mod regrouping;

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tracing::info;

use super::forming::absentees::Absentees;
use super::forming::initial::Joiners;
use super::forming::recovery::Recovery;
use super::job::Job;
use super::output::{ConnectionId, Output};
use super::terms::Terms;
use crate::error::{Error, ErrorKind, printable};
use crate::net::probe::Reach;
use crate::protocol::control::{Application, Lineage, Monitored, ToCoordinator, ToRank};
use crate::protocol::event::Event;
use crate::protocol::signature::mix;
use crate::protocol::status::{RankState, RankStatus, Status};
use crate::succession::{Election, Observation, Role};
pub(crate) use handover::Snapshot;

const RECENT_PAUSE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct Registry {
    terms: Terms,
    joiners: Joiners,
    refusal: Option<founding::Refusal>,
    /// Usually there is one job. A job that has been superseded stays here until its ranks have left.
    jobs: BTreeMap<u64, Job>,
    /// The job and rank of each admitted connection.
    seats: BTreeMap<ConnectionId, (u64, usize)>,
    /// The recoveries under way, by the root of their lineage.
    recoveries: BTreeMap<u64, Recovery>,
    /// The latest group of each lineage, by the lineage's root.
    latest: BTreeMap<u64, Latest>,
    /// What our probes have found of the predecessor's ranks, if a deputy started this coordinator.
    absentees: Absentees,
    has_announced: bool,
    forwarding: Option<forwarding::Forwarding>,
    retirement: Option<handover::Retirement>,
    has_ticked: bool,
    last_job: u64,
    announced_newcomers: usize,
    outputs: Vec<Output>,
}

/// The last group of a lineage that we know of.
#[derive(Clone, Serialize, Deserialize)]
struct Latest {
    epoch: u64,
    job: u64,
    election: Election,
}

impl Registry {
    pub fn new(terms: Terms) -> Self {
        Self {
            joiners: Joiners::new(terms.founding.world_size),
            last_job: terms.id,
            terms,
            ..Self::default()
        }
    }

    /// Makes the decisions that follow from the inputs so far, and returns what the actor must do.
    pub fn poll(&mut self, now: Duration) -> Vec<Output> {
        if !self.is_offering() {
            self.collect(now);
            self.review_recoveries(now);
            self.collect(now);
            self.review_joiners(now);
            self.announce_newcomers();
        }
        self.review_retirement(now);
        std::mem::take(&mut self.outputs)
    }

    fn announce_newcomers(&mut self) {
        let newcomers = if self.is_running() { self.joiners.len() } else { 0 };
        if std::mem::replace(&mut self.announced_newcomers, newcomers) == newcomers {
            return;
        }
        self.outputs.push(Output::Event(Event::Newcomers(newcomers)));
        // Rank 0 of a fleet starts the admission, so it does not wait for its next heartbeat to hear.
        for job in self.jobs.values_mut().filter(|job| job.founder().is_of_fleet()) {
            job.send_heartbeat(0, newcomers);
            self.outputs.append(&mut job.outputs);
        }
    }

    pub fn handle(&mut self, id: ConnectionId, message: ToCoordinator, now: Duration) {
        if self.is_offering() {
            return self.hold(id, Ok(message), now);
        }
        match (self.seats.get(&id), message) {
            (Some((job, rank)), message) => {
                if let Some(job) = self.jobs.get_mut(job) {
                    job.handle(*rank, message, self.joiners.len(), now);
                }
            }
            (None, ToCoordinator::GiveUp) if self.joiners.contains(id) => self.time_out(id),
            (None, ToCoordinator::Waiting) => self.hear_applicant(id, None, now),
            (None, ToCoordinator::Accept(serial)) => self.hear_applicant(id, Some(serial), now),
            (None, message) => {
                self.withdraw(id);
                match message {
                    ToCoordinator::Join(application) => return self.join(id, *application, now),
                    ToCoordinator::Attach { job, rank } => return self.attach(id, job, rank),
                    ToCoordinator::Status => {
                        let status = || ToRank::Status(self.status(now));
                        self.outputs.push(Output::Send(id, self.redirect().unwrap_or_else(status)));
                    }
                    ToCoordinator::Moved(moved) => self.note_move(moved, now),
                    ToCoordinator::Ended { address, error } => {
                        self.note_end(&address, error.map_or(Ok(()), |cause| Err(cause.into())))
                    }
                    _ => {}
                }
                self.outputs.push(Output::HangUp(id));
            }
        }
    }

    fn hear_applicant(&mut self, id: ConnectionId, accepted: Option<u64>, now: Duration) {
        let mut is_applicant = self.joiners.contains(id);
        for (root, recovery) in &mut self.recoveries {
            if recovery.hear(id, now) {
                if let Some((latest, serial)) = self.latest.get_mut(root).zip(accepted) {
                    latest.election.accept(id, serial);
                }
                is_applicant = true;
            }
        }
        let heartbeat = ToRank::Heartbeat { newcomers: self.joiners.len(), handled: 0 };
        self.outputs.extend(is_applicant.then_some(Output::Send(id, heartbeat)));
    }

    /// The answer to an [`Output::Probe`].
    pub fn probed(&mut self, rank: usize, reach: Reach) {
        self.absentees.record(rank, reach);
    }

    /// A monitor connection has ended.
    pub fn observe(&mut self, Monitored { job, rank }: Monitored, observation: Observation) {
        self.jobs.entry(job).and_modify(|job| job.observe(rank, observation));
    }

    pub fn disconnected(&mut self, id: ConnectionId, why: &io::Error, now: Duration) {
        if self.is_offering() {
            return self.hold(id, Err(io::Error::new(why.kind(), why.to_string())), now);
        }
        match self.seats.remove(&id) {
            Some((job, rank)) => {
                self.jobs.entry(job).and_modify(|job| job.disconnected(rank, why, now));
            }
            None => self.withdraw(id),
        }
    }

    /// The process that asked for `rank` has ended.
    pub fn exited(&mut self, rank: usize, how: &str, now: Duration) {
        let how = format!("its process {}", printable(how));
        self.jobs.values_mut().for_each(|job| job.note_exit(rank, &how, now));
        let ghost =
            self.joiners.waiting().find(|(_, waiting)| waiting.contact.asked_for == Some(rank));
        if let Some((id, _)) = ghost {
            self.withdraw(id);
        }
        if self.terms.founding.min_ranks.is_none() {
            self.joiners.rule_out(rank, &how);
        }
    }

    pub fn excuse_waits(&mut self, now: Duration) {
        self.jobs.values_mut().for_each(|job| job.excuse_waits(now));
    }

    pub fn tick(&mut self, now: Duration) {
        if self.is_offering() {
            return;
        }
        self.jobs.values_mut().for_each(|job| job.tick(now));
        self.expire_forwarding(now);
        self.has_ticked = true;
    }

    /// Our process has just been held up for this long.
    pub fn note_pause(&mut self, length: Duration, now: Duration) {
        for job in self.jobs.values_mut() {
            // A short pause may come while we deal with the effects of a long pause, and must not hide it.
            let recent = job.pause.filter(|&(woke, _)| now < woke + RECENT_PAUSE);
            job.pause = recent.filter(|&(_, earlier)| earlier > length).or(Some((now, length)));
        }
    }

    fn join(&mut self, id: ConnectionId, application: Application, now: Duration) {
        let outcome = match (self.terms.wildcard, application.past.clone()) {
            _ if !application.is_sane() => Err("the application is malformed".to_owned()),
            (_, Some(past)) if self.has_passed(past.lineage) => Err(regrouping::DROPPED.to_owned()),
            _ if let Some(redirect) = self.redirect() => return self.answer(id, redirect),
            (Some(wildcard), _) if application.may_listen_widely => {
                return self.answer(id, ToRank::ListenOn(wildcard));
            }
            (_, Some(past)) => self.rejoin(id, application, past, now),
            (_, None) => self.arrive(id, application, now),
        };
        if let Err(why) = outcome {
            self.refuse_because(id, why);
        }
    }

    fn withdraw(&mut self, id: ConnectionId) {
        self.recoveries.values_mut().for_each(|recovery| recovery.remove(id));
        if let Some(Application { contact, .. }) = self.joiners.remove(id) {
            info!("a rank that had arrived ({contact}) has gone again");
        }
    }

    /// Starts a job of these ranks. Without a `lineage`, the group is the first of a new lineage.
    fn start_job(
        &mut self,
        ranks: Vec<(ConnectionId, Application)>,
        lineage: Option<Lineage>,
        now: Duration,
    ) {
        self.last_job = mix(self.last_job, 1);
        let id = self.last_job;
        let lineage = lineage.unwrap_or(Lineage { root: id, epoch: 0 });
        let role = if self.terms.founding.is_sole { Role::Sole } else { Role::Incumbent };
        let election = Election::new(self.terms.id, role, ranks.len());
        self.latest.insert(lineage.root, Latest { epoch: lineage.epoch, job: id, election });
        info!("formed a group of {}", ranks.len());
        self.seats.extend(ranks.iter().enumerate().map(|(rank, (seat, _))| (*seat, (id, rank))));
        let mut job = Job::new(id, lineage, ranks, &self.terms, now);
        let status = job.status(now);
        self.outputs.push(Output::Event(Event::Formed(status)));
        self.outputs.append(&mut job.outputs);
        self.outputs.push(Output::Announce(Some(lineage)));
        self.jobs.insert(id, job);
    }

    /// Takes the jobs' outputs, and forgets the jobs that are over.
    fn collect(&mut self, now: Duration) {
        let (linger, is_elastic) =
            (self.terms.recovery_timeout, self.terms.founding.min_ranks.is_some());
        self.jobs.retain(|&id, job| {
            self.outputs.append(&mut job.outputs);
            let observations = std::mem::take(&mut job.observations).into_iter();
            if let Some(latest) = self.latest.get_mut(&job.lineage.root).filter(|it| it.job == id) {
                observations.for_each(|(rank, it)| latest.election.observe(rank, it));
            }
            if job.is_superseded {
                return job.outcome(Duration::ZERO, false, now).is_none();
            }
            let is_regrouping = self.recoveries.contains_key(&job.lineage.root);
            let Some(outcome) = job.outcome(linger, is_elastic, now).filter(|_| !is_regrouping)
            else {
                return true;
            };
            self.outputs.push(Output::Event(Event::Ended(outcome)));
            false
        });
    }

    /// The job that newcomers would join. A job that has not failed is preferred.
    fn current_job(&self) -> Option<&Job> {
        let jobs = self.jobs.values().filter(|job| !job.is_superseded);
        jobs.min_by_key(|job| job.failure().is_some())
    }

    pub fn is_running(&self) -> bool {
        self.current_job().is_some() || !self.recoveries.is_empty()
    }

    fn status(&self, now: Duration) -> Status {
        let job = self.current_job();
        let status = job.map_or(Status::of(Vec::new()), |job| job.status(now));
        let recovering =
            self.recoveries.values().flat_map(Recovery::applications).map(|application| {
                let origin = application.past.as_ref().map(|past| past.origin);
                RankStatus {
                    rank: origin.map(|origin| origin.rank),
                    finished: origin.map_or(0, |origin| origin.finished),
                    ..application.contact.status(RankState::Recovering)
                }
            });
        let by_rank: BTreeMap<_, _> =
            status.ranks.into_iter().chain(recovering).map(|it| (it.rank, it)).collect();
        let mut ranks = Vec::from_iter(by_rank.into_values());
        let state = if self.is_running() { RankState::Newcomer } else { RankState::Joining };
        ranks.extend(self.joiners.waiting().map(|(_, waiting)| waiting.contact.status(state)));
        Status { ranks, ..status }
    }

    fn refuse_because(&mut self, id: ConnectionId, why: String) {
        info!("refused a rank: {why}");
        self.refuse(id, &Error::new(ErrorKind::Join, why));
    }

    fn refuse(&mut self, id: ConnectionId, error: &Error) {
        self.answer(id, ToRank::Refused(error.into()));
    }

    fn answer(&mut self, id: ConnectionId, last_word: ToRank) {
        self.outputs.extend([Output::Send(id, last_word), Output::HangUp(id)]);
    }
}
