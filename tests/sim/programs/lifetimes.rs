//! A process's actors and tasks freeze, crash, restart and exit with it.

use std::cell::RefCell;
use std::rc::Rc;

use actix::{Actor, AsyncContext, Context, Handler, Message, ResponseFuture};
use allhands::actors::{Group, Leave, Subscribe};
use allhands::sim::{Fault, Outcome, Process, Sim};
use allhands::{Communicator, Config, ErrorKind, Event, Result, blocking};
use tokio::time::{Instant, sleep};

use super::SECOND;

/// What has ticked, and in which second since its process began.
type Ticks = Rc<RefCell<Vec<(&'static str, u64)>>>;

async fn tick(name: &'static str, ticks: Ticks) {
    let start = Instant::now();
    loop {
        sleep(SECOND).await;
        ticks.borrow_mut().push((name, start.elapsed().as_secs()));
    }
}

struct Ticker(Ticks);

impl Actor for Ticker {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        context.spawn(actix::fut::wrap_future(tick("actor", self.0.clone())));
    }
}

#[derive(Message)]
#[rtype(result = "()")]
struct Tick;

impl Handler<Tick> for Ticker {
    type Result = ResponseFuture<()>;

    fn handle(&mut self, _: Tick, _: &mut Context<Self>) -> Self::Result {
        Box::pin(tick("response", self.0.clone()))
    }
}

/// Rank 1 ticks in every way that it can, for 6.5 s. Rank 0 keeps the run going for longer.
async fn tick_for_a_while(rank: usize, ticks: &Ticks) -> Result<()> {
    if rank == 1 {
        Ticker(ticks.clone()).start().do_send(Tick);
        actix::spawn(tick("actix::spawn", ticks.clone()));
        tokio::task::spawn_local(tick("spawn_local", ticks.clone()));
    }
    sleep(if rank == 1 { 13 * SECOND / 2 } else { 20 * SECOND }).await;
    Ok(())
}

#[test]
fn actors_and_local_tasks_share_the_fate_of_their_process() {
    let time = 5 * SECOND / 2;
    for (fault, expected) in [
        (None, &[1, 2, 3, 4, 5, 6][..]),
        (Some(Fault::crash(1).after(time)), &[1, 2]),
        (Some(Fault::freeze(1).after(time)), &[1, 2]),
        (Some(Fault::freeze(1).after(time).lasting(9 * SECOND / 4)), &[1, 2, 4, 5]),
    ] {
        let sim = fault.into_iter().fold(Sim::new(0, 2), Sim::fault);
        let (whole, joined) = (Ticks::default(), Ticks::default());
        sim.run_main(async |process| tick_for_a_while(process.rank(), &whole).await).unwrap();
        sim.run(async |comm| tick_for_a_while(comm.rank(), &joined).await).unwrap();
        for name in ["actor", "response", "actix::spawn", "spawn_local"] {
            for ticks in [&whole, &joined] {
                let ticks = ticks.borrow();
                let own = Vec::from_iter(ticks.iter().filter(|it| it.0 == name).map(|it| it.1));
                assert_eq!(own, expected, "{name} in {sim:?}");
            }
        }
    }
}

#[test]
fn a_restarted_process_begins_afresh_with_other_random_numbers() {
    let draws = |seed| {
        let (draws, ticks) = (RefCell::new(Vec::new()), Ticks::default());
        let sim = Sim::new(seed, 2)
            .fault(Fault::late_start(0, SECOND))
            .fault(Fault::crash(1).after(5 * SECOND / 2).lasting(SECOND));
        let main = async |process: Process| {
            let place = (process.rank(), process.restarts(), process.elapsed().as_millis());
            let numbers = [process.rng().u64(..), process.rng().u64(..), fastrand::u64(..)];
            draws.borrow_mut().push((place, numbers));
            tick_for_a_while(process.rank(), &ticks).await
        };
        sim.run_main(main).unwrap();
        assert_eq!(ticks.borrow().len(), 4 * (2 + 6));
        draws.into_inner()
    };
    let outer = fastrand::get_seed();
    let (first, again, other) = (draws(0), draws(0), draws(1));
    assert_eq!((&first, fastrand::get_seed()), (&again, outer));
    let places = Vec::from_iter(first.iter().map(|it| it.0));
    assert_eq!(places, [(1, 0, 0), (0, 0, 1000), (1, 1, 3500)]);
    let numbers = first.iter().chain(&other).flat_map(|it| it.1);
    assert_eq!(std::collections::BTreeSet::from_iter(numbers).len(), 18);
}

/// Tries to reach the other rank when it is dropped.
struct LastWords(Communicator, Config);

impl Drop for LastWords {
    fn drop(&mut self) {
        drop(self.0.send([2u8], 0, 0));
        let _ = futures::FutureExt::now_or_never(Communicator::join(self.1.clone()));
        self.0.abort("last words");
    }
}

#[test]
fn the_destructors_of_a_crashed_process_get_nothing_out() {
    for (seed, is_leaked) in (0..10).zip([false, true].into_iter().cycle()) {
        let leaked = RefCell::new(None);
        let run =
            Sim::new(seed, 2).fault(Fault::crash(1).after(SECOND)).run_main(async |process| {
                let comm = Communicator::join(process.config()).await?;
                if comm.rank() == 0 {
                    assert_eq!(comm.receive::<u8>(1, 0).await?, [1]);
                    return comm.receive::<u8>(1, 0).await;
                }
                comm.send([1u8], 0, 0).await?;
                leaked.replace(is_leaked.then(|| comm.clone()));
                let words = [(); 2].map(|()| LastWords(comm.clone(), process.config()));
                let [_in_main, in_task] = words;
                actix::spawn(async move {
                    let _words = in_task;
                    std::future::pending::<()>().await;
                });
                std::future::pending().await
            });
        let run = run.unwrap();
        let error = run.outcomes[0].error().unwrap_or_else(|| panic!("{run:?}"));
        assert_eq!((error.kind(), error.ranks()), (ErrorKind::RankLost, &[1][..]), "{error}");
        assert!(run.duration < 2 * SECOND, "{run:?}");
    }
}

/// Makes a blocking call when it is dropped.
struct ClosingBarrier(blocking::Communicator);

impl Drop for ClosingBarrier {
    fn drop(&mut self) {
        let _ = self.0.barrier();
    }
}

#[test]
fn a_blocking_call_in_a_destructor_does_not_hold_up_a_crash() {
    let run = Sim::new(0, 2).fault(Fault::crash(1).after(SECOND)).run_main(async |process| {
        let comm = ClosingBarrier(blocking::Communicator::join(process.config())?);
        sleep(2 * SECOND).await;
        comm.0.barrier()
    });
    assert_eq!(run.unwrap().outcomes[0].error().unwrap().kind(), ErrorKind::RankLost);
}

#[test]
fn a_blocked_main_holds_up_its_tasks_and_can_be_killed() {
    let ticks = Ticks::default();
    let sim = Sim::new(0, 3).fault(Fault::crash(2).after(7 * SECOND / 2));
    let run = sim.run_main(async |process| {
        let comm = ClosingBarrier(blocking::Communicator::join(Config::from_env()?)?);
        if process.rank() == 1 {
            actix::spawn(tick("task", ticks.clone()));
        }
        sleep(if process.rank() == 0 { 10 * SECOND } else { 3 * SECOND / 2 }).await;
        let error = comm.0.barrier().unwrap_err();
        sleep(SECOND / 2).await;
        Result::<_>::Ok(error.ranks().to_vec())
    });
    let run = run.unwrap();
    assert!(matches!(run.outcomes[2], Outcome::Crashed));
    assert_eq!(run.outcomes[1].value(), Some(&vec![2]));
    assert_eq!(*ticks.borrow(), [("task", 1), ("task", 3)]);
}

#[test]
fn a_process_that_returns_says_goodbye_for_its_dropped_communicator() {
    for is_hosted in [false, true] {
        let run = Sim::new(0, 2).hosted(is_hosted).run_main(async |process| {
            let comm = Communicator::join(process.config()).await?;
            if process.rank() == 1 { comm.barrier().await } else { Ok(()) }
        });
        assert_eq!(run.unwrap().outcomes[1].error().unwrap().kind(), ErrorKind::RankLeft);
    }
}

struct Listener(Rc<RefCell<Vec<Event>>>);

impl Actor for Listener {
    type Context = Context<Self>;
}

impl Handler<Event> for Listener {
    type Result = ();

    fn handle(&mut self, event: Event, _: &mut Context<Self>) {
        self.0.borrow_mut().push(event);
    }
}

#[test]
fn a_member_whose_process_exits_before_it_has_left_is_lost() {
    for leaves in [true, false] {
        let events = Rc::<RefCell<Vec<Event>>>::default();
        let run = Sim::new(0, 3).run_main(async |process| {
            let group = Group::join(process.config()).await?;
            if process.rank() == 0 {
                group.do_send(Subscribe(Listener(events.clone()).start().recipient()));
            }
            sleep(if process.rank() == 2 { SECOND } else { 2 * SECOND }).await;
            if leaves { group.send(Leave).await.unwrap() } else { Ok(()) }
        });
        assert!(run.unwrap().outcomes.iter().all(|it| it.value().is_some()));
        let has_left = events.borrow().iter().find_map(|event| match event {
            Event::Left(_) => Some(true),
            Event::Lost(_) => Some(false),
            _ => None,
        });
        assert_eq!(has_left, Some(leaves));
    }
}

#[test]
fn a_task_that_only_yields_lets_time_pass() {
    let run = Sim::new(0, 1).run_main(async |_| {
        actix::spawn(async {
            loop {
                tokio::task::yield_now().await;
            }
        });
        sleep(SECOND / 20).await;
        Result::<_>::Ok(())
    });
    assert!(run.unwrap().outcomes[0].value().is_some());
}
