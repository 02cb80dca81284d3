//! What the algorithms promise beyond the right value: the same bits, and their traffic.

use fastrand::Rng;
use half::{bf16, f16};

use super::network::{self, Outcome};
use super::{Forced, Planner, WORLD_SIZES, from_input, in_place, output, planners, tiny_tuning};
use crate::call::{Buffer, Buffers};
use crate::compress::Compression;
use crate::protocol::collective::Kind;
use crate::protocol::signature::Signature;
use crate::reduce::{ElementType, Op};

/// Values of many magnitudes, whose sum depends on the order of addition.
fn rough_floats(ranks: usize, len: usize, rng: &mut Rng) -> Vec<Vec<f32>> {
    let mut value = || (rng.f32() - 0.5) * 10f32.powi(rng.i32(-4..4));
    (0..ranks).map(|_| (0..len).map(|_| value()).collect()).collect()
}

fn sum(kind: Kind, planners: &[Planner], inputs: &[Vec<f32>], rng: &mut Rng) -> Outcome {
    let signature = Signature::new(kind, ElementType::F32, inputs[0].len() as u64);
    let prepare = if kind == Kind::AllReduce { in_place } else { from_input };
    let buffers = inputs.iter().map(|input| prepare(bytemuck::cast_slice(input))).collect();
    network::run(planners, Signature { op: Some(Op::Sum), ..signature }, buffers, rng)
}

#[test]
fn a_sum_has_the_same_bits_on_every_rank_whatever_the_timing() {
    use Forced::*;
    let rng = &mut Rng::with_seed(1);
    for size in WORLD_SIZES {
        for forced in [RecursiveDoubling, HalvingDoubling, Ring, TwoLevel] {
            let hosts: Vec<usize> = (0..size).map(|_| rng.usize(..3)).collect();
            let planners = planners(&hosts, tiny_tuning(3), forced, false);
            let inputs = rough_floats(size, 211, rng);
            let runs: Vec<_> = (0..3)
                .flat_map(|_| sum(Kind::AllReduce, &planners, &inputs, rng).buffers)
                .collect();
            assert!(runs.iter().all(|b| output(b) == output(&runs[0])), "{size}, {forced:?}");
        }
    }
}

#[test]
fn a_compressed_sum_is_close_and_has_the_same_bits_whatever_the_timing() {
    let rng = &mut Rng::with_seed(1);
    for size in [2, 3, 5, 8, 35] {
        // The longest has enough windows for their slots to be used again.
        for len in [0, 70, 1024 * size + 1, 5000 * size.min(8)] {
            let hosts: Vec<usize> = (0..size).map(|rank| rank % rng.usize(2..=2 * size)).collect();
            let planners = planners(&hosts, tiny_tuning(rng.usize(1..4)), Forced::Auto, false);
            let inputs: Vec<Vec<f32>> =
                (0..size).map(|_| (0..len).map(|_| rng.f32()).collect()).collect();
            let plain = Signature::new(Kind::AllReduce, ElementType::F32, len as u64);
            let signature =
                Signature { op: Some(Op::Sum), compression: Some(Compression::Int8), ..plain };
            let buffers = |input: &Vec<f32>| Buffers {
                input: Buffer::owned(vec![0f32; len]),
                output: Buffer::owned(input.clone()),
                ..Buffers::default()
            };
            let run =
                |_| network::run(&planners, signature, inputs.iter().map(buffers).collect(), rng);
            let runs: Vec<_> = (0..3).map(run).flat_map(|outcome| outcome.buffers).collect();
            assert!(runs.iter().all(|it| output(it) == output(&runs[0])), "{hosts:?}, {len}");
            for (index, sum) in bytemuck::cast_slice::<u8, f32>(output(&runs[0])).iter().enumerate()
            {
                let exact: f32 = inputs.iter().map(|input| input[index]).sum();
                assert!((sum - exact).abs() < size as f32 / 127.0, "{hosts:?}, {len}");
            }
        }
    }
}

#[test]
fn a_host_sums_halves_in_f32_and_rounds_once() {
    let rng = &mut Rng::with_seed(7);
    let mut check = |element, narrow: fn(f32) -> u16, widen: fn(u16) -> f32| {
        for (size, len) in [(3, 2), (4, 5), (4, 101), (7, 64), (64, 70)] {
            // Their sum is exact in `f32`, and in 16 bits it is not.
            let mut value = || narrow(rng.i16(-255..=255).into());
            let inputs: Vec<Vec<u16>> = (0..size)
                .map(|_| (0..len).map(|_| narrow(widen(value()) * 7.0)).collect())
                .collect();
            let sum_of = |index| narrow(inputs.iter().map(|it: &Vec<u16>| widen(it[index])).sum());
            let sums = Vec::from_iter((0..len).map(sum_of));
            let sums: &[u8] = bytemuck::cast_slice(&sums);
            // On a second host, a rank adds zeros.
            let mut run = |kind, hosts: &[usize]| {
                let signature =
                    Signature { op: Some(Op::Sum), ..Signature::new(kind, element, len as u64) };
                let prepare = if kind == Kind::ReduceScatter { from_input } else { in_place };
                let zeros = vec![0; len];
                let buffers =
                    inputs.iter().chain([&zeros]).map(|it| prepare(bytemuck::cast_slice(it)));
                let planners = planners(hosts, tiny_tuning(1), Forced::Auto, false);
                network::run(&planners, signature, buffers.take(hosts.len()).collect(), rng).buffers
            };
            let one_host = vec![0; size];
            for hosts in [one_host.clone(), [&one_host[..], &[1]].concat()] {
                assert!(run(Kind::AllReduce, &hosts).iter().all(|it| output(it) == sums), "{size}");
            }
            assert_eq!(output(&run(Kind::Reduce, &one_host)[0]), sums);
            assert!(run(Kind::ReduceScatter, &one_host).iter().flat_map(output).eq(sums));
        }
    };
    check(ElementType::Bf16, |it| bf16::from_f32(it).to_bits(), |it| bf16::from_bits(it).into());
    check(ElementType::F16, |it| f16::from_f32(it).to_bits(), |it| f16::from_bits(it).into());
}

/// The order that `docs/algorithms.md` states.
fn reproducible_sum(mut values: Vec<f32>) -> f32 {
    let pairs = values.len() - (1 << values.len().ilog2());
    for pair in 0..pairs {
        values[pair] += values.remove(pair + 1);
    }
    while values.len() > 1 {
        values = values.chunks(2).map(|pair| pair[0] + pair[1]).collect();
    }
    values[0]
}

#[test]
fn a_reproducible_sum_has_the_stated_order_at_any_length_and_layout() {
    let rng = &mut Rng::with_seed(2);
    for size in WORLD_SIZES {
        for len in [1, 6, 7, 50, 333] {
            let hosts: Vec<usize> = (0..size).map(|_| rng.usize(..3)).collect();
            let planners = planners(&hosts, tiny_tuning(rng.usize(1..4)), Forced::Auto, true);
            let inputs = rough_floats(size, len, rng);
            let column = |index| inputs.iter().map(|input: &Vec<f32>| input[index]).collect();
            let expected: Vec<f32> = (0..len).map(|i| reproducible_sum(column(i))).collect();
            let expected: &[u8] = bytemuck::cast_slice(&expected);

            let whole = sum(Kind::AllReduce, &planners, &inputs, rng).buffers;
            assert!(whole.iter().all(|buffers| output(buffers) == expected), "{size} x {len}");
            let parts = sum(Kind::ReduceScatter, &planners, &inputs, rng).buffers;
            assert!(parts.iter().flat_map(output).eq(expected), "{size} x {len}");
        }
    }
}

/// The bytes that the ranks for which `is_inside` holds send to the others.
fn bytes_out(outcome: &Outcome, is_inside: impl Fn(usize) -> bool) -> usize {
    let leaving =
        outcome.bytes.iter().filter(|((from, to), _)| is_inside(*from) && !is_inside(*to));
    leaving.map(|(_, bytes)| bytes).sum()
}

#[test]
fn a_large_all_reduce_sends_the_fewest_bytes_possible() {
    let rng = &mut Rng::with_seed(3);
    for size in WORLD_SIZES {
        let planners = planners(&vec![0; size], tiny_tuning(1), Forced::Auto, false);
        let outcome = sum(Kind::AllReduce, &planners, &rough_floats(size, 50 * size, rng), rng);
        for rank in 0..size {
            assert_eq!(bytes_out(&outcome, |other| other == rank), 2 * (size - 1) * 50 * 4);
        }
    }
}

#[test]
fn many_hosts_all_reduce_along_the_rows_and_columns_of_a_grid() {
    let rng = &mut Rng::with_seed(6);
    for (size, links) in [(32, 31), (35, 4 + 6), (61, 60), (64, 7 + 7), (122, 60 + 1)] {
        let planners = planners(&Vec::from_iter(0..size), tiny_tuning(1), Forced::Auto, false);
        for len in [7, 5 * size + 3] {
            let inputs: Vec<_> =
                (0..size).map(|rank| (rank..rank + len).map(|it| it as f32).collect()).collect();
            let outcome = sum(Kind::AllReduce, &planners, &inputs, rng);
            let sums =
                Vec::from_iter((0..len).map(|it| (size * it + size * (size - 1) / 2) as f32));
            assert!(
                outcome.buffers.iter().all(|it| output(it) == bytemuck::cast_slice::<_, u8>(&sums))
            );
            assert_eq!((outcome.algorithm, outcome.bytes.len()), ("direct", size * links));
        }
    }
}

#[test]
fn each_byte_crosses_between_two_hosts_once() {
    let rng = &mut Rng::with_seed(4);
    for hosts in [&[0, 0, 1, 1][..], &[0, 1, 0, 1, 0, 1], &[0, 0, 0, 0, 1, 1, 0]] {
        for len in [4, 1200] {
            let planners = planners(hosts, tiny_tuning(3), Forced::Auto, false);
            let outcome =
                sum(Kind::AllReduce, &planners, &rough_floats(hosts.len(), len, rng), rng);
            for host in 0..2 {
                assert_eq!(bytes_out(&outcome, |rank| hosts[rank] == host), len * 4, "{hosts:?}");
            }
        }
    }
}

#[test]
fn small_calls_need_only_log_n_links_a_rank() {
    let (size, rng) = (64, &mut Rng::with_seed(5));
    let planners = planners(&[0; 64], tiny_tuning(1), Forced::Auto, false);
    for kind in [Kind::AllReduce, Kind::AllGather] {
        let outcome = sum(kind, &planners, &rough_floats(size, 1, rng), rng);
        assert_eq!(outcome.bytes.len(), size * 6, "{kind:?}");
    }
}
