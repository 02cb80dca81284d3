//! Fleets under drawn faults. Every answer must be right, every error must have a cause, and the fleet must
//! come together again when the faults are over.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use allhands::actors::{AllGather, AllReduce, Ask, AskAll, Leave, MemberId, Phase, Tell};
use allhands::sim::{COORDINATOR, Fault, Network, Process, Sim};
use allhands::{Config, Error, ErrorKind, Event, Op, Result};
use fastrand::Rng;
use futures::future::join3;
use tokio::time::{Instant, sleep, sleep_until};

use super::support::{Echo, MILLI, Member, SECOND, results};

const PERIOD: Duration = Duration::from_millis(250);
/// The members work for this many periods. Every fault begins in the first half of that time.
const TICKS: u32 = 32;
const LIVENESS_TIMEOUT: Duration = SECOND;
const ASK_TIMEOUT: Duration = Duration::from_secs(60);

/// What a fault may do to calls, from the least to the most.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Harm {
    /// Nothing may fail.
    None,
    /// The group may fail, but every member that stays alive keeps its place.
    Failure,
    /// A live member may be dropped.
    Drop,
}

struct Plan {
    sim: Sim,
    size: usize,
    harm: Harm,
    /// The process that a fault kills, if one does.
    victim: Option<usize>,
    /// The process that leaves and joins again as planned, and the tick at which it does.
    restart: Option<(usize, u32)>,
}

fn draw(seed: u64) -> Plan {
    let rng = &mut Rng::with_seed(seed);
    let (size, is_hosted) = (rng.usize(3..=5), rng.bool());
    let config = Config::default().liveness_timeout(LIVENESS_TIMEOUT).recovery_timeout(4 * SECOND);
    let network = Network::datacentre().ranks_per_host(rng.usize(1..=2));
    let sim = Sim::new(seed, size)
        .hosted(is_hosted)
        .network(network)
        .config(config)
        .time_limit(600 * SECOND);
    let restart = rng.bool().then(|| (rng.usize(..size), rng.u32(1..TICKS / 2)));
    let mut plan = Plan { sim, size, harm: Harm::None, victim: None, restart };
    for _ in 0..rng.usize(0..=3) {
        let (one, offset) = (rng.usize(..size), rng.usize(1..size));
        let (other, lasting) = ((one + offset) % size, rng.u32(100..4000) * MILLI);
        let cut = [|it| it, Fault::refusing, Fault::refusing_new, Fault::closing][rng.usize(..4)];
        let (fault, harm) = match rng.u8(..8) {
            0 => (Fault::slow(one, rng.u32(1..2000) * MILLI / 1000), Harm::None),
            1 => (Fault::reset(one, other), Harm::Failure),
            2 | 3 if plan.victim.is_none() => {
                plan.victim = Some(one);
                (Fault::crash(one).lasting(lasting), Harm::Failure)
            }
            4 if !is_hosted => (Fault::crash(COORDINATOR).lasting(lasting), Harm::Failure),
            5 => (Fault::freeze(one).lasting(lasting), Harm::Drop),
            6 => (cut(Fault::stall(one, other)).lasting(lasting), Harm::Drop),
            _ => (
                cut(Fault::partition([one, other].into_iter().take(rng.usize(1..=2))))
                    .lasting(lasting),
                Harm::Drop,
            ),
        };
        // Most faults strike while the calls of some tick are running.
        let tick = restart.filter(|_| rng.bool()).map_or_else(|| rng.u32(1..TICKS / 2), |it| it.1);
        let within = Duration::from_micros(if rng.u8(..4) > 0 {
            rng.u64(..1500)
        } else {
            rng.u64(..250_000)
        });
        plan.sim = plan.sim.fault(fault.after(tick * PERIOD + within));
        // Two events together can cost a live member its place, or leave only a minority.
        let is_second = harm > Harm::None && (plan.harm > Harm::None || restart.is_some());
        plan.harm = if is_second {
            Harm::Drop
        } else if harm > plan.harm {
            harm
        } else {
            plan.harm
        };
    }
    plan
}

/// What all processes of a run have seen.
struct Record {
    plan: Plan,
    start: Cell<Option<Instant>>,
    /// The process of each member.
    processes: RefCell<BTreeMap<MemberId, usize>>,
    /// The members that each named collective has covered.
    covered: RefCell<BTreeMap<String, Vec<usize>>>,
    /// The processes that have seen the whole fleet together at the end.
    reunited: Cell<u32>,
    answers: Cell<usize>,
}

impl Record {
    /// A member may also miss a tick's collective because it joins or leaves at that moment.
    fn check_collective_error(&self, member: &Member, error: &Error) {
        let is_excused = match error.kind() {
            ErrorKind::Timeout if self.plan.harm == Harm::None => {
                let blamed =
                    Vec::from_iter(error.members().iter().map(|it| self.processes.borrow()[it]));
                self.plan.restart.is_some_and(|(process, _)| {
                    blamed == [process] || self.processes.borrow()[&member.id] == process
                })
            }
            ErrorKind::Timeout => true,
            ErrorKind::Mismatch | ErrorKind::InvalidInput => false,
            _ => self.plan.harm > Harm::None,
        };
        assert!(is_excused, "{error:?}");
    }

    fn check_request_error(&self, member: &Member, to: MemberId, error: &Error) {
        let log = member.log.borrow();
        let has_left = log.events.iter().any(|it| matches!(it, Event::Left(id) if *id == to));
        let process = self.processes.borrow().get(&to).copied();
        let is_excused = match error.kind() {
            // A member does not wait long to leave a group that has failed.
            ErrorKind::RankLeft if member.is_leaving.get() => self.plan.harm > Harm::None,
            ErrorKind::RankLeft => self.plan.restart.is_some_and(|it| Some(it.0) == process),
            ErrorKind::RankLost => {
                has_left || process == self.plan.victim || self.plan.harm == Harm::Drop
            }
            ErrorKind::Join | ErrorKind::CoordinatorLost => self.plan.harm == Harm::Drop,
            // A member that is frozen as it joins registers its actor late.
            ErrorKind::NoRecipient => {
                self.plan.harm == Harm::Drop && error.to_string().contains("registered no")
            }
            _ => false,
        };
        assert!(is_excused, "{error:?}");
    }

    /// Each process contributes a digit of its own, so a sum shows whom it covers.
    async fn collectives(&self, member: &Member, index: usize, tick: u32, len: usize) {
        let (sum_name, gather_name) = (format!("sum {tick}"), format!("gather {tick}"));
        let factor = |position: usize| u64::from(tick) + position as u64 + 1;
        let input = Vec::from_iter((0..len).map(|position| (1 << (4 * index)) * factor(position)));
        let sum = async {
            let sums =
                member.send(AllReduce::new(&sum_name, input, Op::Sum).timeout(PERIOD * 6)).await?;
            let digits = sums[0] / factor(0);
            assert!(
                sums.iter().enumerate().all(|(position, &sum)| sum == digits * factor(position))
            );
            let covered =
                Vec::from_iter((0..self.plan.size).filter(|it| digits >> (4 * it) & 15 == 1));
            assert_eq!(digits, covered.iter().map(|it| 1 << (4 * it)).sum::<u64>());
            Ok(covered)
        };
        let gather = async {
            let part = vec![tick as usize * 10 + index; index + 1];
            let parts = member.send(AllGather::new(&gather_name, part).timeout(PERIOD * 6)).await?;
            let check = |(id, part): (MemberId, &[usize])| {
                let process = self.processes.borrow()[&id];
                assert_eq!(part, vec![tick as usize * 10 + process; process + 1]);
                process
            };
            Ok(parts.iter().map(check).collect())
        };
        let (sum, gather): (Result<Vec<usize>>, Result<Vec<usize>>) = match index % 2 {
            0 => futures::join!(sum, gather),
            _ => {
                let (gather, sum) = futures::join!(gather, sum);
                (sum, gather)
            }
        };
        for (name, outcome) in [(&sum_name, sum), (&gather_name, gather)] {
            match outcome {
                Err(error) => self.check_collective_error(member, &error),
                Ok(covered) => {
                    assert!(covered.contains(&index));
                    // A name is used once by each member, so two results that share a member are one result.
                    let mut all = self.covered.borrow_mut();
                    let earlier = all.entry(name.clone()).or_insert_with(|| covered.clone());
                    assert!(
                        *earlier == covered || earlier.iter().all(|it| !covered.contains(it)),
                        "{name}"
                    );
                    self.answers.set(self.answers.get() + 1);
                }
            }
        }
    }

    async fn requests(&self, member: &Member, rng: &mut Rng) {
        let members = member.state().await.members;
        // A member that was frozen may get here only when its actor has stopped.
        if member.is_leaving.get() && self.plan.harm == Harm::Drop {
            return;
        }
        let to = members[rng.usize(..members.len())].id;
        let echo = |rng: &mut Rng| {
            let padding = "x".repeat(if rng.u8(..16) == 0 { 70_000 } else { 0 });
            Echo { padding, ..member.echo(rng.choice([0, 0, 1, 300]).unwrap() * MILLI) }
        };
        let (told, asked, broadcast) = (echo(rng), echo(rng), echo(rng));
        let numbers = (asked.number, broadcast.number);
        let (told, asked, all) = join3(
            member.send(Tell::new(to, "echo", told).timeout(ASK_TIMEOUT)),
            member.send(Ask::new(to, "echo", asked).timeout(ASK_TIMEOUT)),
            member.send(AskAll::new("echo", broadcast).timeout(ASK_TIMEOUT)),
        )
        .await;
        let all = all.unwrap_or_else(|error| vec![(to, Err(error))]);
        let all = all.into_iter().map(|(id, answer)| (id, numbers.1, answer));
        for (id, number, answer) in
            all.chain([(to, numbers.0, asked), (to, 0, told.map(|()| (to, 0)))])
        {
            match answer {
                Ok(answer) => assert_eq!(answer, (id, number)),
                Err(error) => self.check_request_error(member, id, &error),
            }
        }
    }

    async fn join(&self, process: &Process) -> Result<Member> {
        let member = Member::join(process).await?;
        self.processes.borrow_mut().insert(member.id, process.rank());
        Ok(member)
    }

    /// Makes the calls of each of these ticks that has not passed yet, without waiting for earlier calls.
    async fn work(&self, member: &Member, index: usize, ticks: Range<u32>, seed: u64) {
        let start = self.start.get().unwrap();
        let tick = async |tick: u32| {
            sleep_until(start + tick * PERIOD).await;
            let len = [1, 100, 5000][Rng::with_seed(seed + u64::from(tick)).usize(..3)];
            let rng = &mut Rng::with_seed(seed * 1000 + u64::from(tick) * 10 + index as u64);
            futures::join!(self.collectives(member, index, tick, len), self.requests(member, rng));
        };
        futures::future::join_all(
            ticks.filter(|&it| start + it * PERIOD >= Instant::now()).map(tick),
        )
        .await;
    }

    async fn live(&self, process: Process, seed: u64) -> Result<()> {
        let index = process.rank();
        let start = self.start.get().unwrap_or_else(Instant::now);
        self.start.set(Some(start));
        let mut member = self.join(&process).await?;
        if let Some((_, tick)) = self
            .plan
            .restart
            .filter(|&(it, tick)| it == index && Instant::now() < start + tick * PERIOD)
        {
            let leave = async {
                sleep_until(start + tick * PERIOD + MILLI).await;
                member.is_leaving.set(true);
                member.send(Leave).await
            };
            let (left, ()) = futures::join!(leave, self.work(&member, index, 1..tick + 1, seed));
            assert!(left.is_ok() || self.plan.harm > Harm::None, "{left:?}");
            member = self.join(&process).await?;
        }
        self.work(&member, index, 1..TICKS, seed).await;
        sleep_until(start + TICKS * PERIOD).await;
        while self.reunited.get().count_ones() < self.plan.size as u32 {
            let state = member.state().await;
            let is_whole = state.phase == Phase::Serving && state.members.len() == self.plan.size;
            self.reunited.set(self.reunited.get() & !(1 << index) | u32::from(is_whole) << index);
            sleep(PERIOD).await;
        }
        let story = member.story();
        assert!(
            self.plan.harm > Harm::None || !story.contains("Failed") && !story.contains("Lost"),
            "{story}"
        );
        let left = member.send(Leave).await;
        assert!(left.is_ok() || self.plan.harm > Harm::None, "{left:?}");
        Ok(())
    }
}

fn check(seed: u64) {
    let (start, processes, covered, reunited, answers) = Default::default();
    let record = Record { plan: draw(seed), start, processes, covered, reunited, answers };
    let ended = results(record.plan.sim.run_main(async |process| record.live(process, seed).await));
    assert!(
        ended.len() == record.plan.size
            && (record.answers.get() > 0 || record.plan.harm == Harm::Drop)
    );
}

/// `FLEET_SEEDS=0..20000` checks other seeds.
#[test]
fn answers_are_right_and_errors_have_a_cause() {
    let seeds = std::env::var("FLEET_SEEDS").unwrap_or_else(|_| "0..200".to_owned());
    let (first, end) = seeds.split_once("..").unwrap();
    let seeds: Range<u64> = first.parse().unwrap()..end.parse().unwrap();
    let failed = Vec::from_iter(seeds.filter(|&seed| {
        std::panic::catch_unwind(|| check(seed))
            .inspect_err(|_| eprintln!("that was seed {seed}"))
            .is_err()
    }));
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
}
