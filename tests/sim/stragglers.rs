//! Which rank a status calls the straggler, and the times of calls in `stats`, in virtual time.

use std::cell::RefCell;
use std::time::Duration;

use allhands::sim::{Link, Network, Sim};
use allhands::{Communicator, Op, Result, Status};
use tokio::time::sleep;

const MILLI: Duration = Duration::from_millis(1);

/// Takes `steps` steps on every rank, and returns the statuses that the ranks' coordinator has given once
/// a second meanwhile, from the fourth second on.
fn statuses(
    sim: Sim,
    steps: u32,
    step: impl AsyncFn(&Communicator, &Communicator, u32) -> Result<()>,
) -> Vec<Status> {
    let found = RefCell::new(Vec::new());
    let run = sim.run_main(async |process| {
        let comm = Communicator::join(process.config()).await?;
        let pair = comm.split(comm.rank() / 2, 0).await?;
        let work = async {
            for number in 0..steps {
                step(&comm, &pair, number).await?;
            }
            Ok(())
        };
        let watch = async {
            sleep(3000 * MILLI).await;
            loop {
                sleep(1000 * MILLI).await;
                if comm.rank() == 0 {
                    let status = Status::fetch(process.config()).await.unwrap();
                    found.borrow_mut().push(status);
                }
            }
        };
        let outcome: Result<()> =
            tokio::select! { biased; it = work => it, never = watch => never };
        outcome.and(comm.close().await)
    });
    let run = run.unwrap();
    assert!(run.outcomes.iter().all(|it| it.value().is_some()), "{:?}", run.outcomes);
    let found = found.into_inner();
    assert!(found.len() > 2);
    found
}

/// Computes for `time`, or for a fifth longer on rank `slow`.
async fn compute(comm: &Communicator, time: Duration, slow: usize) {
    sleep(if comm.rank() == slow { time * 6 / 5 } else { time }).await;
}

fn shares(status: &Status) -> Vec<f64> {
    status.ranks.iter().map(|rank| rank.waiting_share.unwrap()).collect()
}

#[test]
fn a_rank_that_is_a_fifth_slower_is_named_and_the_others_wait_a_sixth_of_the_time() {
    for slow in 0..3 {
        let step = async |comm: &Communicator, _: &Communicator, _| {
            compute(comm, 100 * MILLI, slow).await;
            comm.all_reduce([1.0f32], Op::Sum).await.map(drop)
        };
        for status in statuses(Sim::new(1, 3), 110, step) {
            assert_eq!(status.straggler, Some(slow), "{status:?}");
            for (rank, share) in shares(&status).into_iter().enumerate() {
                let expected = if rank == slow { 0.0 } else { 1.0 / 6.0 };
                assert!((share - expected).abs() < 0.02, "{status:?}");
            }
        }
    }
}

#[test]
fn it_is_named_through_sub_groups_background_calls_and_messages() {
    let through_pairs = async |comm: &Communicator, pair: &Communicator, _| {
        compute(comm, 100 * MILLI, 3).await;
        pair.barrier().await?;
        comm.barrier().await
    };
    let in_the_background = async |comm: &Communicator, _: &Communicator, _| {
        compute(comm, 50 * MILLI, 3).await;
        let first = comm.all_reduce([1u8], Op::Max);
        compute(comm, 50 * MILLI, 3).await;
        first.await.and(comm.all_reduce([1u8], Op::Max).await).map(drop)
    };
    let around_a_ring = async |comm: &Communicator, _: &Communicator, _| {
        compute(comm, 100 * MILLI, 3).await;
        comm.send([1u8], (comm.rank() + 1) % 4, 0).await?;
        comm.receive::<u8>((comm.rank() + 3) % 4, 0).await.map(drop)
    };
    let found = [
        statuses(Sim::new(2, 4), 70, through_pairs),
        statuses(Sim::new(2, 4), 70, in_the_background),
        statuses(Sim::new(2, 4), 70, around_a_ring),
    ];
    for status in found.iter().flatten() {
        assert_eq!(status.straggler, Some(3), "{status:?}");
    }
}

#[test]
fn a_rank_that_becomes_slow_is_named_within_four_seconds() {
    let step = async |comm: &Communicator, _: &Communicator, number| {
        compute(comm, 100 * MILLI, if number < 120 { usize::MAX } else { 2 }).await;
        comm.barrier().await
    };
    // The first status is that of the fourth second.
    let named = Vec::from_iter(statuses(Sim::new(3, 3), 220, step).iter().map(|it| it.straggler));
    assert!(named[..9].iter().all(Option::is_none), "{named:?}");
    assert!(named[12..].iter().all(|&it| it == Some(2)), "{named:?}");
}

#[test]
fn it_is_named_in_a_job_whose_steps_are_longer_than_the_usual_window() {
    let step = async |comm: &Communicator, _: &Communicator, _| {
        compute(comm, 15_000 * MILLI, 1).await;
        comm.barrier().await
    };
    for status in &statuses(Sim::new(3, 3), 10, step)[110..] {
        assert_eq!(status.straggler, Some(1), "{status:?}");
    }
}

#[test]
fn nobody_is_named_for_a_slow_network_for_taking_turns_or_for_one_delay() {
    let slow_network = Sim::new(4, 3).network(Network::new(Link::new(30 * MILLI, 10_000_000)));
    let even = async |comm: &Communicator, _: &Communicator, _| {
        sleep(100 * MILLI).await;
        comm.all_reduce(vec![1.0f32; 100], Op::Sum).await.map(drop)
    };
    let in_turn = async |comm: &Communicator, _: &Communicator, number| {
        compute(comm, 100 * MILLI, number as usize % 3).await;
        comm.barrier().await
    };
    let once = async |comm: &Communicator, _: &Communicator, number| {
        sleep(if (comm.rank(), number) == (0, 40) { 3000 * MILLI } else { 100 * MILLI }).await;
        comm.barrier().await
    };
    let found = [
        statuses(slow_network, 80, even),
        statuses(Sim::new(4, 3), 80, in_turn),
        statuses(Sim::new(4, 3), 150, once),
    ];
    for status in found.iter().flatten() {
        assert_eq!(status.straggler, None, "{status:?}");
    }
}

#[test]
fn a_receive_that_nobody_awaits_is_no_waiting() {
    let step = async |comm: &Communicator, _: &Communicator, _| {
        let early = (comm.rank() == 0).then(|| comm.receive::<u8>(1, 0));
        sleep(100 * MILLI).await;
        match early {
            Some(early) => early.await.map(drop),
            None => comm.send([1u8], 0, 0).await.map(drop),
        }
    };
    for status in statuses(Sim::new(5, 2), 70, step) {
        assert!(status.straggler.is_none() && shares(&status)[0] < 0.02, "{status:?}");
    }
}

#[test]
fn stats_tell_when_a_call_began_and_how_long_it_waited_even_after_a_tight_loop() {
    let instant = Network::new(Link::new(Duration::ZERO, u64::MAX));
    let run = Sim::new(6, 2).network(instant).run(async |comm| {
        for _ in 0..200 {
            comm.barrier().await?;
        }
        sleep(MILLI * [100, 400][comm.rank()]).await;
        comm.barrier().await?;
        comm.all_reduce(vec![0u8; 2000], Op::Sum).await?;
        Ok(comm.stats())
    });
    let run = run.unwrap();
    let millis = |time: Option<Duration>| time.map(|it| (it + MILLI / 2).as_millis() / 10 * 10);
    let stats = run.outcomes[0].value().unwrap();
    let [.., late, large] = stats.recent_calls[..] else { panic!("{stats:?}") };
    assert_eq!(
        [late.started(), late.duration(), late.waited()].map(millis),
        [100, 300, 300].map(Some)
    );
    assert_eq!([large.started(), large.duration()].map(millis), [400, 0].map(Some));
    assert_eq!(millis(Some(stats.waited)), Some(300));
}
