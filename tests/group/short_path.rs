//! Calls that take the short path, or leave it halfway.

use std::time::Duration;

use allhands::{ErrorKind, Op};

use crate::support::{FABRICS, Fabric, failed, run};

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

#[test]
fn repeated_calls_fill_the_callers_buffers() {
    for (fabric, size) in FABRICS.into_iter().flat_map(|it| [(it, 2), (it, 4)]) {
        run(fabric, size, |comm| {
            let (rank, ranks_sum) = (comm.rank(), size * (size - 1) / 2);
            for (call, part) in [1, 3, 700, 9000].into_iter().flat_map(|it| [it; 3]).enumerate() {
                let ours = Vec::from_iter((0..size * part).map(|index| index * size + rank + call));
                let (mut sum, mut exchanged) = (vec![0; part], vec![0; size * part]);
                if call % 5 == rank {
                    (_, sum) = comm
                        .block_on(|it| it.reduce_scatter_into(ours.clone(), sum, Op::Sum))
                        .unwrap();
                    (_, exchanged) =
                        comm.block_on(|it| it.all_to_all_into(ours, exchanged)).unwrap();
                } else {
                    comm.reduce_scatter_into(&ours, &mut sum, Op::Sum).unwrap();
                    comm.all_to_all_into(&ours, &mut exchanged).unwrap();
                }
                let of_rank_0 =
                    || (rank * part..(rank + 1) * part).map(|index| index * size + call);
                assert!(
                    sum.into_iter().eq(of_rank_0().map(|it| it * size + ranks_sum)),
                    "{fabric:?}"
                );
                let parts = (0..size).flat_map(|from| of_rank_0().map(move |it| it + from));
                assert!(exchanged.into_iter().eq(parts), "{fabric:?}");
            }
        });
    }
}

#[test]
fn a_repeated_call_with_an_output_of_another_length_is_refused() {
    for room in [1, 3] {
        run(Fabric::Memory, 2, |comm| {
            let call = |room| comm.reduce_scatter_into(&[1u8; 3], &mut vec![0; room], Op::Sum);
            (0..3).for_each(|_| call(2 - comm.rank()).unwrap());
            let outcome = call([room, 1][comm.rank()]);
            failed(
                outcome,
                ErrorKind::InvalidInput,
                &[0],
                &format!("the output has {room} elements, not 2"),
            );
        });
    }
}

#[test]
fn messages_of_any_length_land_in_the_start_of_a_longer_buffer() {
    for fabric in FABRICS {
        run(fabric, 2, |comm| {
            let (peer, mut buffer) = (1 - comm.rank(), vec![0u8; 70_000]);
            let lens = [0, 1, 32, 33, 2047, 2048, 32_768, 40_000, 65_536, 65_537];
            for (index, len) in lens.into_iter().cycle().take(200).enumerate() {
                let message = Vec::from_iter((0..len).map(|it| (it + index) as u8));
                if index % 3 % 2 == comm.rank() {
                    comm.send(&message, peer, 5).unwrap();
                    continue;
                }
                buffer[len] = 99;
                let status = comm
                    .receive_any_into(&mut buffer, (index % 7 > 0).then_some(peer), Some(5))
                    .unwrap();
                assert_eq!((status.source, status.tag, status.len), (peer, 5, len));
                assert!(buffer[..len] == message && buffer[len] == 99, "{fabric:?} {len}");
            }
        });
    }
}

#[test]
fn a_repeated_call_on_nothing_waits_for_a_late_peer() {
    run(Fabric::Shm, 2, |comm| {
        for _ in 0..3 {
            // Long enough for the other rank to leave the short path.
            std::thread::sleep(Duration::from_millis(10 * comm.rank() as u64));
            comm.all_reduce::<f32>(&mut [], Op::Sum).unwrap();
            comm.broadcast::<f32>(&mut [], 1).unwrap();
        }
    });
}

#[test]
fn small_sends_in_one_direction_never_wait_for_their_receives() {
    for (fabric, is_async) in [(Fabric::Shm, false), (Fabric::Shm, true), (Fabric::Tcp, false)] {
        run(fabric, 2, |comm| {
            // Together they are several times what a stash holds.
            let message = vec![1u8; 64 * 1024];
            for _ in 0..500 {
                match (comm.rank(), is_async) {
                    (0, false) => comm.send(&message, 1, 0).unwrap(),
                    (0, true) => drop(comm.block_on(|it| it.send(message.clone(), 1, 0)).unwrap()),
                    _ => {}
                }
                comm.barrier().unwrap();
                if comm.rank() == 1 {
                    assert_eq!(
                        comm.block_on(|it| it.receive::<u8>(0, 0)).unwrap().len(),
                        message.len()
                    );
                }
            }
        });
    }
}
