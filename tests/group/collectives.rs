//! Every collective over every transport, at the real block sizes and thresholds.

use std::collections::BTreeMap;

use allhands::blocking::Communicator;
use allhands::{Algorithm, Element, Op};
use half::{bf16, f16};

use crate::support::{FABRICS, Fabric, run, run_with};

/// What rank `rank` passes. The period is prime, so a block in the wrong place shows.
fn input(rank: usize, len: usize) -> Vec<i32> {
    (0..len).map(|index| (index % 1021 * (rank + 1) + rank) as i32).collect()
}

fn part(whole: &[i32], rank: usize, count: usize) -> &[i32] {
    let start = |rank: usize| whole.len() / count * rank + rank.min(whole.len() % count);
    &whole[start(rank)..start(rank + 1)]
}

fn sum(ranks: usize, len: usize) -> Vec<i32> {
    let total = ranks * (ranks + 1) / 2;
    (0..len).map(|index| (index % 1021 * total + total - ranks) as i32).collect()
}

fn check_unrooted(comm: &Communicator, len: usize) {
    let (rank, n) = (comm.rank(), comm.world_size());
    let (ours, sum) = (input(rank, len), sum(n, len));

    let mut buffer = ours.clone();
    comm.all_reduce(&mut buffer, Op::Sum).unwrap();
    assert!(buffer == sum, "all_reduce of {len}");
    assert!(comm.reduce_scatter(&ours, Op::Sum).unwrap() == part(&sum, rank, n), "{len}");

    let (mut inclusive, mut exclusive) = (ours.clone(), ours.clone());
    comm.scan(&mut inclusive, Op::Sum).unwrap();
    comm.exclusive_scan(&mut exclusive, Op::Sum).unwrap();
    assert!(
        [inclusive, exclusive] == [rank + 1, rank].map(|it| self::sum(it, len)),
        "scans of {len}"
    );

    let share = len.div_ceil(n);
    let everyones: Vec<i32> = (0..n).flat_map(|from| input(from, share)).collect();
    assert!(comm.all_gather(&input(rank, share)).unwrap() == everyones, "all_gather of {len}");

    let uneven = |from: usize| input(from, share * (from % 3));
    let ragged = comm.all_gather_v(&uneven(rank)).unwrap();
    assert!((0..n).all(|from| ragged.part(from) == uneven(from)), "all_gather_v of {len}");

    let received = comm.all_to_all(&input(rank, share * n)).unwrap();
    let expected = (0..n).flat_map(|from| part(&input(from, share * n), rank, n).to_vec());
    assert!(expected.eq(received), "all_to_all of {len}");

    let letter = |from: usize, to: usize| input(from * n + to, share * ((from + 2 * to) % 3));
    let letters: Vec<Vec<i32>> = (0..n).map(|to| letter(rank, to)).collect();
    let counts: Vec<usize> = letters.iter().map(Vec::len).collect();
    let ragged = comm.all_to_all_v(&letters.concat(), &counts).unwrap();
    assert!((0..n).all(|from| ragged.part(from) == letter(from, rank)), "all_to_all_v of {len}");
}

fn check_rooted(comm: &Communicator, len: usize, root: usize) {
    let (rank, n) = (comm.rank(), comm.world_size());
    let (ours, roots) = (input(rank, len), input(root, len));

    let mut buffer = ours.clone();
    comm.reduce(&mut buffer, Op::Sum, root).unwrap();
    assert!(buffer == if rank == root { sum(n, len) } else { ours.clone() }, "reduce of {len}");

    let mut buffer = ours.clone();
    comm.broadcast(&mut buffer, root).unwrap();
    assert!(buffer == roots, "broadcast of {len} from {root}");

    let scattered = comm.scatter((rank == root).then_some(&ours[..]), root).unwrap();
    assert!(scattered == part(&roots, rank, n), "scatter of {len} from {root}");

    let share = len.div_ceil(n);
    let everyones = || (0..n).flat_map(|from| input(from, share)).collect();
    assert!(comm.gather(&input(rank, share), root).unwrap() == (rank == root).then(everyones));

    let uneven: Vec<_> = (0..n).map(|from| input(from, share * (from % 3))).collect();
    let gathered = comm.gather_v(&uneven[rank], root).unwrap();
    assert!(
        gathered.map(|it| it.parts().eq(&uneven)) == (rank == root).then_some(true),
        "gather_v of {len}"
    );
    let (whole, counts) = (uneven.concat(), Vec::from_iter(uneven.iter().map(Vec::len)));
    let scattered = comm.scatter_v((rank == root).then_some(&whole[..]), &counts, root).unwrap();
    assert!(scattered == uneven[rank], "scatter_v of {len} from {root}");
}

fn check_values(comm: &Communicator, root: usize) {
    let (rank, n) = (comm.rank(), comm.world_size());
    let table = |rank: usize| BTreeMap::from([(format!("rank {rank}"), vec![Some(0.5); rank])]);
    assert_eq!(comm.broadcast_value(Some(table(rank)), root).unwrap(), table(root));
    assert_eq!(comm.all_gather_value(table(rank)).unwrap(), Vec::from_iter((0..n).map(table)));
    let tables = (rank == root).then(|| Vec::from_iter((0..n).map(table)));
    assert_eq!(comm.gather_value(table(rank), root).unwrap(), tables);
    assert_eq!(comm.scatter_value(tables, root).unwrap(), table(rank));
    let joined = comm.all_reduce_value(format!("{rank},"), |a, b| a + &b).unwrap();
    assert_eq!(joined, (0..n).map(|rank| format!("{rank},")).collect::<String>());
    comm.barrier().unwrap();
}

#[test]
fn short_buffers_at_every_world_size_and_root() {
    for fabric in FABRICS {
        for size in [1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 16] {
            run(fabric, size, |comm| {
                let lengths = [0, 1, size - 1, 3 * size + 1];
                lengths.into_iter().for_each(|len| check_unrooted(&comm, len));
                for root in 0..size {
                    check_rooted(&comm, lengths[root % 4], root);
                }
                check_values(&comm, size / 2);
                comm.close().unwrap();
            });
        }
    }
}

/// Blocks, thresholds, records and buffers are all powers of two, of a whole buffer or of a part.
fn check_around_every_power_of_two(fabric: Fabric) {
    for size in [2, 5] {
        run(fabric, size, |comm| {
            for (index, bytes) in (11..=21).map(|bits| 1 << bits).enumerate() {
                let edge = bytes / size_of::<i32>();
                let whole = [edge - 1, edge, edge + 1].into_iter();
                let parts = [edge * size - 1, edge * size + 1].into_iter();
                for len in whole.chain(parts.filter(|_| bytes <= 256 << 10)) {
                    check_unrooted(&comm, len);
                    check_rooted(&comm, len, index % size);
                }
            }
            comm.close().unwrap();
        });
    }
}

#[test]
fn long_buffers_through_shared_memory() {
    check_around_every_power_of_two(Fabric::Shm);
}

#[test]
fn long_buffers_over_tcp() {
    check_around_every_power_of_two(Fabric::Tcp);
}

#[test]
fn long_buffers_between_hosts() {
    check_around_every_power_of_two(Fabric::Hosts);
}

#[test]
fn every_forced_algorithm() {
    use Algorithm::*;
    for algorithm in
        [RecursiveDoubling, HalvingDoubling, Ring, TwoLevel, Tree, ScatterGather, Bruck]
    {
        run_with(
            Fabric::Hosts,
            5,
            |config| config.algorithm(algorithm),
            |comm| {
                for len in [0, 3, 700_001] {
                    check_unrooted(&comm, len);
                    check_rooted(&comm, len, 3);
                }
            },
        );
    }
}

#[test]
fn every_type_and_operator() {
    fn check<T: Element + PartialEq>(comm: &Communicator, ops: usize, of: impl Fn(u8) -> T) {
        use Op::*;
        let results = [(Sum, 15), (Product, 105), (Min, 3), (Max, 7)];
        for (op, result) in
            [&results[..], &[(BitAnd, 1), (BitOr, 7), (BitXor, 1)]].concat().drain(..ops)
        {
            let mut buffer = vec![of([5, 3, 7][comm.rank()]); 9001];
            comm.all_reduce(&mut buffer, op).unwrap();
            assert!(buffer == [of(result); 9001], "{op:?} on {}", std::any::type_name::<T>());
        }
    }
    for fabric in [Fabric::Shm, Fabric::Tcp] {
        run(fabric, 3, |comm| {
            check(&comm, 7, |x| x as i8);
            check(&comm, 7, i16::from);
            check(&comm, 7, i32::from);
            check(&comm, 7, i64::from);
            check(&comm, 7, u8::from);
            check(&comm, 7, u16::from);
            check(&comm, 7, u32::from);
            check(&comm, 7, u64::from);
            check(&comm, 7, usize::from);
            check(&comm, 4, f16::from);
            check(&comm, 4, bf16::from);
            check(&comm, 4, f32::from);
            check(&comm, 4, f64::from);
        });
    }
}

#[test]
fn three_ranks_get_the_known_answers() {
    for fabric in FABRICS {
        run(fabric, 3, |comm| {
            let r = comm.rank() as i32;
            let reduce = |values: &[i32], op| {
                let mut values = values.to_vec();
                comm.all_reduce(&mut values, op).map(|()| values).unwrap()
            };
            assert_eq!(reduce(&[1, 2, 3, 4, 5].map(|x| x + r), Op::Max), [3, 4, 5, 6, 7]);
            assert_eq!(reduce(&[1, 2, 3, 4, 5].map(|x| x + r), Op::Min), [1, 2, 3, 4, 5]);
            assert_eq!(reduce(&[1, 2, 3, 4, 5], Op::Sum), [3, 6, 9, 12, 15]);
            assert_eq!(reduce(&[r], Op::BitAnd), [0]);
            assert_eq!(reduce(&[r], Op::BitOr), [3]);
            assert_eq!(reduce(&[2 * r], Op::BitXor), [6]);
            let mut word = if r == 0 { *b"hello" } else { *b"     " };
            comm.broadcast(&mut word, 0).unwrap();
            assert_eq!(&word, b"hello");
        });
    }
}

#[test]
fn a_reproducible_sum_has_the_same_bits_on_any_transport_and_at_any_length() {
    let sums = FABRICS.into_iter().flat_map(|fabric| {
        run_with(
            fabric,
            6,
            |config| config.reproducible(true),
            |comm| {
                [100, 5_000, 900_000].map(|len| {
                    let value = |index: usize| ((index % 100 * 6 + comm.rank()) as f32).tan();
                    let mut buffer: Vec<f32> = (0..len).map(value).collect();
                    comm.all_reduce(&mut buffer, Op::Sum).unwrap();
                    assert!(buffer.chunks(100).all(|chunk| *chunk == buffer[..100]));
                    buffer[..100].to_vec()
                })
            },
        )
    });
    let sums: Vec<Vec<f32>> = sums.flatten().collect();
    assert!(sums.iter().all(|sum| *sum == sums[0]));
}

#[test]
fn gathers_fill_the_callers_buffer() {
    run(Fabric::Tcp, 3, |comm| {
        let rank = comm.rank();
        let mut all = [9; 3];
        comm.all_gather_into(&[rank], &mut all).unwrap();
        assert_eq!(all, [0, 1, 2]);

        let mut all = [9; 5];
        assert_eq!(comm.all_gather_v_into(&vec![rank; rank], &mut all).unwrap(), [0, 1, 2]);
        assert_eq!(all, [1, 2, 2, 9, 9]);

        let mut all = vec![9; if rank == 1 { 3 } else { 0 }];
        comm.gather_into(&[rank], &mut all, 1).unwrap();
        assert_eq!(all, [0, 1, 2][..all.len()]);
    });
}

#[test]
fn several_slices_count_as_one_buffer() {
    for fabric in [Fabric::Shm, Fabric::Tcp] {
        run(fabric, 3, |comm| {
            for len in [10, 400_003] {
                let mut whole = input(comm.rank(), len);
                let (first, rest) = whole.split_at_mut(comm.rank() + 1);
                let (second, third) = rest.split_at_mut(len / 3);
                comm.all_reduce_many(&mut [first, &mut [], second, third], Op::Sum).unwrap();
                assert!(whole == sum(3, len));
            }
        });
    }
}

#[test]
fn a_sums_bits_do_not_depend_on_the_number_of_streams() {
    let sums_over = |streams| {
        run_with(
            Fabric::Striped,
            3,
            |config| config.streams(streams),
            |comm| {
                let mut rng = fastrand::Rng::with_seed(comm.rank() as u64);
                let mut values: Vec<f32> = (0..1_000_003).map(|_| rng.f32()).collect();
                comm.all_reduce(&mut values, Op::Sum).map(|()| values).unwrap()
            },
        )
    };
    let one = sums_over(1);
    assert!(sums_over(2) == one && sums_over(64) == one);
}

#[test]
fn outputs_that_overflow_the_cache_arrive_whole_at_an_odd_address() {
    let part = |rank: usize| (0..=250).cycle().skip(rank).take(30_000_001);
    run(Fabric::Shm, 2, |comm| {
        let ours: Vec<u8> = part(comm.rank()).collect();
        let mut all = vec![0; 1 + 2 * ours.len()];
        comm.all_gather_into(&ours, &mut all[1..]).unwrap();
        assert!(all[1..].iter().copied().eq(part(0).chain(part(1))));
        if comm.rank() == 1 {
            all.fill(0);
        }
        comm.broadcast(&mut all[1..], 0).unwrap();
        assert!(all[1..].iter().copied().eq(part(0).chain(part(1))));
    });
}

#[test]
fn rank_0_of_an_exclusive_scan_gets_the_identity() {
    fn check<T: Element + PartialEq + std::fmt::Debug>(
        comm: &Communicator,
        op: Op,
        ours: T,
        identity: T,
    ) {
        let scanned = comm.block_on(|comm| comm.exclusive_scan([ours; 3], op)).unwrap();
        assert_eq!(scanned, [[identity, ours][comm.rank()]; 3], "{op:?}");
    }
    run(Fabric::Memory, 2, |comm| {
        check(&comm, Op::Product, 7u64, 1);
        check(&comm, Op::Min, 7i16, i16::MAX);
        check(&comm, Op::Max, 7i8, i8::MIN);
        check(&comm, Op::BitAnd, 7u32, u32::MAX);
        check(&comm, Op::BitXor, 7u8, 0);
        check(&comm, Op::Min, bf16::ONE, bf16::INFINITY);
        check(&comm, Op::Max, f16::ONE, f16::NEG_INFINITY);
        check(&comm, Op::Product, 0.5f64, 1.0);
    });
}
