//! `split` and `duplicate`.

use allhands::ErrorKind::{Mismatch, RankLeft};
use allhands::Op;

use crate::support::{FABRICS, Fabric, failed, on_threads, run};

#[test]
fn a_split_groups_by_color_and_orders_by_key() {
    for fabric in FABRICS {
        run(fabric, 7, |world| {
            let rank = world.rank();
            let half = world.split(rank % 2, 10 - rank).unwrap();
            let expected = [vec![6, 4, 2, 0], vec![5, 3, 1]];
            assert_eq!(half.all_gather(&[rank]).unwrap(), expected[rank % 2]);
            assert_eq!(expected[rank % 2][half.rank()], rank);

            let pair = half.split(half.rank() / 2, 0).unwrap();
            let expected = expected[rank % 2].chunks(2).nth(half.rank() / 2).unwrap();
            assert_eq!(pair.all_gather(&[rank]).unwrap(), expected);
            world.close().unwrap();
        });
    }
}

#[test]
fn a_sub_groups_calls_run_beside_its_parents() {
    for fabric in FABRICS {
        run(fabric, 2, |world| {
            world.block_on(async |world| {
                let twin = world.duplicate().await.unwrap();
                // Each rank finishes one group's call while its call in the other is still open.
                let (first, second) =
                    if world.rank() == 0 { (&world, &twin) } else { (&twin, &world) };
                let open = first.all_reduce(vec![1u8; 3 << 20], Op::Sum);
                assert!(
                    second.all_reduce(vec![1u8; 3 << 20], Op::Sum).await.unwrap()
                        == vec![2; 3 << 20]
                );
                assert!(open.await.unwrap() == vec![2; 3 << 20]);
            });
        });
    }
}

#[test]
fn threads_with_a_duplicate_each_never_pair_up_crosswise() {
    run(Fabric::Shm, 3, |world| {
        let twins = [(); 3].map(|()| world.duplicate().unwrap());
        on_threads(3, |thread| {
            for _ in 0..100 {
                assert_eq!(twins[thread].all_gather(&[thread]).unwrap(), [thread; 3]);
            }
        });
    });
}

#[test]
fn a_failure_in_a_sub_group_names_world_ranks_and_reaches_everyone() {
    run(Fabric::Tcp, 5, |world| {
        let rank = world.rank();
        let sub = world.split(usize::from(rank >= 2), 0).unwrap();
        let outcome = match rank {
            0 | 1 => world.barrier(),
            _ => sub.all_reduce(&mut [1], if rank == 4 { Op::Min } else { Op::Max }),
        };
        failed(outcome, Mismatch, &[4], "rank 4 called all_reduce(1 x i32, Min)");
    });
}

#[test]
fn a_rank_may_leave_a_sub_group_and_stay_in_the_world() {
    run(Fabric::Shm, 3, |world| {
        let twin = world.duplicate().unwrap();
        if world.rank() != 2 {
            failed(twin.barrier(), RankLeft, &[2], "after 0 calls");
        }
        drop(twin);
        assert_eq!(world.all_gather(&[world.rank()]).unwrap(), [0, 1, 2]);
    });
}

#[test]
fn sub_groups_may_be_closed_in_any_order_and_at_any_point() {
    for fabric in FABRICS {
        run(fabric, 2, |world| {
            let (rank, twins) = (world.rank(), [(); 3].map(|()| world.duplicate().unwrap()));
            twins[rank].close().unwrap();
            twins[1 - rank].close().unwrap();
            if rank == 0 {
                twins[2].close().unwrap();
            }
            world.barrier().unwrap();
            twins[2].close().unwrap();
            world.close().unwrap();
        });
    }
}
