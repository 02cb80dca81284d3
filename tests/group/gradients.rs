//! Gradients by name, without the training loop.

use std::sync::Barrier;
use std::time::{Duration, Instant};

use allhands::blocking::Communicator;
use allhands::training::{Backward, Gradients};
use allhands::{Error, ErrorKind, Result};
use half::{bf16, f16};

use crate::support::{Fabric, failed, run};

fn sum(comm: &Communicator, gradients: &mut Gradients, add: impl Fn(&mut Backward)) -> Result<()> {
    gradients.sum(comm, |backward| {
        add(backward);
        Ok(())
    })
}

/// Values whose sum depends on the order in which they are added.
fn values(rank: usize, tensor: usize, step: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed((rank * 10_000 + tensor * 100 + step) as u64);
    (0..tensor * 3001).map(|_| rng.f32() - 0.5).collect()
}

#[test]
fn the_order_of_the_tensors_changes_no_bit_of_their_sums() {
    let runs = [0, 1, 2].map(|seed| {
        run(Fabric::Shm, 3, |comm| {
            let mut rng = fastrand::Rng::with_seed(seed * (1 + comm.rank() as u64));
            let (mut gradients, mut bits) = (Gradients::with_bucket_bytes(300_000), Vec::new());
            for step in 0..3 {
                let mut order = Vec::from_iter(0..14);
                rng.shuffle(&mut order);
                let add = |backward: &mut Backward| {
                    for &at in &order {
                        backward.add(
                            &format!("w{at}"),
                            &[at, 3001],
                            &values(comm.rank(), at, step),
                        );
                    }
                };
                sum(&comm, &mut gradients, add).unwrap();
                for at in 0..14 {
                    let sums = gradients.get::<f32>(&format!("w{at}")).unwrap();
                    let [a, b, c] = [0, 1, 2].map(|rank| values(rank, at, step));
                    assert!((0..a.len()).all(|i| (sums[i] - a[i] - b[i] - c[i]).abs() < 1e-6));
                    bits.extend(sums.iter().map(|sum| sum.to_bits()));
                }
            }
            bits
        })
    });
    assert!(runs.iter().flatten().all(|bits| *bits == runs[0][0]));
}

#[test]
fn each_tensor_keeps_its_element_type() {
    run(Fabric::Memory, 3, |comm| {
        let mut gradients = Gradients::new();
        failed(gradients.get::<f32>("b"), ErrorKind::InvalidInput, &[], "has not been summed");
        for _ in 0..2 {
            let add = |backward: &mut Backward| {
                backward.add("a", &[1], &[f16::ONE]);
                backward.add("b", &[3], &[2.0f32; 3]);
                backward.add("c", &[], &[bf16::NEG_ONE]);
                backward.add("d", &[1], &[1e300f64]);
            };
            sum(&comm, &mut gradients, add).unwrap();
            assert_eq!(gradients.get::<f16>("a").unwrap(), [f16::from_f32(3.0)]);
            assert_eq!(gradients.get::<f32>("b").unwrap(), [6.0; 3]);
            assert_eq!(gradients.get::<bf16>("c").unwrap(), [bf16::from_f32(-3.0)]);
            assert_eq!(gradients.get::<f64>("d").unwrap(), [3.0 * 1e300]);
        }
        failed(gradients.get::<f64>("b"), ErrorKind::InvalidInput, &[], "is of f32, not of f64");
        failed(gradients.get::<f32>("e"), ErrorKind::InvalidInput, &[], "\"e\" was never added");
    });
}

#[test]
fn buckets_are_summed_while_the_backward_pass_goes_on() {
    run(Fabric::Shm, 2, |comm| {
        let (mut gradients, values) =
            (Gradients::with_bucket_bytes(800_000), vec![1.0f32; 100_000]);
        for step in 0..3 {
            let (before, start) = (comm.stats().calls, Instant::now());
            let add = |backward: &mut Backward| {
                for layer in (0..12).rev() {
                    // Two layers fill a bucket. Those of all later layers must be summed without our help.
                    while step > 0 && comm.stats().calls < before + (11 - layer) / 2 {
                        assert!(start.elapsed() < Duration::from_secs(60), "at layer {layer}");
                        std::thread::yield_now();
                    }
                    backward.add(&format!("layer.{layer}"), &[100_000], &values);
                }
            };
            sum(&comm, &mut gradients, add).unwrap();
            // Only the first sum exchanges anything but the buckets.
            assert!(step == 0 || comm.stats().calls == before + 6);
        }
    });
}

#[test]
fn a_wrong_tensor_is_named_on_every_rank() {
    use ErrorKind::{InvalidInput, Mismatch};
    fn right(backward: &mut Backward) {
        backward.add("b", &[2, 3], &[0.0f32; 6]);
    }
    let twice = |it: &mut Backward| (0..2).for_each(|_| right(it));
    let extra = |it: &mut Backward| {
        right(it);
        it.add("c", &[], &[0.0f32]);
    };
    // What rank 0 does, and what all ranks are told if it does that in the first sum or in a later sum.
    type Case = (fn(&mut Backward), ErrorKind, [&'static str; 2]);
    let cases: [Case; 6] = [
        (
            |_| (),
            Mismatch,
            ["\"b\" is f32 [2, 3] on ranks 1, 2, but missing on", "\"b\" is missing"],
        ),
        (extra, Mismatch, ["\"c\" is missing on ranks 1, 2", "\"c\" was not in the first pass"]),
        (twice, InvalidInput, ["\"b\" is given twice"; 2]),
        (|it| it.add("b", &[2], &[0.0f32]), InvalidInput, ["\"b\" has 1 values, which do not"; 2]),
        (
            |it| it.add("b", &[3, 2], &[0.0f32; 6]),
            Mismatch,
            [
                "\"b\" is f32 [2, 3] on ranks 1, 2, but f32 [3, 2] on rank 0",
                "\"b\" is f32 [3, 2], but",
            ],
        ),
        (
            |it| it.add("b", &[2, 3], &[0.0f64; 6]),
            Mismatch,
            [
                "\"b\" is f32 [2, 3] on ranks 1, 2, but f64 [2, 3] on rank 0",
                "\"b\" is f64 [2, 3], but",
            ],
        ),
    ];
    for (wrong, kind, texts) in cases {
        for (wrong_step, text) in texts.into_iter().enumerate() {
            let all_are_ready = Barrier::new(3);
            run(Fabric::Memory, 3, |comm| {
                let mut gradients = Gradients::with_bucket_bytes(4);
                let mut step = |add_b: fn(&mut Backward)| {
                    all_are_ready.wait();
                    sum(&comm, &mut gradients, |backward| {
                        backward.add("a", &[], &[0.0f32]);
                        add_b(backward);
                    })
                };
                (0..wrong_step).for_each(|_| step(right).unwrap());
                failed(step(if comm.rank() == 0 { wrong } else { right }), kind, &[0], text);
                assert!(gradients.get::<f32>("a").is_err());
            });
        }
    }
}

#[test]
fn ranks_with_other_buckets_get_a_mismatch() {
    run(Fabric::Memory, 2, |comm| {
        let outcome = sum(&comm, &mut Gradients::with_bucket_bytes(comm.rank()), |_| ());
        failed(outcome, ErrorKind::Mismatch, &[0, 1], "a bucket is 0 bytes on rank 0, but 1 bytes");
    });
}

#[test]
fn the_same_gradients_serve_after_a_recovery() {
    run(Fabric::Memory, 3, |comm| {
        let mut gradients = Gradients::with_bucket_bytes(4);
        let add = |backward: &mut Backward| {
            ["a", "b", "c"].into_iter().for_each(|name| backward.add(name, &[], &[1.0f32]));
        };
        sum(&comm, &mut gradients, add).unwrap();
        if comm.rank() == 1 {
            let own =
                gradients.sum(&comm, |_| Err::<_, Box<dyn std::error::Error>>("no data".into()));
            return assert!(!own.unwrap_err().is::<Error>());
        }
        failed(sum(&comm, &mut gradients, add), ErrorKind::Aborted, &[1], "no data");
        sum(&comm.recover().unwrap(), &mut gradients, add).unwrap();
        assert_eq!(["a", "b", "c"].map(|name| gradients.get::<f32>(name).unwrap()[0]), [2.0; 3]);
    });
}
