//! The accuracy of masked sums.

use allhands::Op;
use half::bf16;

use crate::{run_job, start_hub};

/// Every 4,096 values have their own magnitude, and lie within 2^-29 of each other.
fn floats(rank: usize, len: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(rank as u64);
    let mut value = |index: usize| {
        let exponent = (index / 4096 * 37 % 200) as i32 - 110 + rng.i32(0..24);
        (1.0 + rng.f32()) * 2f32.powi(exponent) * [1.0, -1.0][rng.usize(..2)]
    };
    (0..len).map(&mut value).collect()
}

/// These sums are exact in `f64`.
fn rounded_once(size: usize, len: usize) -> Vec<f32> {
    let mut sums = vec![0.0; len];
    for rank in 0..size {
        sums.iter_mut().zip(floats(rank, len)).for_each(|(sum, value)| *sum += f64::from(value));
    }
    sums.into_iter().map(|sum| sum as f32).collect()
}

#[test]
fn a_float_sum_is_rounded_once_at_every_magnitude() {
    // The longer buffer takes two windows, and the shares of its second window are not whole blocks.
    for (size, len) in [(2, 100), (5, 8 << 15), (3, (4 << 20) + (8 << 12))] {
        let expected = rounded_once(size, len);
        run_job(&start_hub(size), size, |comm| {
            let mut values = floats(comm.rank(), len);
            let part = comm.reduce_scatter(&values, Op::Sum).unwrap();
            assert!(comm.all_gather_v(&part).unwrap().values() == expected);
            comm.all_reduce(&mut values, Op::Sum).unwrap();
            assert!(values == expected);
        });
    }
}

#[test]
fn a_group_too_large_for_narrow_words_sums_as_accurately() {
    const SIZE: usize = 65;
    let input = |rank: usize| [f32::MAX / 128.0, 1.0 + rank as f32 * f32::EPSILON, -1e-42];
    let exact = |index| (0..SIZE).map(|rank| f64::from(input(rank)[index])).sum::<f64>() as f32;
    run_job(&start_hub(SIZE), SIZE, |comm| {
        let mut values = input(comm.rank());
        comm.reduce(&mut values, Op::Sum, 0).unwrap();
        assert_eq!(
            values,
            if comm.rank() == 0 { [0, 1, 2].map(exact) } else { input(comm.rank()) }
        );
    });
}

#[test]
fn what_a_plain_sum_would_round_away_is_kept() {
    run_job(&start_hub(3), 3, |comm| {
        let (mut double, mut half) = ([[1e9, 1.0 + f64::EPSILON, -1e9][comm.rank()]], [bf16::ONE]);
        half[0] *= bf16::from_f32([256.0, 1.0, 1.0][comm.rank()]);
        comm.all_reduce(&mut double, Op::Sum).unwrap();
        comm.all_reduce(&mut half, Op::Average).unwrap();
        assert_eq!((double, half), ([1.0 + f64::EPSILON], [bf16::from_f32(86.0)]));
    });
}

#[test]
fn infinities_and_nan_reach_only_the_sums_that_include_them() {
    let (inf, nan) = (f64::INFINITY, f64::NAN);
    let inputs =
        [[1.0, inf, inf, 1.0, 1e9], [2.0, 1.0, -inf, 1.0, 1e9], [3.0, inf, 1.0, nan, -inf]];
    let bits = |values: &[f64]| {
        Vec::from_iter(values.iter().map(|it| (!it.is_nan()).then_some(it.to_bits())))
    };
    let prefix =
        |ranks: usize| [0, 1, 2, 3, 4].map(|at| inputs[..ranks].iter().map(|it| it[at]).sum());
    run_job(&start_hub(3), 3, |comm| {
        let (mut scanned, mut values) =
            (inputs[comm.rank()], [&[0.25; 50_000][..], &inputs[comm.rank()]].concat());
        comm.scan(&mut scanned, Op::Sum).unwrap();
        assert_eq!(bits(&scanned), bits(&prefix(comm.rank() + 1)));
        comm.all_reduce(&mut values, Op::Sum).unwrap();
        assert_eq!(bits(&values[50_000..]), bits(&prefix(3)));
        assert!(values[..49_000].iter().all(|&sum| sum == 0.75));
    });
}

#[test]
fn integer_sums_are_exact_and_wrap() {
    run_job(&start_hub(3), 3, |comm| {
        let (mut wide, mut narrow) = ([u64::MAX / 3, u64::MAX, 1], [i8::MAX, -1]);
        comm.all_reduce(&mut wide, Op::Sum).unwrap();
        comm.all_reduce(&mut narrow, Op::Sum).unwrap();
        assert_eq!((wide, narrow), ([u64::MAX, u64::MAX - 2, 3], [125, -3]));
    });
}
