//! The three handles, and where they may be used.

use std::sync::{Arc, Mutex};

use allhands::{Communicator, Config, ErrorKind, Op, Result, blocking};
use futures::executor::block_on;
use futures::future::try_join_all;
use tracing_subscriber::filter::LevelFilter;

use crate::support::{Fabric, config, coordinator, failed, on_threads, run};

/// Calls every method of the async handle, on 3 ranks.
async fn tour(comm: Communicator) -> Result<()> {
    let r = comm.rank();
    assert_eq!(comm.all_reduce(vec![r; 50_000], Op::Sum).await?, [3; 50_000]);
    assert_eq!(comm.reduce([r], Op::Max, 0).await?, [[2, 1, 2][r]]);
    assert_eq!(comm.reduce_scatter([1, 2, 3], Op::Sum).await?, [3 * (r + 1)]);
    assert_eq!(comm.broadcast(vec![r].into_boxed_slice(), 2).await?[..], [2]);
    assert_eq!(comm.all_gather([r]).await?, [0, 1, 2]);
    assert_eq!(comm.all_gather_into([r], [9; 3]).await?, ([r], [0, 1, 2]));
    assert_eq!(comm.all_gather_v(vec![r; r]).await?.values(), [1, 2, 2]);
    assert_eq!(comm.all_gather_v_into(vec![r; r], [9; 4]).await?.1, [1, 2, 2, 9]);
    assert_eq!(comm.gather([r], 1).await?, (r == 1).then(|| vec![0, 1, 2]));
    assert_eq!(comm.gather_into([r], [9; 3], 1).await?.1, if r == 1 { [0, 1, 2] } else { [9; 3] });
    assert_eq!(comm.scatter((r == 0).then_some([5, 6, 7]), 0).await?, [5 + r]);
    assert_eq!(comm.all_to_all([r, r + 10, r + 20]).await?, [0, 1, 2].map(|from| from + 10 * r));
    assert_eq!(comm.all_to_all_v([r; 3], &[0, 1, 2]).await?.part(2), vec![2; r]);
    assert_eq!(comm.broadcast_value((r == 0).then(|| "hi".to_owned()), 0).await?, "hi");
    assert_eq!(comm.all_gather_value((r, 'x')).await?, [(0, 'x'), (1, 'x'), (2, 'x')]);
    assert_eq!(comm.all_reduce_value(vec![r], |a, b| [a, b].concat()).await?, [0, 1, 2]);
    comm.send([r], (r + 1) % 3, 7).await?;
    assert_eq!(comm.receive::<usize>((r + 2) % 3, 7).await?, [(r + 2) % 3]);
    comm.barrier().await?;
    comm.close().await
}

#[tokio::test(flavor = "multi_thread")]
async fn the_async_handle_works_from_a_threaded_runtime() {
    let coordinator = coordinator(3);
    let rank = |config| tokio::spawn(async { tour(Communicator::join(config).await?).await });
    for outcome in try_join_all((0..3).map(|_| rank(config(coordinator.address())))).await.unwrap()
    {
        outcome.unwrap();
    }
    coordinator.finished().await.unwrap();
}

#[test]
fn the_async_handle_needs_no_runtime() {
    block_on(async { try_join_all(Communicator::in_memory(3).await?.into_iter().map(tour)).await })
        .unwrap();
}

#[test]
fn local_ranks_share_one_actix_thread() {
    let coordinator = coordinator(3);
    let rank = async |_| tour(Communicator::join_local(config(coordinator.address())).await?).await;
    actix::System::new().block_on(try_join_all((0..3).map(rank))).unwrap();
}

#[test]
fn a_local_rank_says_what_it_needs() {
    failed(
        block_on(Communicator::join_local(Config::default())),
        ErrorKind::Config,
        &[],
        "LocalSet",
    );
}

#[test]
fn the_blocking_handle_works_inside_a_runtime() {
    let coordinator = coordinator(2);
    on_threads(2, |_| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async {
            let comm = blocking::Communicator::join(config(coordinator.address())).unwrap();
            assert_eq!(comm.all_gather(&[comm.rank()]).unwrap(), [0, 1]);
            comm.close().unwrap();
        });
    });
}

#[test]
fn calls_run_in_the_order_made_even_if_their_futures_are_dropped() {
    for fabric in [Fabric::Shm, Fabric::Tcp] {
        run(fabric, 3, |comm| {
            comm.block_on(async |comm| {
                let call = |index: usize| comm.all_reduce(vec![index; index * index * 7], Op::Sum);
                let mut calls: Vec<_> = (0..150).map(|index| (index, call(index))).collect();
                calls.retain(|(index, _)| index % 3 != comm.rank());
                for (index, call) in calls.into_iter().rev() {
                    assert!(call.await.unwrap() == vec![3 * index; index * index * 7]);
                }
            });
            assert_eq!(comm.all_gather(&[comm.rank()]).unwrap(), [0, 1, 2]);
        });
    }
}

#[test]
fn a_rank_alone_differs_from_a_group_of_one_only_in_saying_so() {
    let group = Config::from_json(r#"{"in_memory_world_size": 1, "in_memory_rank": 0}"#).unwrap();
    for (config, is_distributed) in [(Config::default(), false), (group, true)] {
        let comm = blocking::Communicator::join(config).unwrap();
        assert_eq!((comm.rank(), comm.world_size(), comm.is_distributed()), (0, 1, is_distributed));
        assert_eq!(comm.all_gather(&[7]).unwrap(), [7]);
        comm.close().unwrap();
    }
}

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl std::io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

#[test]
fn spans_carry_the_rank_the_call_number_and_the_algorithm() {
    run(Fabric::Memory, 2, |comm| {
        let log = Log::default();
        let writer = log.clone();
        let subscriber = tracing_subscriber::fmt()
            .with_max_level(LevelFilter::DEBUG)
            .with_ansi(false)
            .with_writer(move || writer.clone());
        tracing::subscriber::with_default(subscriber.finish(), || {
            comm.barrier().unwrap();
            comm.all_reduce(&mut vec![0u8; 1 << 20], Op::Max).unwrap();
        });
        let text = String::from_utf8(log.0.lock().unwrap().clone()).unwrap();
        let span = format!(r#"call{{rank={} number=1 algorithm="ring"}}"#, comm.rank());
        assert!(text.contains(&span), "{text}");
        // The barrier leaves the short path if its link is not open yet.
        let is_short = |line: &str| line.contains("number=0") && line.contains("the short path");
        assert!(text.lines().any(is_short), "{text}");
    });
}

#[test]
fn calls_that_only_read_can_share_their_input() {
    run(Fabric::Memory, 2, |comm| {
        let (rank, other) = (comm.rank() as u32, 1 - comm.rank());
        let shared: Arc<[u32]> = Arc::new([rank, 10 + rank]);
        comm.block_on(async |comm| {
            let (all, sum) =
                (comm.all_gather(shared.clone()), comm.reduce_scatter(shared.clone(), Op::Sum));
            let (sent, received) =
                (comm.send(shared.clone(), other, 0), comm.receive::<u32>(other, 0));
            assert_eq!(comm.all_to_all(shared.clone()).await.unwrap(), [10 * rank, 10 * rank + 1]);
            assert_eq!(comm.scatter(Some(shared.clone()), 1).await.unwrap(), [1 + 10 * rank]);
            assert_eq!(all.await.unwrap(), [0, 10, 1, 11]);
            assert_eq!(sum.await.unwrap(), [1 + 20 * rank]);
            assert_eq!(received.await.unwrap(), [1 - rank, 11 - rank]);
            assert!(Arc::ptr_eq(&sent.await.unwrap(), &shared));
        });
        assert_eq!(Arc::strong_count(&shared), 1);
    });
}
