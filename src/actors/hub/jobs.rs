//! Decides which of the hub's jobs a request belongs to. It does no I/O and reads no clock.
//!
//! *Stock workers*, which are XGBoost's own federated workers, neither join nor leave. A new worker just
//! sends call 0, perhaps while the last job's workers are still connected. So beside the *running* job
//! there is a *forming* job, where newcomers gather. The forming job takes over when its call 0 is
//! complete. *Ended* jobs are remembered for a while, so that a party that calls again can be told why
//! its job ended.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::job::{Job, duplicate, wrong_sequence};
use super::party::{Caller, Connection, Party, Rules, State, Timeouts, Waiter, answer};
use super::round::{Outcome, RoundRequest};
use crate::error::{Error, ErrorKind, Result, name_ranks};

const ENDED_JOBS_KEPT: usize = 16;

#[derive(Clone, Copy)]
enum Stage {
    Running,
    Forming,
}

const STAGES: [Stage; 2] = [Stage::Running, Stage::Forming];

struct Ended {
    number: u64,
    sequence: u64,
    callers: Vec<Option<Caller>>,
    at: Duration,
    result: Result<()>,
}

impl Ended {
    fn knows(&self, caller: &Caller) -> bool {
        self.callers[caller.rank].as_ref().is_some_and(|known| known.is(caller))
    }

    fn refusal(&self) -> Error {
        self.result.clone().err().unwrap_or_else(|| {
            let text = "the job is over: its parties fell silent, or a new job took its place";
            Error::new(ErrorKind::CoordinatorLost, text)
        })
    }
}

pub(super) struct Jobs {
    /// The running job and the forming job, indexed by [`Stage`].
    live: [Option<Job>; 2],
    /// Newest first.
    ended: VecDeque<Ended>,
    stopped: Option<Error>,
    rules: Rules,
    now: Duration,
}

impl Jobs {
    pub fn new(rules: Rules) -> Self {
        let (live, ended) = ([None, None], VecDeque::new());
        Self { live, ended, stopped: None, rules, now: Duration::ZERO }
    }

    pub fn tick(&mut self, now: Duration) {
        self.now = now;
        for job in self.live.iter_mut().flatten() {
            for party in job.seats.iter_mut().flatten() {
                party.take_pulse(self.rules, now);
            }
        }
        self.advance();
    }

    /// Seats an allhands party, or takes it back on a new connection. Returns whether its request
    /// for call `sequence` has arrived already.
    pub fn join(&mut self, caller: Caller, sequence: u64, timeouts: Timeouts) -> Result<bool> {
        let (rank, limit) = (caller.rank, self.rules.call_timeout);
        // A party whose job has ended well may have missed the answer to its `close`, so it must be
        // let in to ask again.
        let has_ended_well = |job: &Ended| job.knows(&caller) && job.result.is_ok();
        if self.find(&caller).is_none() && self.ended.iter().any(has_ended_well) {
            return Ok(false);
        }
        let stage = self.seat(caller, sequence)?;
        self.party(stage, rank).timeouts =
            Timeouts { join: timeouts.join.min(limit), call: timeouts.call.min(limit) };
        let has_request = self.job(stage).has_request(rank, sequence);
        self.advance();
        Ok(has_request)
    }

    pub fn call(&mut self, caller: Caller, request: RoundRequest, waiter: Waiter<Outcome>) {
        let (rank, now) = (caller.rank, self.now);
        match self.seat(caller, request.sequence) {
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
            self.advance();
        }
    }

    pub fn abort(&mut self, caller: &Caller, error: Error) {
        if let Some(stage) = self.find(caller) {
            self.end(stage, Err(error));
        }
    }

    /// Fails the job whose request on `connection` was refused unread, and returns the error for
    /// that request.
    pub fn refuse(&mut self, connection: &Arc<Connection>, reason: &str) -> Error {
        for stage in STAGES.into_iter().rev() {
            let parties = self.live[stage as usize].iter().flat_map(Job::parties);
            let senders = parties.filter(|party| {
                Arc::ptr_eq(&party.caller.connection, connection) && !party.is_awaiting()
            });
            let ranks: Vec<usize> = senders.map(|party| party.caller.rank).collect();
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
        let error = stopped();
        for stage in STAGES {
            // A stock worker never says that it has finished, so a closed connection counts as finished.
            let is_over = |job: &Job| job.parties().all(|it| it.is_done() || !it.is_connected());
            match &self.live[stage as usize] {
                Some(job) if is_over(job) => self.end(stage, Ok(())),
                Some(_) => self.end(stage, Err(error.clone())),
                None => {}
            }
        }
        self.stopped = Some(error);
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

    fn is_held(&self, stage: Stage, rank: usize) -> bool {
        let holds = |party: &Party| party.holds_its_rank(self.rules.liveness_timeout, self.now);
        self.seated(stage, rank).is_some_and(holds)
    }

    /// The live job that has this caller. A stock worker that starts over on its old connection is in
    /// both jobs, and its requests belong to the forming job.
    fn find(&self, caller: &Caller) -> Option<Stage> {
        let has_caller = |&stage: &Stage| {
            self.seated(stage, caller.rank).is_some_and(|party| party.caller.is(caller))
        };
        STAGES.into_iter().rev().find(has_caller)
    }

    /// Finds the caller's seat, or gives it a seat. An error refuses only this caller, and fails no job.
    fn seat(&mut self, caller: Caller, sequence: u64) -> Result<Stage> {
        self.stopped.clone().map_or(Ok(()), Err)?;
        let (rank, now) = (caller.rank, self.now);
        let starts_over = caller.token.is_none() && sequence == 0;
        let stage = match self.find(&caller) {
            Some(Stage::Running) if starts_over && !self.is_held(Stage::Running, rank) => {
                self.party(Stage::Running, rank).dismiss(Ok(()));
                return self.admit(caller);
            }
            Some(Stage::Running) if starts_over => return Err(duplicate(rank)),
            Some(Stage::Forming) if starts_over && !self.is_held(Stage::Forming, rank) => {
                return self.admit(caller);
            }
            Some(stage) => stage,
            None if starts_over => return self.admit(caller),
            None => match self.ended.iter().find(|job| job.knows(&caller)) {
                Some(job) => return Err(job.refusal()),
                None if sequence == 0 => return self.admit(caller),
                None if caller.token.is_some() => return Err(unknown()),
                None => self.reconnect(rank, sequence)?,
            },
        };
        let party = self.party(stage, rank);
        // A slow link may deliver a request long after its sender has repeated it and moved on.
        if caller.token.is_some() && caller.connection.number < party.caller.connection.number {
            return Err(Error::new(ErrorKind::Join, "the party has a newer connection"));
        }
        party.hear(caller, now);
        // The rank's holder is still at work, so a party that waits with that rank in the forming job is
        // a duplicate.
        if let (Stage::Running, [_, Some(forming)]) = (stage, &mut self.live)
            && let Some(mut twin) = forming.seats[rank].take()
        {
            twin.dismiss(Err(duplicate(rank)));
        }
        Ok(stage)
    }

    /// Places a stock worker that turns up on a new connection in the middle of a job.
    fn reconnect(&self, rank: usize, sequence: u64) -> Result<Stage> {
        let is_at = |open: u64| sequence == open || sequence.checked_add(1) == Some(open);
        match (&self.live[Stage::Running as usize], self.ended.front()) {
            (Some(job), _) if is_at(job.sequence) => {
                let has_token = |party: &Party| party.caller.token.is_some();
                let is_taken = self.is_held(Stage::Running, rank)
                    || job.seats[rank].as_ref().is_some_and(has_token);
                if is_taken { Err(duplicate(rank)) } else { Ok(Stage::Running) }
            }
            (_, Some(job)) if is_at(job.sequence) && job.result.is_err() => Err(job.refusal()),
            (job, _) => Err(wrong_sequence(rank, sequence, job.as_ref().map_or(0, |j| j.sequence))),
        }
    }

    /// Gives a newcomer its seat in the forming job.
    fn admit(&mut self, caller: Caller) -> Result<Stage> {
        let (rank, rules, now) = (caller.rank, self.rules, self.now);
        if STAGES.into_iter().any(|stage| self.is_held(stage, rank)) {
            return Err(duplicate(rank));
        }
        // Clears away a forming job whose parties have all died since the last tick.
        self.advance();
        if self.live[Stage::Forming as usize].is_none() {
            self.tell_latecomer(&caller)?;
        }
        let live = self.live.iter().flatten().map(|job| job.number);
        let number = live.chain(self.ended.iter().map(|job| job.number)).max().unwrap_or(0) + 1;
        let job = self.live[Stage::Forming as usize].get_or_insert_with(|| Job::new(number, rules));
        let timeouts = Timeouts { join: rules.call_timeout, call: rules.call_timeout };
        let peer = caller.connection.peer.clone();
        if let Some(mut replaced) = job.seats[rank].replace(Party::new(caller, timeouts, now)) {
            replaced.dismiss(Err(duplicate(rank)));
        }
        let (number, here, size) = (job.number, job.parties().count(), rules.world_size);
        tracing::info!("job {number}: rank {rank} arrived from {peer} ({here} of {size})");
        Ok(Stage::Forming)
    }

    /// A job may fail before all its parties have arrived. A party that arrives just afterwards is told
    /// why, or it would wait for ranks that have given up.
    fn tell_latecomer(&mut self, caller: &Caller) -> Result<()> {
        let Some(job) = self.ended.front_mut() else { return Ok(()) };
        match &job.result {
            Err(error)
                if job.callers[caller.rank].is_none()
                    && self.now - job.at <= self.rules.liveness_timeout
                    && !matches!(error.kind(), ErrorKind::Join | ErrorKind::RankLost) =>
            {
                job.callers[caller.rank] = Some(caller.clone());
                Err(error.clone())
            }
            _ => Ok(()),
        }
    }

    fn advance(&mut self) {
        let now = self.now;
        for stage in STAGES {
            let Some(job) = &mut self.live[stage as usize] else { continue };
            let is_gone = |it: &Party| matches!(it.state, State::Left) || !it.is_connected();
            if let Err(error) = job.advance(now) {
                self.end(stage, Err(error));
            } else if matches!(stage, Stage::Forming) && job.sequence > 0 {
                tracing::info!("job {} has started", job.number);
                self.retire_running();
                self.live.swap(Stage::Running as usize, Stage::Forming as usize);
            } else if matches!(stage, Stage::Running) && job.is_deserted(now) {
                self.retire_running();
            } else if matches!(stage, Stage::Forming) && job.parties().all(is_gone) {
                // Nobody is left to wait, and whoever comes back can start afresh.
                self.live[stage as usize] = None;
            }
        }
    }

    /// Ends the running job, if there is one. The job fails if an allhands party has not said
    /// goodbye. A stock worker cannot say goodbye, and so is not blamed.
    fn retire_running(&mut self) {
        if let Some(job) = &self.live[Stage::Running as usize] {
            let missed = job.parties().filter(|it| it.caller.token.is_some() && !it.is_done());
            let result = job.lose(missed.map(|party| party.caller.rank).collect());
            self.end(Stage::Running, result);
        }
    }

    fn end(&mut self, stage: Stage, result: Result<()>) {
        let Some(Job { number, sequence, seats, .. }) = self.live[stage as usize].take() else {
            return;
        };
        match &result {
            Ok(()) => tracing::info!("job {number} ended after {sequence} calls"),
            Err(error) => tracing::warn!("job {number} failed at call {sequence}: {error}"),
        }
        let mut ended = Ended { number, sequence, callers: Vec::new(), at: self.now, result };
        for seat in seats {
            let caller = seat.map(|mut party| {
                let is_calling = party.request().is_some();
                party.dismiss(if is_calling { Err(ended.refusal()) } else { ended.result.clone() });
                party.caller
            });
            ended.callers.push(caller);
        }
        self.ended.push_front(ended);
        self.ended.truncate(ENDED_JOBS_KEPT);
    }
}

pub(crate) fn stopped() -> Error {
    Error::new(ErrorKind::CoordinatorLost, "the hub was stopped")
}

fn unknown() -> Error {
    Error::new(ErrorKind::CoordinatorLost, "the hub does not know this job; was it restarted?")
}
