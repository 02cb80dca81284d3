//! Decides which of the hub's jobs a request belongs to. It does no I/O and reads no clock.
//!
//! *Stock workers*, which are XGBoost's own federated workers, neither join nor leave. A new worker just
//! sends call 0, perhaps while the last job's workers are still connected. So beside the *running* job
//! there is a *forming* job, where newcomers gather. The forming job takes over when its call 0 is
//! complete. *Ended* jobs are remembered for a while, so that a party that calls again can be told why
//! its job ended.
//!
//! Allhands parties that call `recover` or `admit` gather in the forming job too, until
//! [`succession`] makes a new running job of them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::job::{Job, duplicate, wrong_sequence};
use super::party::{
    Application, Caller, Connection, Intent, Party, Rules, Standing, State, Timeouts, Waiter,
    answer,
};
use super::round::{Outcome, RoundRequest};
use super::succession::{self, Earlier};
use crate::call::OwnFault;
use crate::error::{Error, ErrorKind, Result, name_ranks};
use crate::protocol::grpc::membership::{Placement, Predecessor};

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
    was_forming: bool,
    callers: Vec<Option<Caller>>,
    at: Duration,
    result: Result<()>,
    /// Why a party failed the job, which only the other parties can read.
    sealed_reason: Bytes,
}

/// The hub's answer to a party that joins.
#[derive(Clone, Copy, Default)]
pub(crate) struct Joined {
    /// Whether the party's request for its next call has arrived already.
    pub has_request: bool,
    pub is_unplaced: bool,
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
    /// The number of the only job that may have a successor, which is the last job that ran.
    latest: Option<u64>,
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
        Self { live, ended, latest, survivors, stopped: None, rules, now: Duration::ZERO }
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
            return Ok(Joined::default());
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
        let is_founder = |party: &Party| matches!(&party.standing, Standing::Placed(it) if it.parties.is_empty());
        let party = self.find(&caller).and_then(|stage| self.seated(stage, seat));
        Ok(Joined { has_request, is_unplaced: !party.is_some_and(is_founder) })
    }

    /// Checks that a party may ask for a place in the next group, and takes it out of its earlier group.
    fn apply(&mut self, caller: &Caller, predecessor: Predecessor) -> Result<Standing> {
        let (seat, parties) = (caller.rank, &predecessor.parties);
        let earlier_rank = parties.iter().position(|&party| party as usize == seat);
        let are_known = parties.iter().all(|&party| (party as usize) < self.rules.world_size);
        let Some(earlier_rank) = earlier_rank.filter(|_| are_known) else {
            return Err(Error::new(
                ErrorKind::Join,
                "the party's earlier group is not of this hub",
            ));
        };
        let earlier = Caller { token: Some(predecessor.token), ..caller.clone() };
        let live = self.find(&earlier);
        let ended = self.ended.iter().find(|job| job.knows(&earlier)).map(|job| job.number);
        let differs =
            |it: &Party| it.application().is_some_and(|it| it.predecessor.parties != *parties);
        let is_of_another_group =
            self.live[Stage::Forming as usize].iter().flat_map(Job::parties).any(differs);
        match live {
            Some(stage) if !self.job(stage).can_regroup() => {
                let text = "a job that has stock XGBoost workers cannot change its members";
                return Err(Error::new(ErrorKind::Unsupported, text));
            }
            // The other parties may still need the reply to the call in which they agreed to admit.
            Some(stage) if predecessor.is_admission => self.party(stage, seat).dismiss(Ok(())),
            Some(stage) => {
                let fault = OwnFault::aborted("it called recover");
                self.end(stage, Err(fault.blame(earlier_rank, None)));
            }
            None if ended != self.latest || is_of_another_group => return Err(dropped()),
            None => {}
        }
        // A party that asks again takes the place of its first attempt.
        if let Some(forming) = &mut self.live[Stage::Forming as usize] {
            let is_first_attempt = |party: &mut Party| {
                party.application().is_some_and(|it| it.predecessor.token == predecessor.token)
            };
            forming.seats[seat].take_if(is_first_attempt);
        }
        let is_survivor = |party: &Party| party.caller.is(&earlier) && self.is_present(party);
        let was_given_up = live.is_none() && !self.survivors.iter().any(is_survivor);
        let patience = Duration::from_millis(predecessor.recovery_timeout_ms);
        let deadline = self.now + patience.min(self.rules.call_timeout);
        Ok(Standing::Applicant(Application { predecessor, earlier_rank, deadline, was_given_up }))
    }

    /// Tells the party which group it belongs to, as soon as that has been decided.
    pub fn place(&mut self, caller: &Caller, waiter: Waiter<Arc<Placement>>) {
        let Some(stage) = self.find(caller) else {
            let ended = self.ended.iter().find(|job| job.knows(caller));
            return answer([waiter], Err(ended.map_or_else(dropped, Ended::refusal)));
        };
        let party = self.party(stage, caller.rank);
        match &party.standing {
            Standing::Placed(placement) => answer([waiter], Ok(placement.clone())),
            _ => party.state = State::Placing(waiter),
        }
    }

    pub fn newcomers(&self) -> usize {
        self.live[Stage::Forming as usize].iter().flat_map(succession::newcomers).count()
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
        self.survivors.clear();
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

    fn is_present(&self, party: &Party) -> bool {
        party.is_present(self.rules.liveness_timeout, self.now)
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
    /// A new party is a founder unless `standing` says otherwise.
    fn seat(&mut self, caller: Caller, sequence: u64, standing: Option<Standing>) -> Result<Stage> {
        self.stopped.clone().map_or(Ok(()), Err)?;
        let (rank, now) = (caller.rank, self.now);
        let starts_over = caller.token.is_none() && sequence == 0;
        let stage = match self.find(&caller) {
            Some(Stage::Running) if starts_over && !self.is_held(Stage::Running, rank) => {
                self.party(Stage::Running, rank).dismiss(Ok(()));
                return self.admit(caller, None);
            }
            Some(Stage::Running) if starts_over => return Err(duplicate(rank)),
            Some(Stage::Forming) if starts_over && !self.is_held(Stage::Forming, rank) => {
                return self.admit(caller, None);
            }
            Some(stage) => stage,
            None if starts_over => return self.admit(caller, None),
            None => match self.ended.iter().find(|job| job.knows(&caller)) {
                Some(job) => return Err(job.refusal()),
                None if sequence == 0 => return self.admit(caller, standing),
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
        let is_at_work = !party.is_done();
        // The rank's holder is still at work, so a party that waits with that rank in the forming job is
        // a duplicate.
        if let (Stage::Running, true, [_, Some(forming)]) = (stage, is_at_work, &mut self.live)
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
                    || job.seats[rank].as_ref().is_none_or(has_token);
                if is_taken { Err(duplicate(rank)) } else { Ok(Stage::Running) }
            }
            (_, Some(job)) if is_at(job.sequence) && job.result.is_err() => Err(job.refusal()),
            (job, _) => Err(wrong_sequence(rank, sequence, job.as_ref().map_or(0, |j| j.sequence))),
        }
    }

    /// Gives a new party its seat in the forming job.
    fn admit(&mut self, caller: Caller, standing: Option<Standing>) -> Result<Stage> {
        let (rank, rules, now) = (caller.rank, self.rules, self.now);
        if STAGES.into_iter().any(|stage| self.is_held(stage, rank)) {
            return Err(duplicate(rank));
        }
        // An applicant has only just left its earlier group, and nothing may be decided without it.
        if !matches!(standing, Some(Standing::Applicant(_))) {
            // Clears away a forming job whose parties have all died since the last tick.
            self.advance();
            if self.live[Stage::Forming as usize].is_none() {
                self.tell_latecomer(&caller)?;
            }
        }
        let number = self.next_number();
        let job = self.live[Stage::Forming as usize].get_or_insert_with(|| Job::new(number, rules));
        let timeouts = Timeouts { join: rules.call_timeout, call: rules.call_timeout };
        let peer = caller.connection.peer.clone();
        let mut party = Party::new(caller, timeouts, now);
        party.standing = standing.unwrap_or(party.standing);
        if let Some(mut replaced) = job.seats[rank].replace(party) {
            replaced.dismiss(Err(duplicate(rank)));
        }
        let (number, here, size) = (job.number, job.parties().count(), rules.world_size);
        tracing::info!("job {number}: rank {rank} arrived from {peer} ({here} of {size})");
        Ok(Stage::Forming)
    }

    fn next_number(&self) -> u64 {
        let live = self.live.iter().flatten().map(|job| job.number);
        live.chain(self.ended.iter().map(|job| job.number)).max().unwrap_or(0) + 1
    }

    /// A job may fail before all its parties have arrived. A party that arrives just afterwards is told
    /// why, or it would wait for ranks that have given up.
    fn tell_latecomer(&mut self, caller: &Caller) -> Result<()> {
        let Some(job) = self.ended.front_mut() else { return Ok(()) };
        match &job.result {
            Err(error)
                if job.callers[caller.rank].is_none()
                    && job.was_forming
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
        let (now, timeout) = (self.now, self.rules.liveness_timeout);
        for stage in STAGES {
            let Some(job) = &mut self.live[stage as usize] else { continue };
            // A party without a place is in no job yet, so its going fails none.
            for seat in &mut job.seats {
                seat.take_if(|party| !party.is_placed() && !party.is_present(timeout, now));
            }
            let is_gone = |it: &Party| matches!(it.state, State::Left) || !it.is_connected();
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

    fn place_waiting_parties(&mut self) {
        let [running, Some(forming)] = &self.live else { return };
        let running = running.iter().filter(|job| job.can_regroup()).flat_map(Job::parties);
        let has_incumbents = running.chain(&self.survivors).any(|party| {
            self.is_present(party) && !party.is_done() && forming.seats[party.caller.rank].is_none()
        });
        let earlier = self.latest.map_or(Earlier::Unknown, |_| Earlier::Known { has_incumbents });
        let now = self.now;
        if let Some(members) = succession::decide(self.job(Stage::Forming), earlier, now) {
            self.start_successor(members);
        }
        // A founder expects a job of all the parties. That job cannot start while a smaller group runs.
        if let [Some(running), Some(forming)] = &mut self.live
            && running.parties().any(|it| !it.is_done())
        {
            let left_out = forming.seats.iter_mut().zip(&running.seats).filter(|it| it.1.is_none());
            for mut founder in left_out.filter_map(|(seat, _)| seat.take_if(|it| it.is_placed())) {
                founder.dismiss(Err(runs_without_founder()));
            }
        }
    }

    fn start_successor(&mut self, members: Vec<Party>) {
        // The forming job has a number already, under which its parties' arrival was logged.
        let (next, rules) = (self.next_number(), self.rules);
        let mut job =
            Job::new(std::mem::replace(&mut self.job(Stage::Forming).number, next), rules);
        let seats: Vec<usize> = members.iter().map(|party| party.caller.rank).collect();
        tracing::info!("job {} takes over, and its ranks are the parties {seats:?}", job.number);
        job.size = members.len();
        seats.into_iter().zip(members).for_each(|(seat, party)| job.seats[seat] = Some(party));
        self.run(job);
    }

    fn run(&mut self, job: Job) {
        self.retire_running();
        (self.latest, self.survivors) = (Some(job.number), Vec::new());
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
        let Some(job) = self.live[stage as usize].take() else { return };
        // A job that fails before it has started can recover too, unless another job is running.
        let may_recover = job.can_regroup()
            && result.as_ref().is_err_and(|error| match stage {
                Stage::Running => true,
                Stage::Forming => error.is_recoverable() && self.live.iter().all(Option::is_none),
            });
        let Job { number, sequence, call, seats, .. } = job;
        match &result {
            Ok(()) => tracing::info!("job {number} ended after {sequence} rounds"),
            Err(error) => tracing::warn!("job {number} failed at call {call}: {error}"),
        }
        let callers = seats.iter().map(|seat| Some(seat.as_ref()?.caller.clone())).collect();
        let (at, sealed_reason, was_forming) =
            (self.now, Bytes::new(), matches!(stage, Stage::Forming));
        let ended = Ended { number, sequence, was_forming, callers, at, result, sealed_reason };
        let mut survivors = Vec::new();
        for mut party in seats.into_iter().flatten() {
            let stays = party.is_placed() && !matches!(party.state, State::Left);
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

pub(crate) fn runs_without_founder() -> Error {
    let text = "a job is running without this party, which must join again to enter it";
    Error::new(ErrorKind::Join, text)
}

fn dropped() -> Error {
    let text = "the other parties have gone on without this party, which may join again";
    Error::new(ErrorKind::Join, text)
}

pub(crate) fn stopped() -> Error {
    Error::new(ErrorKind::CoordinatorLost, "the hub was stopped")
}

fn unknown() -> Error {
    Error::new(ErrorKind::CoordinatorLost, "the hub does not know this job; was it restarted?")
}
