//! Compressed sums.

use allhands::Compression::{self, Bf16, Int4, Int8};
use allhands::Compressor;
use allhands::ErrorKind::{InvalidInput, Mismatch};
use allhands::blocking::Communicator;

use crate::support::{Fabric, failed, run, run_with};

const FORMATS: [Compression; 3] = [Bf16, Int8, Int4];

/// Runs `work` on ranks that each have a host of their own.
fn between_hosts<T: Send>(size: usize, work: impl Fn(Communicator) -> T + Sync) -> Vec<T> {
    let next = std::sync::atomic::AtomicUsize::new(0);
    let host = || format!("host-{}", next.fetch_add(1, std::sync::atomic::Ordering::Relaxed));
    run_with(Fabric::Memory, size, |config| config.host(host()), work)
}

/// The seed is spread out, as neighbouring ones give correlated numbers.
fn normal_values(seed: usize, len: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed((seed as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let mut draw = |_| {
        let (radius, angle) = ((-2.0 * (1.0 - rng.f32()).ln()).sqrt(), rng.f32());
        radius * (std::f32::consts::TAU * angle).cos()
    };
    (0..len).map(&mut draw).collect()
}

fn exact_sums(size: usize, len: usize) -> Vec<f32> {
    let add = |a: Vec<f32>, b: Vec<f32>| a.iter().zip(b).map(|(a, b)| a + b).collect();
    (0..size).map(|rank| normal_values(rank, len)).reduce(add).unwrap()
}

fn relative_error(sums: &[f32], exact: &[f32]) -> f32 {
    let squares = sums.iter().zip(exact).map(|(sum, exact)| (sum - exact).powi(2));
    (squares.sum::<f32>() / exact.iter().map(|it| it * it).sum::<f32>()).sqrt()
}

fn sum_once(comm: &Communicator, compression: Compression, len: usize) -> Vec<f32> {
    let mut values = normal_values(comm.rank(), len);
    comm.all_reduce_compressed(&mut values, &mut Compressor::new(compression)).unwrap();
    values
}

#[test]
fn the_error_is_that_of_rounding_twice_whatever_the_size() {
    for size in [2, 32] {
        let sums = between_hosts(size, |comm| FORMATS.map(|it| sum_once(&comm, it, 50_000)));
        assert!(sums.iter().all(|theirs| *theirs == sums[0]));
        let exact = exact_sums(size, 50_000);
        for (sums, twice) in sums[0].iter().zip([0.0024, 0.0084, 0.137]) {
            let error = relative_error(sums, &exact);
            println!("{size} ranks: {error}");
            assert!((0.5 * twice..1.2 * twice).contains(&error), "{size} ranks: {error}");
        }
    }
}

#[test]
fn every_length_gives_all_ranks_the_same_bits_in_every_layout() {
    let lengths = [0, 1, 63, 64, 65, 1000, 262_145, 3_000_001];
    let work = |comm: Communicator| lengths.map(|len| sum_once(&comm, Int8, len));
    for sums in [between_hosts(3, work), run(Fabric::Hosts, 4, work), run(Fabric::Hosts, 3, work)] {
        assert!(sums.iter().all(|theirs| *theirs == sums[0]));
        for ours in &sums[0] {
            let exact = exact_sums(sums.len(), ours.len());
            assert!(ours.iter().zip(exact).all(|(sum, exact)| (sum - exact).abs() < 0.12));
        }
    }
}

#[test]
fn only_what_leaves_a_host_is_compressed() {
    let sums = run(Fabric::Shm, 2, |comm| sum_once(&comm, Int4, 1000));
    assert_eq!(sums[0], exact_sums(2, 1000));
    for (compression, share) in FORMATS.into_iter().zip([0.5, 17.0 / 64.0, 5.0 / 32.0]) {
        let sent = between_hosts(2, |comm| {
            sum_once(&comm, compression, 1 << 20);
            comm.stats().bytes_sent as f64 / f64::from(4 << 20)
        });
        assert!((share..share + 0.001).contains(&sent[0]), "{compression}: {sent:?}");
    }
}

#[test]
fn the_errors_of_repeated_sums_cancel_even_after_an_overflow() {
    let work = |comm: Communicator| {
        let (mut compressor, mut mean) = (Compressor::new(Int4), vec![0.0; 1000]);
        let mut overflowed = normal_values(comm.rank(), 1000);
        if comm.rank() == 1 {
            (overflowed[0], overflowed[1], overflowed[999]) = (f32::INFINITY, 1e30, f32::NAN);
        }
        comm.all_reduce_compressed(&mut overflowed, &mut compressor).unwrap();
        assert!(overflowed[0] == f32::INFINITY && overflowed[999].is_nan());
        assert!(overflowed[1..999].iter().all(|it| it.is_finite()));
        for _ in 0..100 {
            let call = |comm: allhands::Communicator| {
                comm.all_reduce_compressed(normal_values(comm.rank(), 1000), compressor)
            };
            let sums;
            (sums, compressor) = comm.block_on(call).unwrap();
            mean.iter_mut().zip(sums).for_each(|(mean, sum)| *mean += sum / 100.0);
        }
        relative_error(&mean, &exact_sums(comm.world_size(), 1000))
    };
    for errors in [between_hosts(3, work), run(Fabric::Hosts, 5, work)] {
        assert!(errors[0] < 0.004, "{errors:?}");
    }
}

#[test]
fn ranks_must_agree_on_the_format() {
    for odd_one in [Some(Int4), None] {
        between_hosts(3, |comm| {
            let outcome = match if comm.rank() == 2 { odd_one } else { Some(Int8) } {
                Some(it) => comm.all_reduce_compressed(&mut [1.0], &mut Compressor::new(it)),
                None => comm.all_reduce(&mut [1.0f32], allhands::Op::Sum),
            };
            failed(outcome, Mismatch, &[2], "ranks 0, 1 called all_reduce(1 x f32, Sum, as int8)");
        });
    }
}

#[test]
fn a_compressor_stays_with_one_length() {
    run(Fabric::Memory, 1, |comm| {
        let mut compressor = Compressor::new(Bf16);
        comm.all_reduce_compressed(&mut [1.0; 3], &mut compressor).unwrap();
        let outcome = comm.all_reduce_compressed(&mut [1.0; 4], &mut compressor);
        failed(outcome, InvalidInput, &[0], "belongs to a buffer of 3 values, not 4");
    });
}
