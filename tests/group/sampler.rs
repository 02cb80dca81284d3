//! The sampler, which needs no group.

use allhands::ErrorKind;
use allhands::training::{MicroBatch, Sampler};

/// The present step's micro-batches, in their order, as a group of `size` computes them.
fn micro_batches(sampler: &Sampler, size: usize) -> Vec<MicroBatch> {
    let shares = Vec::from_iter((0..size).map(|rank| sampler.share(rank, size)));
    assert_eq!(shares.iter().map(Vec::len).sum::<usize>(), sampler.micro_batches());
    (0..sampler.micro_batches()).map(|at| shares[at % size][at / size].clone()).collect()
}

fn batch(sampler: &Sampler, size: usize) -> Vec<usize> {
    micro_batches(sampler, size).into_iter().flat_map(|it| it.indices).collect()
}

#[test]
fn each_epoch_has_each_sample_once_in_the_batches_of_one_process() {
    for seed in 0..300 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let samples = rng.usize(1..600);
        let mut alone = Sampler::new(samples, rng.usize(1..70)).unwrap().seed(seed);
        let mut sampler = alone.clone();
        if rng.bool() {
            sampler = sampler.micro_batch_size(rng.usize(1..20)).unwrap();
        }
        for epoch in 0..2 {
            let mut seen = Vec::new();
            while sampler.epoch() == epoch {
                let size = rng.usize(1..12);
                sampler.widen(size);
                let length = sampler.batch_len() as f64;
                for MicroBatch { indices, weight, .. } in micro_batches(&sampler, size) {
                    assert!(weight > 0.0 && weight == indices.len() as f64 / length, "seed {seed}");
                }
                assert_eq!(batch(&sampler, size), batch(&alone, 1), "seed {seed}");
                seen.extend(batch(&sampler, size));
                sampler.advance();
                alone.advance();
            }
            seen.sort_unstable();
            assert_eq!(seen, Vec::from_iter(0..samples), "seed {seed}");
        }
    }
}

#[test]
fn a_smaller_group_computes_the_same_micro_batches_with_the_same_seeds() {
    let mut sampler = Sampler::new(100, 32).unwrap();
    sampler.widen(5);
    let before = micro_batches(&sampler, 5);
    assert_eq!(Vec::from_iter(before.iter().map(|it| it.indices.len())), [7, 7, 6, 6, 6]);
    assert_ne!(before[0].seed, before[1].seed);
    for size in 1..5 {
        sampler.widen(size);
        assert_eq!(micro_batches(&sampler, size), before);
    }
}

#[test]
fn a_sample_is_as_likely_at_each_position() {
    for samples in [2, 3, 5, 17] {
        let mut sampler = Sampler::new(samples, samples).unwrap();
        let mut counts = vec![0; samples * samples];
        for _ in 0..400 * samples {
            for (position, index) in batch(&sampler, 1).into_iter().enumerate() {
                counts[position * samples + index] += 1;
            }
            sampler.advance();
        }
        // That is five standard deviations to each side.
        assert!(counts.iter().all(|count| (300..500).contains(count)), "{counts:?}");
    }
}

#[test]
fn drop_last_leaves_only_whole_batches() {
    let mut sampler = Sampler::new(10, 4).unwrap().shuffle(false).drop_last().unwrap();
    for expected in [[0, 1, 2, 3], [4, 5, 6, 7], [0, 1, 2, 3]] {
        assert_eq!(batch(&sampler, 1), expected);
        sampler.advance();
    }
}

#[test]
fn the_largest_data_set_needs_no_memory() {
    let indices = batch(&Sampler::new(usize::MAX, 64).unwrap(), 1);
    assert!(indices.iter().any(|&index| index > usize::MAX / 2), "{indices:?}");
}

const FORMAT_1: &str = r#"{"format":1,"samples":1000,"batch_size":6,"seed":7,"shuffle":true,"drop_last":false,"micro_batch_size":null,"largest_group":3,"step":400}"#;

#[test]
fn a_sampler_in_format_1_goes_on_with_the_same_samples() {
    let saved: Sampler = serde_json::from_str(FORMAT_1).unwrap();
    assert_eq!(serde_json::to_string(&saved).unwrap(), FORMAT_1);
    let mut sampler = Sampler::new(1000, 6).unwrap().seed(7);
    sampler.resume(&saved).unwrap();
    assert_eq!((sampler.step(), sampler.epoch(), sampler.micro_batches()), (400, 2, 3));
    assert_eq!(
        (batch(&sampler, 3), sampler.share(1, 3)[0].seed),
        (vec![180, 721, 378, 947, 690, 936], 12846545518577597543)
    );
}

#[test]
fn bad_settings_and_bad_saved_samplers_are_refused() {
    let ten = || Sampler::new(10, 20).unwrap();
    for outcome in
        [Sampler::new(0, 1), Sampler::new(1, 0), ten().drop_last(), ten().micro_batch_size(0)]
    {
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    let error = ten().resume(&ten().seed(1)).unwrap_err();
    assert!(
        error.to_string().contains("seed 0 cannot go on from a sampler of 10 shuffled"),
        "{error}"
    );
    for (old, new, cause) in [(":1,", ":2,", "format 2"), (":6,", ":0,", "a batch needs")] {
        let error = serde_json::from_str::<Sampler>(&FORMAT_1.replace(old, new)).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}
