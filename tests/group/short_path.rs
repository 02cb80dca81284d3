//! Blocking calls that take the short path, or leave it halfway.

use allhands::Op;

use crate::support::{FABRICS, run};

#[test]
fn blocking_and_async_ranks_make_the_same_calls_in_more_shapes_than_are_remembered() {
    for fabric in FABRICS {
        run(fabric, 3, |comm| {
            let (rank, mut rng) = (comm.rank(), fastrand::Rng::with_seed(1));
            for call in 0..300 {
                let len = [1 + rng.usize(..12), 3000 * rng.usize(1..9)][call % 5 / 4];
                let ours = Vec::from_iter((0..len).map(|index| index * (rank + 1)));
                let (mut sum, mut all) = (ours.clone(), vec![0; 3 * len]);
                if call % 4 == rank {
                    sum = comm.block_on(|comm| comm.all_reduce(sum, Op::Sum)).unwrap();
                    all = comm.block_on(|comm| comm.all_gather(ours)).unwrap();
                } else {
                    comm.all_reduce(&mut sum, Op::Sum).unwrap();
                    comm.all_gather_into(&ours, &mut all).unwrap();
                }
                assert!(sum.into_iter().eq((0..len).map(|index| 6 * index)), "{fabric:?}");
                let parts = (1..=3).flat_map(|factor| (0..len).map(move |index| index * factor));
                assert!(all.into_iter().eq(parts), "{fabric:?}");
            }
            assert_eq!(comm.stats().calls, 600);
        });
    }
}

#[test]
fn a_call_that_is_waiting_lets_another_thread_send_what_its_peer_waits_for() {
    for fabric in FABRICS {
        run(fabric, 2, |comm| {
            for call in 0..20 {
                let mut sum = [call; 100];
                std::thread::scope(|scope| {
                    if comm.rank() == 0 {
                        scope.spawn(|| {
                            while comm.stats().recent_calls.len() <= call {
                                std::thread::yield_now();
                            }
                            comm.send(&[call], 1, 0).unwrap();
                        });
                    } else {
                        assert_eq!(comm.receive::<usize>(0, 0).unwrap(), [call]);
                    }
                    comm.all_reduce(&mut sum, Op::Sum).unwrap();
                });
                assert_eq!(sum, [2 * call; 100]);
            }
        });
    }
}
