//! Decides which of the hub's jobs a request belongs to. It does no I/O and reads no clock.
//!
//! *Stock workers*, which are XGBoost's own federated workers, neither join nor leave. A new worker just
//! sends call 0, perhaps while the last job's workers are still connected. So beside the *running* job
//! there is a *forming* job, where newcomers gather. The forming job takes over when its call 0 is
//! complete. *Ended* jobs are remembered for a while, so that a party that calls again can be told why
//! its job ended.
//!
//! Allhands parties that call `recover` or `admit` gather in the forming job too, until
//! [`regrouping`] makes a new running job of them.

mod ended;
mod regrouping;
mod seating;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::job::Job;
use super::party::{
    Caller, Connection, Intent, Party, Rules, Standing, State, Timeouts, Waiter, answer,
};
use super::round::{Outcome, RoundRequest};
use crate::call::OwnFault;
use crate::error::{Error, ErrorKind, Result, name_ranks};
use ended::{Ended, unknown};
pub(crate) use regrouping::runs_without;

const ENDED_JOBS_KEPT: usize = 16;

#[derive(Clone, Copy)]
enum Stage {
    Running,
    Forming,
}

const STAGES: [Stage; 2] = [Stage::Running, Stage::Forming];

/// The hub's answer to a party that joins.
#[derive(Clone, Copy, Default)]
pub(crate) struct Joined {
    /// Whether the party's request for its next call has arrived already.
    pub has_request: bool,
    pub is_unplaced: bool,
}

pub(super) struct Jobs {
    /// The running job and the forming job, indexed by [`Stage`].
    live: [Option<Job>; 2],
    /// Newest first.
    ended: VecDeque<Ended>,
    /// The number of the only job that may have a successor, which is the last job that ran.
    latest: Option<u64>,
    /// Until this is set, the hub may have been restarted in the middle of a job that it does not know.
    has_run_a_job: bool,
    /// The parties of that job, if it has failed. They stay connected until they recover or leave.
    survivors: Vec<Party>,
    stopped: Option<Error>,
    rules: Rules,
    now: Duration,
}

impl Jobs {
    pub fn new(rules: Rules) -> Self {
        let (live, ended) = ([None, None], VecDeque::new());
        let (latest, survivors) = (None, Vec::new());
        Self {
            live,
            ended,
            latest,
            has_run_a_job: false,
            survivors,
            stopped: None,
            rules,
            now: Duration::ZERO,
        }
    }

    pub fn tick(&mut self, now: Duration) {
        self.now = now;
        let seated = self.live.iter_mut().flatten().flat_map(|job| job.seats.iter_mut().flatten());
        seated.chain(&mut self.survivors).for_each(|party| party.take_pulse(self.rules, now));
        self.advance();
    }

    /// Seats an allhands party, or takes it back on a new connection.
    pub fn join(
        &mut self,
        caller: Caller,
        sequence: u64,
        timeouts: Timeouts,
        intent: Intent,
    ) -> Result<Joined> {
        let (seat, limit, now) = (caller.rank, self.rules.call_timeout, self.now);
        if let Some(survivor) = self.survivors.iter_mut().find(|party| party.caller.is(&caller)) {
            survivor.hear(caller, now);
            return Ok(Joined { has_request: false, is_unplaced: !survivor.is_founder() });
        }
        let ended = self.ended.iter().find(|job| job.knows(&caller));
        let standing = match (self.find(&caller), ended, intent) {
            // A party whose job has ended well may have missed the answer to its `close`, so it must
            // be let in to ask again.
            (None, Some(job), _) if job.result.is_ok() => return Ok(Joined::default()),
            (None, None, Intent::Enter) => Some(Standing::Newcomer),
            (None, None, Intent::Succeed(from)) => Some(self.apply(&caller, from)?),
            (None, None, Intent::Stay) => return Err(unknown()),
            _ => None,
        };
        let stage = self.seat(caller.clone(), sequence, standing)?;
        self.party(stage, seat).timeouts =
            Timeouts { join: timeouts.join.min(limit), call: timeouts.call.min(limit) };
        let has_request = self.job(stage).has_request(seat, sequence);
        self.advance();
        let party = self.find(&caller).and_then(|stage| self.seated(stage, seat));
        Ok(Joined { has_request, is_unplaced: !party.is_some_and(Party::is_founder) })
    }

    pub fn call(&mut self, caller: Caller, request: RoundRequest, waiter: Waiter<Outcome>) {
        let (rank, now) = (caller.rank, self.now);
        match self.seat(caller, request.sequence, None) {
            Ok(stage) => {
                if let Err(error) = self.job(stage).accept(rank, request, waiter, now) {
                    self.end(stage, Err(error));
                }
            }
            Err(refusal) => answer([waiter], Err(refusal)),
        }
        self.advance();
    }

    pub fn close(&mut self, caller: &Caller, waiter: Waiter<()>) {
        let now = self.now;
        let Some(stage) = self.find(caller) else {
            let ended = self.ended.iter().find(|job| job.knows(caller));
            let result = ended.map_or_else(|| Err(unknown()), |job| job.result.clone());
            return answer([waiter], result);
        };
        let party = self.party(stage, caller.rank);
        party.dismiss(Ok(()));
        (party.state, party.waiting_since) = (State::Closing(waiter), now);
        self.advance();
    }

    pub fn leave(&mut self, caller: &Caller) {
        if let Some(stage) = self.find(caller) {
            self.party(stage, caller.rank).dismiss(Ok(()));
        }
        self.survivors.retain(|party| !party.caller.is(caller));
        self.advance();
    }

    pub fn abort(&mut self, caller: &Caller, fault: &OwnFault, sealed_reason: Bytes) {
        if let Some(stage) = self.find(caller) {
            let error = fault.blame(self.party(stage, caller.rank).rank, None);
            self.end(stage, Err(error));
            self.ended[0].sealed_reason = sealed_reason;
        }
        self.leave(caller);
    }

    pub fn sealed_reason(&self, caller: &Caller) -> Bytes {
        let ended = self.ended.iter().find(|job| job.knows(caller));
        ended.map(|job| job.sealed_reason.clone()).unwrap_or_default()
    }

    /// Fails the job whose request on `connection` was refused unread, and returns the error for
    /// that request.
    pub fn refuse(&mut self, connection: &Arc<Connection>, reason: &str) -> Error {
        for stage in STAGES.into_iter().rev() {
            let parties = self.live[stage as usize].iter().flat_map(Job::parties);
            let senders = parties.filter(|party| {
                Arc::ptr_eq(&party.caller.connection, connection) && !party.is_awaiting()
            });
            let ranks: Vec<usize> = senders.map(|party| party.rank).collect();
            if !ranks.is_empty() {
                let text = format!("refused a request from {}: {reason}", name_ranks(&ranks));
                let error = Error::blaming(ErrorKind::InvalidInput, ranks, text);
                self.end(stage, Err(error.clone()));
                return error;
            }
        }
        tracing::warn!("refused a request from {}: {reason}", connection.peer);
        Error::new(ErrorKind::InvalidInput, format!("refused a request: {reason}"))
    }

    /// Fails every open call, and all later calls.
    pub fn stop(&mut self) {
        let error = self.stopped.insert(stopped()).clone();
        for stage in STAGES {
            // A stock worker never says that it has finished, so a closed connection counts as finished.
            let is_over = |job: &Job| job.parties().all(|it| it.is_done() || !it.is_connected());
            match &self.live[stage as usize] {
                Some(job) if is_over(job) => self.end(stage, Ok(())),
                Some(_) => self.end(stage, Err(error.clone())),
                None => {}
            }
        }
        self.survivors.clear();
    }

    fn job(&mut self, stage: Stage) -> &mut Job {
        self.live[stage as usize].as_mut().expect("a stage is named only while it has a job")
    }

    fn party(&mut self, stage: Stage, rank: usize) -> &mut Party {
        self.job(stage).seats[rank].as_mut().expect("the party was just found or seated")
    }

    fn seated(&self, stage: Stage, rank: usize) -> Option<&Party> {
        self.live[stage as usize].as_ref()?.seats[rank].as_ref()
    }

    /// The live job that has this caller. A stock worker that starts over on its old connection is in
    /// both jobs, and its requests belong to the forming job.
    fn find(&self, caller: &Caller) -> Option<Stage> {
        let has_caller = |&stage: &Stage| {
            self.seated(stage, caller.rank).is_some_and(|party| party.caller.is(caller))
        };
        STAGES.into_iter().rev().find(has_caller)
    }

    fn next_number(&self) -> u64 {
        let live = self.live.iter().flatten().map(|job| job.number);
        live.chain(self.ended.iter().map(|job| job.number)).max().unwrap_or(0) + 1
    }

    fn advance(&mut self) {
        let (now, timeout) = (self.now, self.rules.liveness_timeout);
        for stage in STAGES {
            let Some(job) = &mut self.live[stage as usize] else { continue };
            // A party without a place is in no job yet, so its going fails none.
            for seat in &mut job.seats {
                seat.take_if(|party| !party.is_placed() && !party.is_present(timeout, now));
            }
            let is_gone = |it: &Party| {
                matches!(it.state, State::Left) || it.is_placed() && !it.is_connected()
            };
            if let Err(error) = job.advance(now) {
                self.end(stage, Err(error));
            } else if matches!(stage, Stage::Forming) && job.sequence > 0 {
                tracing::info!("job {} has started", job.number);
                let job = self.live[stage as usize].take().expect("it was just advanced");
                self.run(job);
            } else if matches!(stage, Stage::Running) && job.is_deserted(now) {
                self.retire_running();
            } else if matches!(stage, Stage::Forming) && job.parties().all(is_gone) {
                // Nobody is left to wait, and whoever comes back can start afresh.
                self.live[stage as usize] = None;
            }
        }
        self.place_waiting_parties();
    }

    fn run(&mut self, job: Job) {
        self.retire_running();
        (self.latest, self.has_run_a_job, self.survivors) = (Some(job.number), true, Vec::new());
        self.live[Stage::Running as usize] = Some(job);
    }

    /// Ends the running job, if there is one. The job fails if an allhands party has not said
    /// goodbye. A stock worker cannot say goodbye, and so is not blamed.
    fn retire_running(&mut self) {
        if let Some(job) = &self.live[Stage::Running as usize] {
            let result = job.lose(job.ranks(|it| it.caller.token.is_some() && !it.is_done()));
            self.end(Stage::Running, result);
        }
    }

    fn end(&mut self, stage: Stage, result: Result<()>) {
        let Some(mut job) = self.live[stage as usize].take() else { return };
        // The parties without a place are not part of this job, so they go on waiting.
        if self.stopped.is_none() && job.parties().any(|party| !party.is_placed()) {
            let mut next = Job::new(self.next_number().max(job.number + 1), self.rules);
            next.seats =
                job.seats.iter_mut().map(|seat| seat.take_if(|it| !it.is_placed())).collect();
            self.live[stage as usize] = Some(next);
        }
        // A job that fails before it has started can recover too, unless an earlier job may still go on.
        let is_alone = self.live.iter().all(Option::is_none)
            && !self.survivors.iter().any(|it| self.is_present(it));
        let may_recover = job.can_regroup()
            && result.as_ref().is_err_and(|error| match stage {
                Stage::Running => true,
                Stage::Forming => error.is_recoverable() && is_alone,
            });
        let Job { number, sequence, call, seats, .. } = job;
        match &result {
            Ok(()) => tracing::info!("job {number} ended after {sequence} rounds"),
            Err(error) => {
                let blamed = seats.iter().flatten().filter(|it| error.ranks().contains(&it.rank));
                let peers = Vec::from_iter(blamed.map(|it| &it.caller.connection.peer));
                tracing::warn!(?peers, "job {number} failed at call {call}: {error}");
            }
        }
        let callers = seats.iter().map(|seat| Some(seat.as_ref()?.caller.clone())).collect();
        let (at, sealed_reason, was_forming) =
            (self.now, Bytes::new(), matches!(stage, Stage::Forming));
        let ended = Ended { number, sequence, was_forming, callers, at, result, sealed_reason };
        let mut survivors = Vec::new();
        for mut party in seats.into_iter().flatten() {
            let stays = !matches!(party.state, State::Left);
            let is_calling = party.request().is_some();
            party.dismiss(if is_calling { Err(ended.refusal()) } else { ended.result.clone() });
            party.state = State::Computing;
            survivors.extend(stays.then_some(party));
        }
        if may_recover {
            (self.latest, self.survivors) = (Some(number), survivors);
        }
        self.ended.push_front(ended);
        self.ended.truncate(ENDED_JOBS_KEPT);
    }
}

pub(crate) fn stopped() -> Error {
    Error::new(ErrorKind::CoordinatorLost, "the hub was stopped")
}
