//! Sorts what the coordinator hears between new ranks, running jobs and their recoveries.

mod forwarding;
mod founding;
mod regrouping;

use std::collections::BTreeMap;
use std::time::Duration;

use tracing::info;

use super::forming::absentees::Absentees;
use super::forming::initial::Joiners;
use super::forming::recovery::Recovery;
use super::job::Job;
use super::output::{ConnectionId, Output};
use super::terms::Terms;
use crate::error::{Error, ErrorKind, printable};
use crate::net::probe::Reach;
use crate::protocol::control::{Application, Lineage, ToCoordinator, ToRank};
use crate::protocol::event::Event;
use crate::protocol::signature::mix;
use crate::protocol::status::{RankState, RankStatus, Status};

const RECENT_PAUSE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct Registry {
    terms: Terms,
    joiners: Joiners,
    refusal: Option<founding::Refusal>,
    /// Usually one, and those that it took over from while their ranks are on their way out.
    jobs: BTreeMap<u64, Job>,
    /// The job and rank of each admitted connection.
    seats: BTreeMap<ConnectionId, (u64, usize)>,
    /// By the root of their lineage.
    recoveries: BTreeMap<u64, Recovery>,
    /// The epoch and job that each lineage has reached, if it has ever regrouped.
    latest: BTreeMap<u64, (u64, u64)>,
    /// Of the predecessor, if we have one.
    absentees: Absentees,
    has_announced: bool,
    forwarding: Option<forwarding::Forwarding>,
    has_ticked: bool,
    last_job: u64,
    announced_newcomers: usize,
    outputs: Vec<Output>,
}

impl Registry {
    /// `seed` makes job numbers that no other coordinator uses.
    pub fn new(terms: Terms, seed: u64) -> Self {
        Self {
            joiners: Joiners::new(terms.founding.world_size),
            terms,
            last_job: seed,
            ..Self::default()
        }
    }

    /// Draws the consequences of the inputs so far, and returns what is to be done.
    pub fn poll(&mut self, now: Duration) -> Vec<Output> {
        self.collect(now);
        self.review_recoveries(now);
        self.collect(now);
        self.review_joiners(now);
        let newcomers = if self.is_running() { self.joiners.len() } else { 0 };
        if std::mem::replace(&mut self.announced_newcomers, newcomers) != newcomers {
            self.outputs.push(Output::Event(Event::Newcomers(newcomers)));
        }
        std::mem::take(&mut self.outputs)
    }

    pub fn handle(&mut self, id: ConnectionId, message: ToCoordinator, now: Duration) {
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
                    ToCoordinator::Status => {
                        let status = || ToRank::Status(self.status(now).into());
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
        if self.recoveries.values_mut().any(|recovery| recovery.hear(id, accepted, now)) {
            self.outputs
                .push(Output::Send(id, ToRank::Heartbeat { newcomers: self.joiners.len() }));
        }
    }

    /// The answer to an [`Output::Probe`].
    pub fn probed(&mut self, job: u64, rank: usize, reach: Reach, now: Duration) {
        match self.jobs.get_mut(&job) {
            Some(job) if reach == Reach::Refused => job.note_refusal(rank, now),
            None if self.terms.predecessor.as_ref().is_some_and(|it| it.job == job) => {
                self.absentees.record(rank, reach)
            }
            _ => {}
        }
    }

    /// `why` is of the kind `UnexpectedEof` if the connection was closed in an orderly way.
    pub fn disconnected(&mut self, id: ConnectionId, why: &std::io::Error, now: Duration) {
        match self.seats.remove(&id) {
            Some((job, rank)) => {
                self.jobs
                    .entry(job)
                    .and_modify(|job| job.disconnected(rank, &why.to_string(), now));
            }
            None => self.withdraw(id),
        }
    }

    /// The process that asked for `rank` has ended.
    pub fn exited(&mut self, rank: usize, how: &str, now: Duration) {
        let how = format!("its process {}", printable(how));
        self.jobs.values_mut().for_each(|job| job.note_exit(rank, &how, now));
        let ghost = self.joiners.waiting().find(|(_, waiting)| waiting.rank == Some(rank));
        if let Some((id, _)) = ghost {
            self.withdraw(id);
        }
        if self.terms.founding.min_ranks.is_none() {
            self.joiners.rule_out(rank, &how);
        }
    }

    pub fn tick(&mut self, now: Duration) {
        self.jobs.values_mut().for_each(|job| job.tick(now));
        self.expire_forwarding(now);
        self.has_ticked = true;
    }

    /// Our process has just been held up for this long.
    pub fn note_pause(&mut self, length: Duration, now: Duration) {
        for job in self.jobs.values_mut() {
            // A short one may come while we deal with what a long one has left.
            let recent = job.pause.filter(|&(woke, _)| now < woke + RECENT_PAUSE);
            job.pause = recent.filter(|&(_, earlier)| earlier > length).or(Some((now, length)));
        }
    }

    fn join(&mut self, id: ConnectionId, application: Application, now: Duration) {
        let outcome = match (self.terms.wildcard, application.past.clone()) {
            _ if !application.is_sane() => Err("the application is malformed".to_owned()),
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

    /// `parent` is the lineage of the group that this one takes over from.
    fn start_job(
        &mut self,
        ranks: Vec<(ConnectionId, Application)>,
        parent: Option<Lineage>,
        now: Duration,
    ) -> u64 {
        self.last_job = mix(self.last_job, 1);
        let id = self.last_job;
        let lineage = parent.map_or(Lineage { root: id, epoch: 0 }, Lineage::next);
        info!("formed a group of {}", ranks.len());
        self.seats.extend(ranks.iter().enumerate().map(|(rank, (seat, _))| (*seat, (id, rank))));
        let mut job = Job::new(id, lineage, ranks, &self.terms, now);
        let status = Status { ranks: job.status(now), failure: None, cause: None };
        self.outputs.push(Output::Event(Event::Formed(status)));
        self.outputs.append(&mut job.outputs);
        self.jobs.insert(id, job);
        id
    }

    /// Takes the jobs' outputs, and forgets the jobs that are over.
    fn collect(&mut self, now: Duration) {
        let (linger, is_elastic) =
            (self.terms.recovery_timeout, self.terms.founding.min_ranks.is_some());
        self.jobs.retain(|_, job| {
            self.outputs.append(&mut job.outputs);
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

    /// The group that newcomers would join: a sound one, if there is a choice.
    fn current_job(&self) -> Option<&Job> {
        let jobs = self.jobs.values().filter(|job| !job.is_superseded);
        jobs.min_by_key(|job| job.failure().is_some())
    }

    pub fn is_running(&self) -> bool {
        self.current_job().is_some() || !self.recoveries.is_empty()
    }

    fn status(&self, now: Duration) -> Status {
        let job = self.current_job();
        let members = job.map_or(Vec::new(), |job| job.status(now));
        let recovering =
            self.recoveries.values().flat_map(Recovery::applications).map(|application| {
                let origin = application.past.as_ref().map(|past| past.origin);
                RankStatus {
                    rank: origin.map(|origin| origin.rank),
                    finished: origin.map_or(0, |origin| origin.finished),
                    ..application.status(RankState::Recovering)
                }
            });
        let by_rank: BTreeMap<_, _> =
            members.into_iter().chain(recovering).map(|it| (it.rank, it)).collect();
        let mut ranks = Vec::from_iter(by_rank.into_values());
        let state = if self.is_running() { RankState::Newcomer } else { RankState::Joining };
        ranks.extend(self.joiners.waiting().map(|(_, waiting)| waiting.status(state)));
        Status {
            ranks,
            cause: job.and_then(|job| job.cause(now)),
            failure: job.and_then(Job::failure).map(Error::to_string),
        }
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
