//! One job at the hub: a party for each rank, and the round that the parties have reached.
//!
//! A *round* collects a request from every party, and then answers them all. A call takes one round or
//! a few. To the hub, each group that `recover` or `admit` makes is a job of its own.

use std::time::Duration;

use super::Rules;
use super::party::{Party, State, Waiter, answer};
use super::round::{self, Outcome, Outcomes, RoundRequest};
use crate::error::{Error, ErrorKind, Result, name_ranks};
use crate::protocol::grpc::framing::field_bytes;

/// When requests disagree, how long the hub waits for the remaining requests, which show who is in
/// the majority.
const MISMATCH_PATIENCE: Duration = Duration::from_secs(1);
const FIRST_NOTICE: Duration = Duration::from_secs(5);
const NOTICE_INTERVAL: Duration = Duration::from_secs(60);

pub(super) struct Job {
    pub number: u64,
    /// The number of the open round.
    pub sequence: u64,
    /// The number of the latest call, as the parties count their calls.
    pub call: u64,
    /// The number of ranks. A group that has taken over from another may have fewer than the hub.
    pub size: usize,
    /// The parties, by the rank in their settings. Only in round 0 can there be fewer than `size`.
    pub seats: Vec<Option<Party>>,
    /// The last round's replies, kept for a party that did not get its own.
    last_outcomes: Option<Outcomes>,
    /// How long the round may be open before the log says who is being waited for.
    next_notice: Duration,
    rules: Rules,
}

impl Job {
    pub fn new(number: u64, rules: Rules) -> Self {
        let seats = (0..rules.world_size).map(|_| None).collect();
        let (size, next_notice) = (rules.world_size, FIRST_NOTICE);
        Self { number, sequence: 0, call: 0, size, seats, last_outcomes: None, next_notice, rules }
    }

    pub fn parties(&self) -> impl Iterator<Item = &Party> + Clone {
        self.seats.iter().flatten()
    }

    pub fn ranks(&self, wanted: impl Fn(&Party) -> bool) -> Vec<usize> {
        let mut ranks = Vec::from_iter(self.parties().filter(|it| wanted(it)).map(|it| it.rank));
        ranks.sort_unstable();
        ranks
    }

    fn is_full(&self) -> bool {
        self.parties().count() == self.size
    }

    /// Whether the job can have a successor. Stock workers cannot ask for a place in one.
    pub fn can_regroup(&self) -> bool {
        self.parties().all(|party| party.caller.token.is_some())
    }

    fn empty_seats(&self) -> Vec<usize> {
        (0..self.seats.len()).filter(|&rank| self.seats[rank].is_none()).collect()
    }

    /// Whether the request of the party in `seat` for call `sequence` is in the open round, or was in the last.
    pub fn has_request(&self, seat: usize, sequence: u64) -> bool {
        let is_calling = self.seats[seat].as_ref().is_some_and(|it| it.request().is_some());
        (is_calling && sequence == self.sequence) || self.sequence.checked_sub(1) == Some(sequence)
    }

    /// Takes the request of a seated party. An error fails the whole job, and has been sent to `waiter`
    /// already.
    pub fn accept(
        &mut self,
        seat: usize,
        request: RoundRequest,
        waiter: Waiter<Outcome>,
        now: Duration,
    ) -> Result<()> {
        let is_repeat = request.omits_payload && self.has_request(seat, request.sequence);
        let party = self.seats[seat].as_mut().expect("callers are seated first");
        let (rank, number, open) = (party.rank, request.sequence, self.sequence);
        let error = match (&mut party.state, &self.last_outcomes) {
            _ if request.omits_payload && !is_repeat => {
                let text =
                    format!("rank {rank} repeated call {number}, which the hub does not have");
                Error::blaming(ErrorKind::Mismatch, [rank], text)
            }
            (State::Computing, _) if number == open => match request.check(self.size) {
                Ok(()) => {
                    self.call = request.call.unwrap_or(number);
                    (party.state, party.waiting_since) =
                        (State::Calling(request, vec![waiter]), now);
                    return Ok(());
                }
                Err(why) => {
                    let text = format!("rank {rank} called {}, but {why}", request.describe());
                    Error::blaming(ErrorKind::InvalidInput, [rank], text)
                }
            },
            (State::Calling(first, waiters), _) if number == open => {
                let has_same_payload = is_repeat || first.payload.bytes == request.payload.bytes;
                if first.method == request.method && has_same_payload {
                    waiters.retain(|waiter| !waiter.is_closed());
                    waiters.push(waiter);
                } else {
                    answer([waiter], Err(duplicate(rank)));
                }
                return Ok(());
            }
            (_, Some(outcomes)) if is_repeat || party.answered == Some(request.digest()) => {
                answer([waiter], Ok(outcomes.of(rank)));
                return Ok(());
            }
            _ => wrong_sequence(rank, number, open),
        };
        answer([waiter], Err(error.clone()));
        Err(error)
    }

    /// Does whatever has become due, and fails if the job cannot go on.
    pub fn advance(&mut self, now: Duration) -> Result<()> {
        // In round 0, a request counts only while its sender still waits for the reply. A party
        // that died in that round has probably been started again, with other data.
        let is_in = |party: &Party| match self.sequence {
            0 => party.is_awaiting(),
            _ => party.request().is_some(),
        };
        if self.parties().all(is_in) && self.is_full() {
            self.finish_round()
        } else if self.parties().any(|party| party.request().is_some()) {
            self.wait_for_round(now)
        } else if self.parties().any(|party| matches!(party.state, State::Closing(_))) {
            self.wait_for_close(now)
        } else {
            Ok(())
        }
    }

    /// Whether every party has left or been lost.
    pub fn is_deserted(&self, now: Duration) -> bool {
        !self.parties().any(|party| party.is_present(self.rules.liveness_timeout, now))
    }

    fn compare(&self) -> Result<()> {
        let requests = self.parties().filter_map(|it| Some((it.rank, it.request()?)));
        round::compare(requests)
    }

    fn finish_round(&mut self) -> Result<()> {
        self.compare()?;
        let mut parties: Vec<&mut Party> = self.seats.iter_mut().flatten().collect();
        parties.sort_by_key(|party| party.rank);
        let (mut requests, mut waiters) = (Vec::with_capacity(self.size), Vec::new());
        for party in parties {
            if let State::Calling(request, its_waiters) =
                std::mem::replace(&mut party.state, State::Computing)
            {
                party.answered = Some(request.digest());
                requests.push(request);
                waiters.push(its_waiters);
            }
        }
        let outcomes = round::combine(requests);
        let fits = self.check_reply_size(outcomes.longest_bytes());
        for (rank, waiters) in waiters.into_iter().enumerate() {
            answer(waiters, fits.clone().map(|()| outcomes.of(rank)));
        }
        fits?;
        self.last_outcomes = Some(outcomes);
        self.sequence += 1;
        self.next_notice = FIRST_NOTICE;
        Ok(())
    }

    fn check_reply_size(&self, payload_bytes: usize) -> Result<()> {
        let (bytes, limit) = (field_bytes(payload_bytes), self.rules.max_message_bytes);
        if bytes <= limit {
            return Ok(());
        }
        let text = format!("the reply has {bytes} bytes, over the hub's message limit of {limit}");
        Err(Error::new(ErrorKind::InvalidInput, text))
    }

    fn wait_for_round(&mut self, now: Duration) -> Result<()> {
        let left = self.ranks(Party::is_done);
        if !left.is_empty() {
            let text = format!("{} left before call {}", name_ranks(&left), self.call);
            return Err(Error::blaming(ErrorKind::RankLeft, left, text));
        }
        self.check_alive(|_| true, now)?;
        let callers = self.parties().filter(|party| party.request().is_some());
        let last_call = callers.map(|party| party.waiting_since).max();
        if last_call.is_some_and(|at| now - at >= MISMATCH_PATIENCE) {
            self.compare()?;
        }
        self.check_patience(|party| party.request().is_none(), Some(self.call), now)
    }

    /// Answers the parties in `close` once all allhands parties are done. Stock workers cannot close, so
    /// nobody waits for them.
    fn wait_for_close(&mut self, now: Duration) -> Result<()> {
        let is_awaited = |party: &Party| party.caller.token.is_some() && !party.is_done();
        if !self.is_full() || self.parties().any(is_awaited) {
            self.check_alive(is_awaited, now)?;
            return self.check_patience(is_awaited, None, now);
        }
        let closers = self.seats.iter_mut().flatten().filter(|party| party.is_done());
        closers.for_each(|party| party.dismiss(Ok(())));
        Ok(())
    }

    fn check_alive(&self, matters: impl Fn(&Party) -> bool, now: Duration) -> Result<()> {
        let timeout = self.rules.liveness_timeout;
        self.lose(self.ranks(|party| matters(party) && party.is_lost(timeout, now)))
    }

    /// Fails with `RankLost` for the ranks in `lost`, unless there are none.
    pub fn lose(&self, lost: Vec<usize>) -> Result<()> {
        if lost.is_empty() {
            return Ok(());
        }
        let timeout = self.rules.liveness_timeout;
        let text = format!("lost {}: no sign of life for {timeout:?}", name_ranks(&lost));
        Err(Error::blaming(ErrorKind::RankLost, lost, text))
    }

    /// Fails if a party has waited too long for parties that have not arrived, or that are `late` to
    /// make `call`. Without a call, they are late to close.
    fn check_patience(
        &mut self,
        late: impl Fn(&Party) -> bool,
        call: Option<u64>,
        now: Duration,
    ) -> Result<()> {
        let forming = !self.is_full();
        let awaited = || if forming { self.empty_seats() } else { self.ranks(&late) };
        let deed = || match call {
            _ if forming => "arrive".to_owned(),
            Some(call) => format!("make call {call}"),
            None => "close".to_owned(),
        };
        let mut longest = Duration::ZERO;
        for party in self.parties() {
            if !matches!(party.state, State::Calling(..) | State::Closing(_)) {
                continue;
            }
            let waited = now - party.waiting_since;
            let (kind, limit) = match forming {
                true => (ErrorKind::Join, party.timeouts.join),
                false => (ErrorKind::Timeout, party.timeouts.call),
            };
            if waited > limit && !awaited().is_empty() {
                let (names, limit) = (name_ranks(&awaited()), humantime::format_duration(limit));
                let text = format!("timed out after {limit} waiting for {names} to {}", deed());
                return Err(Error::blaming(kind, awaited(), text));
            }
            longest = longest.max(waited);
        }
        if longest >= self.next_notice && !awaited().is_empty() {
            let (job, seconds, names) = (self.number, longest.as_secs(), name_ranks(&awaited()));
            tracing::warn!("job {job} has waited {seconds}s for {names} to {}", deed());
            self.next_notice = longest + NOTICE_INTERVAL;
        }
        Ok(())
    }
}

pub(super) fn duplicate(rank: usize) -> Error {
    let text = format!("duplicate rank: another party is already at work as rank {rank}");
    Error::blaming(ErrorKind::Join, [rank], text)
}

pub(super) fn wrong_sequence(rank: usize, sent: u64, expected: u64) -> Error {
    let text =
        format!("wrong sequence number: rank {rank} sent {sent} where the hub expected {expected}");
    Error::blaming(ErrorKind::Mismatch, [rank], text)
}
