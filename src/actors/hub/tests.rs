//! The hub's logic in virtual time, with no actor and no socket.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::sync::oneshot::{self, Receiver};

use super::*;
use crate::error::{ErrorKind, Result};
use crate::protocol::grpc::federated::{DataType, ReduceOperation};
use crate::protocol::grpc::membership::Predecessor;
use crate::protocol::grpc::{Method, Reduction};
use crate::reduce::{ElementType, Op};

const TICK: Duration = Duration::from_millis(100);
const RULES: Rules = Rules {
    world_size: 3,
    liveness_timeout: Duration::from_secs(10),
    call_timeout: Duration::from_secs(120),
    idle_timeout: Duration::from_secs(1800),
    max_message_bytes: 1024,
};

type Answer = Receiver<Result<Outcome>>;

struct Bench {
    jobs: Jobs,
    now: Duration,
}

fn stock(rank: usize) -> Caller {
    Caller { rank, token: None, connection: Arc::default() }
}

fn redial(caller: &Caller) -> Caller {
    cut(caller);
    let connection = Connection { number: caller.connection.number + 1, ..Connection::default() };
    Caller { connection: Arc::new(connection), ..caller.clone() }
}

fn cut(caller: &Caller) {
    caller.connection.closed.store(true, Ordering::Relaxed);
}

fn sum(element: ElementType) -> Method {
    Method::Allreduce(Reduction::new(element, Op::Sum).unwrap())
}

fn bytes(mut answer: Answer) -> Vec<u8> {
    answer.try_recv().expect("the call is still waiting").unwrap().concat()
}

#[track_caller]
fn assert_fails<T>(mut answer: Receiver<Result<T>>, kind: ErrorKind, ranks: &[usize], text: &str) {
    let error = answer.try_recv().expect("the call is still waiting").map(drop).unwrap_err();
    assert_eq!((error.kind(), error.ranks()), (kind, ranks), "{error}");
    assert!(error.to_string().contains(text), "{error}");
}

impl Bench {
    fn new() -> Self {
        Self { jobs: Jobs::new(RULES), now: Duration::ZERO }
    }

    /// Three stock workers that have made call 0.
    fn start_stock(&mut self) -> [Caller; 3] {
        let callers = [0, 1, 2].map(stock);
        self.round(&callers, 0);
        callers
    }

    fn join(&mut self, rank: usize, token: u64) -> Result<Caller> {
        let caller = Caller { token: Some(token), ..stock(rank) };
        let timeouts = Timeouts { join: Duration::from_secs(30), call: Duration::MAX };
        self.jobs.join(caller.clone(), 0, timeouts, Intent::Found).map(|_| caller)
    }

    fn call(&mut self, caller: &Caller, sequence: u64, method: Method, data: &[u8]) -> Answer {
        let (waiter, answer) = oneshot::channel();
        let payload = Payload { bytes: data.into(), _reservation: None };
        self.jobs.call(
            caller.clone(),
            RoundRequest {
                sequence,
                method,
                purpose: None,
                call: None,
                payload,
                omits_payload: false,
            },
            waiter,
        );
        answer
    }

    /// Adds the caller's rank + 1, so a whole round gives 6.
    fn add(&mut self, caller: &Caller, sequence: u64) -> Answer {
        self.call(caller, sequence, sum(ElementType::U8), &[caller.rank as u8 + 1])
    }

    #[track_caller]
    fn round(&mut self, callers: &[Caller; 3], sequence: u64) {
        let answers = callers.each_ref().map(|caller| self.add(caller, sequence));
        assert_eq!(answers.map(bytes), [[6]; 3]);
    }

    fn close(&mut self, caller: &Caller) -> Receiver<Result<()>> {
        let (waiter, answer) = oneshot::channel();
        self.jobs.close(caller, waiter);
        answer
    }

    /// Lets time pass, during which only the `lively` answer pings.
    fn pass(&mut self, seconds: u64, lively: &[&Caller]) {
        let end = self.now + Duration::from_secs(seconds);
        while self.now < end {
            self.now += TICK;
            lively.iter().for_each(|it| _ = it.connection.pulse.fetch_add(1, Ordering::Relaxed));
            self.jobs.tick(self.now);
        }
    }
}

#[test]
fn floats_are_added_in_rank_order_however_they_arrive() {
    // In any order that does not start with the first two, the 1 is rounded away.
    let values = [1e8f32, -1e8, 1.0];
    for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
        let mut hub = Bench::new();
        let method = sum(ElementType::F32);
        let answers =
            order.map(|rank| hub.call(&stock(rank), 0, method, &values[rank].to_ne_bytes()));
        assert_eq!(answers.map(bytes), [1f32.to_ne_bytes(); 3]);
    }
}

#[test]
fn the_odd_one_out_is_named_whatever_it_differs_on() {
    let max = Method::Allreduce(Reduction::new(ElementType::I32, Op::Max).unwrap());
    let (gather, from) = (Method::Allgather, |root| Method::Broadcast { root });
    for (usual, odd, odd_len, text) in [
        (gather, Method::AllgatherV, 4, "rank 1 called AllgatherV"),
        (
            gather,
            gather,
            0,
            "ranks 0, 2 called Allgather(4 bytes); rank 1 called Allgather(0 bytes)",
        ),
        (sum(ElementType::I32), sum(ElementType::F32), 4, "SUM of FLOAT"),
        (sum(ElementType::I32), max, 4, "MAX of INT32"),
        (max, max, 8, "rank 1 called Allreduce(8 bytes"),
        (from(0), from(1), 4, "rank 1 called Broadcast(root 1)"),
    ] {
        let mut hub = Bench::new();
        let calls = [(0, usual, 4), (1, odd, odd_len), (2, usual, 4)];
        let answers =
            calls.map(|(rank, method, len)| hub.call(&stock(rank), 0, method, &vec![0; len]));
        answers.into_iter().for_each(|it| assert_fails(it, ErrorKind::Mismatch, &[1], text));
        hub.start_stock();
    }
}

#[test]
fn a_disagreement_does_not_wait_for_a_slow_party() {
    let mut hub = Bench::new();
    let [a, b, c] = hub.start_stock();
    let answers = [hub.add(&a, 1), hub.call(&b, 1, Method::Allgather, &[])];
    hub.pass(2, &[&a, &b, &c]);
    for answer in answers.into_iter().chain([hub.add(&c, 1)]) {
        assert_fails(answer, ErrorKind::Mismatch, &[0, 1], "mismatched calls");
    }
}

#[test]
fn an_impossible_request_fails_the_job_even_for_those_still_to_arrive() {
    let reduce = |data_type: i32, operation: ReduceOperation| {
        Method::Allreduce(Reduction { data_type, operation: operation.into() })
    };
    for (method, len, text) in [
        (reduce(DataType::LongDouble.into(), ReduceOperation::Sum), 16, "SUM of LONG_DOUBLE"),
        (reduce(99, ReduceOperation::Sum), 4, "unknown type 99"),
        (reduce(DataType::Float.into(), ReduceOperation::BitwiseOr), 4, "integers only"),
        (Method::Allreduce(Reduction { data_type: 1, operation: -1 }), 4, "unknown operation -1"),
        (sum(ElementType::F64), 12, "each element takes 8 bytes"),
        (Method::Broadcast { root: 3 }, 0, "from 0 to 2"),
        (Method::Broadcast { root: -1 }, 0, "from 0 to 2"),
    ] {
        let mut hub = Bench::new();
        let early = hub.add(&stock(0), 0);
        let answers = [early, hub.call(&stock(1), 0, method, &vec![0; len]), hub.add(&stock(2), 0)];
        answers.into_iter().for_each(|it| assert_fails(it, ErrorKind::InvalidInput, &[1], text));
        hub.start_stock();
    }
}

#[test]
fn a_gather_over_the_message_limit_is_refused() {
    let mut hub = Bench::new();
    for answer in [0, 1, 2].map(|rank| hub.call(&stock(rank), 0, Method::AllgatherV, &[0; 400])) {
        assert_fails(answer, ErrorKind::InvalidInput, &[], "message limit of 1024");
    }
}

#[test]
fn a_party_out_of_step_fails_its_job_and_a_stray_does_not() {
    let mut hub = Bench::new();
    let callers = hub.start_stock();
    assert_fails(
        hub.add(&stock(1), 7),
        ErrorKind::Mismatch,
        &[1],
        "sent 7 where the hub expected 1",
    );
    hub.round(&callers, 1);
    for answer in [hub.add(&callers[0], 2), hub.add(&callers[1], u64::MAX)] {
        assert_fails(answer, ErrorKind::Mismatch, &[1], "wrong sequence number");
    }
}

#[test]
fn a_duplicate_is_turned_away_and_the_job_goes_on() {
    let mut hub = Bench::new();
    let [a, b, c] = hub.start_stock();
    let first = hub.add(&a, 1);
    for sequence in [0, 1] {
        assert_fails(hub.add(&stock(0), sequence), ErrorKind::Join, &[0], "duplicate rank");
    }
    // Rank 1 is between calls, so this may be the next job's rank 1, until the old one calls again.
    let twin = hub.add(&stock(1), 0);
    assert!(twin.is_empty());
    assert_eq!([first, hub.add(&b, 1), hub.add(&c, 1)].map(bytes), [[6]; 3]);
    assert_fails(twin, ErrorKind::Join, &[1], "duplicate rank");
}

#[test]
fn a_repeated_request_counts_once_before_and_after_its_round_ends() {
    let mut hub = Bench::new();
    let [a, b, c] = hub.start_stock();
    drop(hub.add(&a, 1));
    let a = redial(&a);
    hub.pass(9, &[&b, &c]);
    assert_eq!([hub.add(&a, 1), hub.add(&b, 1), hub.add(&c, 1)].map(bytes), [[6]; 3]);

    let ahead = hub.add(&a, 2);
    let b = redial(&b);
    assert_eq!(bytes(hub.add(&b, 1)), [6]);
    assert_eq!([ahead, hub.add(&b, 2), hub.add(&c, 2)].map(bytes), [[6]; 3]);

    let not_a_repeat = hub.call(&c, 2, sum(ElementType::U8), &[9]);
    assert_fails(not_a_repeat, ErrorKind::Mismatch, &[2], "wrong sequence number");
}

#[test]
fn a_request_that_was_held_up_on_an_abandoned_connection_changes_nothing() {
    let mut hub = Bench::new();
    let mut callers = [0, 1, 2].map(|rank| hub.join(rank, rank as u64).unwrap());
    let abandoned = callers[1].clone();
    callers[1] = redial(&abandoned);
    (0..3).for_each(|sequence| hub.round(&callers, sequence));
    for sequence in [0, 2] {
        assert_fails(hub.add(&abandoned, sequence), ErrorKind::Join, &[], "newer connection");
    }
    let waiting = hub.add(&callers[0], 3);
    hub.pass(30, &callers.each_ref());
    assert_eq!([waiting, hub.add(&callers[1], 3), hub.add(&callers[2], 3)].map(bytes), [[6]; 3]);
}

#[test]
fn a_dead_party_is_named_to_those_waiting_and_to_those_who_call_later() {
    let mut hub = Bench::new();
    let [a, b, c] = hub.start_stock();
    let waiting = hub.add(&a, 1);
    cut(&c);
    hub.pass(10, &[&a, &b]);
    assert!(waiting.is_empty());
    hub.pass(1, &[&a, &b]);
    let next_job = hub.start_stock();
    for answer in [waiting, hub.add(&b, 1)] {
        assert_fails(answer, ErrorKind::RankLost, &[2], "lost rank 2");
    }
    hub.round(&next_job, 1);
}

#[test]
fn only_a_stock_worker_between_calls_may_answer_pings_late() {
    for (token, seconds) in [(None, 16), (Some(7), 10)] {
        let mut hub = Bench::new();
        let callers = [stock(0), stock(1), Caller { token, ..stock(2) }];
        hub.round(&callers, 0);
        let waiting = hub.add(&callers[0], 1);
        hub.pass(seconds, &[&callers[0], &callers[1]]);
        assert!(waiting.is_empty());
        hub.pass(1, &[&callers[0], &callers[1]]);
        assert_fails(waiting, ErrorKind::RankLost, &[2], "lost rank 2");
    }
}

#[test]
fn a_slow_party_is_waited_for_until_the_call_timeout() {
    let mut hub = Bench::new();
    let [a, b, c] = hub.start_stock();
    let waiting = hub.add(&a, 1);
    hub.pass(120, &[&a, &b, &c]);
    assert!(waiting.is_empty());
    hub.pass(1, &[&a, &b, &c]);
    assert_fails(waiting, ErrorKind::Timeout, &[1, 2], "waiting for ranks 1, 2 to make call 1");
}

#[test]
fn a_partys_join_timeout_lists_who_is_missing() {
    let mut hub = Bench::new();
    let party = hub.join(1, 1).unwrap();
    let waiting = hub.add(&party, 0);
    hub.pass(31, &[&party]);
    assert_fails(waiting, ErrorKind::Join, &[0, 2], "after 30s waiting for ranks 0, 2 to arrive");
    hub.start_stock();
}

#[test]
fn a_new_job_starts_on_new_connections_or_on_the_old_ones() {
    let mut hub = Bench::new();
    let old = hub.start_stock();
    hub.round(&old, 1);
    let new = hub.start_stock();
    assert_fails(hub.add(&old[0], 2), ErrorKind::CoordinatorLost, &[], "the job is over");
    hub.round(&new, 0);
    hub.round(&new, 1);
}

#[test]
fn a_party_that_died_in_call_0_leaves_no_ghost() {
    let mut hub = Bench::new();
    let (early, ghost) = (hub.add(&stock(0), 0), stock(1));
    drop(hub.call(&ghost, 0, sum(ElementType::U8), &[100]));
    cut(&ghost);
    assert_eq!([early, hub.add(&stock(2), 0), hub.add(&stock(1), 0)].map(bytes), [[6]; 3]);
}

#[test]
fn closing_waits_for_all_who_can_close_and_may_be_repeated() {
    let mut hub = Bench::new();
    let callers = [hub.join(0, 1).unwrap(), hub.join(1, 2).unwrap(), stock(2)];
    hub.round(&callers, 0);
    assert_eq!(hub.join(1, 3).err().map(|error| error.kind()), Some(ErrorKind::Join));
    let first = hub.close(&callers[0]);
    assert!(first.is_empty());
    let second = hub.close(&callers[1]);
    hub.start_stock();
    hub.join(1, 2).expect("a party that has lost the answer must join again to ask");
    for mut answer in [first, second, hub.close(&redial(&callers[1]))] {
        answer.try_recv().unwrap().unwrap();
    }
}

#[test]
fn a_party_that_closes_early_fails_the_others_call_and_its_own_close() {
    let mut hub = Bench::new();
    let callers = [0, 1, 2].map(|rank| hub.join(rank, rank as u64).unwrap());
    hub.round(&callers, 0);
    let closing = hub.close(&callers[2]);
    assert_fails(hub.add(&callers[0], 1), ErrorKind::RankLeft, &[2], "rank 2 left before call 1");
    assert_fails(closing, ErrorKind::RankLeft, &[2], "rank 2 left");
}

/// Parties call in a random order, lose connections, requests and replies, and start new jobs.
#[test]
fn every_answer_is_right_whatever_is_lost_and_repeated() {
    for seed in 0..300 {
        let (mut rng, mut hub) = (fastrand::Rng::with_seed(seed), Bench::new());
        for job in 0..3 {
            let mut callers = [0, 1, 2].map(|rank| hub.join(rank, rng.u64(..)).unwrap());
            let mut progress: [(u8, Option<Answer>); 3] = Default::default();
            while progress.iter().any(|(sequence, _)| *sequence < 5) {
                let rank = rng.usize(..3);
                let (sequence, answer) = &mut progress[rank];
                match answer.take() {
                    _ if *sequence == 5 => {}
                    _ if rng.u8(..4) == 0 => callers[rank] = redial(&callers[rank]),
                    None => {
                        let part = [job, *sequence, rank as u8];
                        *answer = Some(hub.call(
                            &callers[rank],
                            (*sequence).into(),
                            Method::Allgather,
                            &part,
                        ));
                    }
                    Some(waiting) if waiting.is_empty() => *answer = Some(waiting),
                    Some(answered) => {
                        let parts = [0, 1, 2].map(|rank| [job, *sequence, rank]);
                        assert_eq!(bytes(answered), parts.concat(), "seed {seed}");
                        *sequence += 1;
                    }
                }
            }
            callers.iter().for_each(|caller| hub.jobs.leave(caller));
        }
    }
}

#[test]
fn a_stock_worker_may_hang_up_when_it_has_been_idle_for_long_but_not_sooner() {
    for idle_seconds in [1500, 1800] {
        let mut bench = Bench::new();
        let callers = bench.start_stock();
        bench.pass(idle_seconds, &callers.each_ref());
        let callers = callers.each_ref().map(redial);
        bench.pass(600, &[]);
        match idle_seconds {
            1800 => bench.round(&callers, 1),
            _ => assert!(bench.add(&callers[0], 1).try_recv().unwrap().is_err()),
        }
    }
}

impl Bench {
    /// Three allhands parties that have made call 0. Each party's token is its rank.
    fn start_parties(&mut self) -> [Caller; 3] {
        let callers = [0, 1, 2].map(|rank| self.join(rank, rank as u64).unwrap());
        self.round(&callers, 0);
        callers
    }

    /// Has a party of [`start_parties`](Self::start_parties) recover, with a recovery timeout of a minute.
    fn recover(&mut self, rank: usize) -> Result<(Caller, Receiver<Result<Arc<Placement>>>)> {
        let predecessor = Predecessor {
            token: rank as u64,
            parties: vec![0, 1, 2],
            min_ranks: 1,
            recovery_timeout_ms: 60_000,
            ..Predecessor::default()
        };
        let caller = Caller { token: Some(10 + rank as u64), ..stock(rank) };
        let timeouts = Timeouts { join: Duration::MAX, call: Duration::MAX };
        self.jobs.join(caller.clone(), 0, timeouts, Intent::Succeed(predecessor))?;
        let (waiter, placement) = oneshot::channel();
        self.jobs.place(&caller, waiter);
        Ok((caller, placement))
    }
}

fn parties(placement: &mut Receiver<Result<Arc<Placement>>>) -> Option<Vec<u32>> {
    Some(placement.try_recv().ok()?.unwrap().parties.clone())
}

#[test]
fn recovery_waits_for_a_busy_party_until_the_timeout_and_then_drops_it() {
    let mut hub = Bench::new();
    let [busy, _dead, _] = hub.start_parties();
    let (survivor, mut placement) = hub.recover(2).unwrap();
    hub.pass(59, &[&busy, &survivor]);
    assert_eq!(parties(&mut placement), None);
    hub.pass(2, &[&busy, &survivor]);
    assert_eq!(parties(&mut placement), Some(vec![2]));
    assert!(hub.recover(0).is_err_and(|error| error.to_string().contains("gone on without")));

    // The group has no second successor, even after the first has ended.
    hub.close(&survivor).try_recv().unwrap().unwrap();
    assert!(hub.recover(0).is_err());
}

#[test]
fn recovery_does_not_wait_for_a_dead_party() {
    let mut hub = Bench::new();
    let [first, _dead, last] = hub.start_parties();
    hub.pass(11, &[&first, &last]);
    let (last, mut placement) = hub.recover(2).unwrap();
    assert_eq!(parties(&mut placement), None);
    let (first, _) = hub.recover(0).unwrap();
    assert_eq!(parties(&mut placement), Some(vec![0, 2]));

    // Errors name the ranks of the new group.
    hub.jobs.leave(&last);
    assert_fails(hub.add(&first, 0), ErrorKind::RankLeft, &[1], "rank 1 left");
}

#[test]
fn after_an_outage_at_the_hub_all_parties_are_awaited() {
    let mut hub = Bench::new();
    hub.start_parties();
    hub.pass(20, &[]);
    let (first, mut placement) = hub.recover(0).unwrap();
    hub.pass(30, &[&first]);
    let _others = [1, 2].map(|rank| hub.recover(rank).unwrap());
    assert_eq!(parties(&mut placement), Some(vec![0, 1, 2]));
}

#[test]
fn a_restarted_hub_lets_only_a_majority_go_on() {
    let mut hub = Bench::new();
    let (alone, placement) = hub.recover(0).unwrap();
    hub.pass(61, &[&alone]);
    assert_fails(placement, ErrorKind::Join, &[], "only 1 of 3 ranks came back");
    let [(first, mut placement), (second, _)] = [1, 2].map(|rank| hub.recover(rank).unwrap());
    hub.pass(61, &[&first, &second]);
    assert_eq!(parties(&mut placement), Some(vec![1, 2]));
}

#[test]
fn an_exchange_whose_parts_do_not_add_up_fails_the_job() {
    let mut hub = Bench::new();
    let [first, ..] = hub.start_parties();
    let answer = hub.call(&first, 1, Method::Exchange, &[0xff; 16]);
    assert_fails(answer, ErrorKind::InvalidInput, &[0], "not a list of 4 parts");
}
