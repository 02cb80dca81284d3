//! A group that makes progress never times out, and a timeout names the rank that is stuck.

use std::pin::pin;
use std::time::Duration;

use allhands::sim::{Link, Network, Sim};
use allhands::{Communicator, Config, ErrorKind, Op, Result};
use futures::FutureExt;
use futures::future::{Either, select, try_join};
use tokio::time::{Instant, sleep};

use crate::deadlocks::assert_no_deadlock;

const SECOND: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(8);
const STOP: u64 = 9;

fn sim(size: usize) -> Sim {
    Sim::new(0, size).config(Config::default().call_timeout(TIMEOUT))
}

/// The program must last for over two timeouts.
fn assert_no_alarm(sim: Sim, program: impl AsyncFn(&Communicator) -> Result<()>) {
    assert_no_deadlock(sim, 2 * TIMEOUT, program);
}

/// Runs a program in which rank 0 must get a timeout, on time, that blames these ranks. Returns its text.
fn assert_blames(
    size: usize,
    culprits: &[usize],
    program: impl AsyncFn(&Communicator) -> Result<()>,
) -> String {
    let run = sim(size).run(async |comm| {
        let start = Instant::now();
        Ok((program(&comm).await, start.elapsed()))
    });
    let (outcome, elapsed) = run.unwrap().outcomes[0].value().cloned().unwrap();
    let error = outcome.unwrap_err();
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::Timeout, culprits), "{error}");
    assert!((TIMEOUT..TIMEOUT + 2 * SECOND).contains(&elapsed), "after {elapsed:?}: {error}");
    error.to_string()
}

async fn hang() -> Result<()> {
    sleep(3 * TIMEOUT).map(Ok).await
}

/// Each pause is longer than ranks must wait in a circle to be suspected of a deadlock.
async fn sums(comm: &Communicator) -> Result<()> {
    for _ in 0..6 {
        comm.all_reduce([1], Op::Sum).await?;
        sleep(4 * SECOND).await;
    }
    Ok(())
}

async fn swaps(comm: &Communicator, peer: usize) -> Result<()> {
    for _ in 0..24 {
        try_join(comm.send([0u8], peer, 1), comm.receive::<u8>(peer, 1)).await?;
        sleep(SECOND).await;
    }
    Ok(())
}

/// Does `work` in one task while another awaits a message that never comes.
async fn listening(
    comm: &Communicator,
    source: Option<usize>,
    work: impl Future<Output = Result<()>>,
) -> Result<()> {
    match select(pin!(comm.receive_any::<u8>(source, Some(STOP))), pin!(work)).await {
        Either::Left((heard, _)) => heard.map(drop),
        Either::Right((outcome, _)) => {
            comm.cancel_any(source, Some(STOP));
            outcome
        }
    }
}

#[test]
fn posted_calls_are_no_waits_however_long_their_ranks_compute() {
    assert_no_alarm(sim(2), async |comm| {
        let peer = 1 - comm.rank();
        let mut named = pin!(comm.receive::<u8>(peer, STOP));
        let wildcard = comm.receive_any::<u8>(None, Some(2));
        let large = comm.send(vec![0u8; 100_000], peer, 3);
        for _ in 0..20 {
            assert!(named.as_mut().now_or_never().is_none());
            sleep(SECOND).await;
        }
        comm.barrier().await?;
        try_join(comm.send([0u8], peer, STOP), comm.send([0u8], peer, 2)).await?;
        try_join(large, comm.receive::<u8>(peer, 3)).await?;
        try_join(named, wildcard).await.map(drop)
    });
}

#[test]
fn a_task_may_listen_while_others_finish_calls_of_any_kind() {
    for is_wildcard in [false, true] {
        let source = |comm: &Communicator| (!is_wildcard).then_some(1 - comm.rank());
        assert_no_alarm(sim(2), async |comm| {
            let sub_group = comm.duplicate().await?;
            let work = async {
                sums(comm).await?;
                sums(&sub_group).await?;
                sub_group.close().await?;
                sleep(TIMEOUT / 2).await;
                swaps(comm, 1 - comm.rank()).await
            };
            listening(comm, source(comm), work).await
        });
    }
}

#[test]
fn a_task_that_receives_in_a_loop_is_no_deadlock_between_messages() {
    assert_no_alarm(sim(2), async |comm| {
        let peer = 1 - comm.rank();
        let listen = async {
            for _ in 0..5 {
                comm.receive::<u8>(peer, 0).await?;
            }
            Ok(())
        };
        let talk = async {
            for _ in 0..5 {
                comm.send([0u8], peer, 0).await?;
                sleep(4 * SECOND).await;
            }
            Ok(())
        };
        try_join(listen, talk).await.map(drop)
    });
}

#[test]
fn working_ranks_may_listen_to_an_idle_one() {
    assert_no_alarm(sim(3), async |comm| match comm.rank() {
        2 => sleep(4 * TIMEOUT).map(Ok).await,
        rank => listening(comm, Some(2), swaps(comm, 1 - rank)).await,
    });
}

#[test]
fn ranks_may_wait_directly_or_in_a_chain_for_ranks_that_make_progress() {
    assert_no_alarm(sim(5), async |comm| {
        match comm.rank() {
            0 => swaps(comm, 1).await.and(comm.send([0u8], 2, 0).await.map(drop))?,
            1 => swaps(comm, 0).await?,
            2 => comm.receive::<u8>(0, 0).then(|_| comm.send([0u8], 3, 0)).await.map(drop)?,
            3 => comm.receive_any::<u8>(None, None).await.map(drop)?,
            _ => {}
        }
        comm.barrier().await
    });
}

#[test]
fn a_message_may_take_longer_than_the_timeout_to_cross_a_slow_link() {
    let network = Network::new(Link::new(SECOND / 1000, 800_000));
    assert_no_alarm(sim(2).network(network), async |comm| match comm.rank() {
        0 => comm.send(vec![0u8; 2 << 20], 1, 0).await.map(drop),
        _ => comm.receive::<u8>(0, 0).await.map(drop),
    });
}

#[test]
fn closing_with_a_posted_receive_times_out_only_in_a_sub_group() {
    assert_no_alarm(sim(2), async |comm| match comm.rank() {
        0 => {
            drop(comm.receive::<u8>(1, STOP));
            Ok(())
        }
        _ => hang().await,
    });
    assert_blames(2, &[0, 1], async |comm| {
        let groups = [comm.duplicate().await?, comm.duplicate().await?];
        let posted = groups[comm.rank()].receive::<u8>(1 - comm.rank(), STOP);
        groups[comm.rank()].close().await?;
        posted.await.map(drop)
    });
}

#[test]
fn a_posted_or_awaited_stop_message_does_not_shift_the_blame() {
    for is_awaited in [false, true] {
        let text = assert_blames(3, &[2], async |comm| {
            let work = async {
                sleep(SECOND / 2).await;
                match comm.rank() {
                    0 => comm.receive::<u8>(2, 0).await.map(drop),
                    1 => comm.receive::<u8>(0, 0).await.map(drop),
                    _ => hang().await,
                }
            };
            let source = Some(usize::from(comm.rank() == 0));
            if is_awaited && comm.rank() < 2 {
                return listening(comm, source, work).await;
            }
            let _posted = comm.receive_any::<u8>(source, Some(STOP));
            work.await
        });
        assert!(text.contains("with tag 0: waiting 8"), "{text}");
    }
}

#[test]
fn a_rank_that_hangs_while_one_of_its_tasks_listens_is_blamed() {
    for source in [Some(0), None] {
        assert_blames(3, &[2], async |comm| {
            let work = async {
                comm.barrier().await?;
                if comm.rank() == 2 { hang().await } else { comm.barrier().await }
            };
            listening(comm, source.filter(|_| comm.rank() > 0), work).await
        });
    }
}

#[test]
fn the_progress_of_others_does_not_excuse_a_stuck_rank() {
    for is_collective in [false, true] {
        assert_blames(4, &[3], async |comm| match comm.rank() {
            0 if is_collective => comm.barrier().await,
            0 => comm.receive::<u8>(3, 0).await.map(drop),
            3 => hang().await,
            rank => swaps(comm, 3 - rank).await,
        });
    }
}

#[test]
fn messages_that_arrive_unasked_are_no_progress() {
    assert_blames(3, &[2], async |comm| match comm.rank() {
        0 => comm.receive::<u8>(2, 0).await.map(drop),
        1 => loop {
            comm.send([0u8], 2, 0).await?;
            sleep(SECOND).await;
        },
        _ => {
            let _posted = comm.receive::<u8>(1, STOP);
            hang().await
        }
    });
}

#[test]
fn a_deadlock_among_ranks_that_each_wait_for_two_is_found() {
    let text = assert_blames(3, &[0, 1, 2], async |comm| {
        let (right, left) = ((comm.rank() + 1) % 3, (comm.rank() + 2) % 3);
        try_join(comm.send(vec![0u8; 100_000], right, 1), comm.receive::<u8>(left, 2))
            .await
            .map(drop)
    });
    assert!(text.contains("deadlock unless another thread or task steps in"), "{text}");
}
